"""Prometheus metrics, under vLLM's names so that its tools and dashboards read them."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from specdec.serving.replies import FINISH_REASONS
from specdec.serving.worker import Served

SECONDS = [0.001 * 2**power for power in range(20)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
FINISHED_REASONS = FINISH_REASONS | {"cancelled": "abort", "error": "error"}
COUNTERS = {
    "prompt_tokens": "Tokens of prompts",
    "generation_tokens": "Tokens of answers",
    "prefix_cache_queries": "Tokens of prompts that were looked up in the prefix cache",
    "prefix_cache_hits": "Tokens of prompts that were found there",
    "spec_decode_num_drafts": "Rounds that verified a draft",
    "spec_decode_num_draft_tokens": "Drafted tokens that the gate kept",
    "spec_decode_num_verified_tokens": "Drafted tokens that were verified, which are the same",
    "spec_decode_num_accepted_tokens": "Drafted tokens that were emitted",
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token",
    "e2e_request_latency_seconds": "From a request's arrival to its last token",
    "request_queue_time_seconds": "From a request's arrival to its place in the batch",
    "request_prefill_time_seconds": "From there to its first token",
    "request_decode_time_seconds": "From its first token to its last",
    "request_inference_time_seconds": "From its place in the batch to its last token",
    "request_time_per_output_token_seconds": "Its decode time over its tokens after the first",
    "inter_token_latency_seconds": "Between two rounds, each of which may emit several tokens",
    "request_prompt_tokens": "The length of a prompt",
    "request_generation_tokens": "The length of an answer",
}


class Metrics:
    """A sequence is counted when it ends."""

    def __init__(self, model: str) -> None:
        self.registry, self._model = CollectorRegistry(), model
        self._counters = {
            name: self._make(Counter, name, text).labels(model) for name, text in COUNTERS.items()
        }
        self._histograms = {}
        for name, text in HISTOGRAMS.items():
            buckets = SECONDS if name.endswith("seconds") else TOKENS
            histogram = self._make(Histogram, name, text, buckets=buckets)
            self._histograms[name] = histogram.labels(model)
        self._by_position = self._make(
            Counter, "spec_decode_num_accepted_tokens_per_pos", "By depth, from 0", "position"
        )
        self._ended = self._make(Counter, "request_success", "Sequences", "finished_reason")

    def follow(self, name: str, text: str, read: Callable[[], float]) -> None:
        self._make(Gauge, name, text).labels(self._model).set_function(read)

    def observe(self, served: Served) -> None:
        result, counters = served.result, self._counters
        self._ended.labels(self._model, FINISHED_REASONS[result.finish_reason]).inc()
        counters["prompt_tokens"].inc(len(result.prompt_tokens))
        counters["generation_tokens"].inc(len(result.tokens))
        counters["prefix_cache_queries"].inc(len(result.prompt_tokens))
        counters["prefix_cache_hits"].inc(result.cached_tokens)
        self._histograms["request_prompt_tokens"].observe(len(result.prompt_tokens))
        self._histograms["request_generation_tokens"].observe(len(result.tokens))
        if served.token_seconds:
            self._observe_times(served.token_seconds, result.first_token_seconds)
        for round in result.rounds:
            forced = int(round.notes.get("forced", 0))  # a grammar's tokens are no drafter's
            if (drafted := round.rows - 1 - forced - round.notes.get("scratch", 0)) > 0:
                counters["spec_decode_num_drafts"].inc()
                counters["spec_decode_num_draft_tokens"].inc(drafted)
                counters["spec_decode_num_verified_tokens"].inc(drafted)
                counters["spec_decode_num_accepted_tokens"].inc(round.accepted - forced)
                for position in range(round.accepted - forced):
                    self._by_position.labels(self._model, position).inc()

    def _observe_times(self, token_seconds: list[float], prefill: float) -> None:
        first, last = token_seconds[0], token_seconds[-1]
        seconds = {
            "time_to_first_token": first,
            "e2e_request_latency": last,
            "request_queue_time": max(first - prefill, 0),
            "request_prefill_time": prefill,
            "request_decode_time": last - first,
            "request_inference_time": prefill + last - first,
        }
        if len(token_seconds) > 1:
            seconds["request_time_per_output_token"] = (last - first) / (len(token_seconds) - 1)
        for name, value in seconds.items():
            self._histograms[f"{name}_seconds"].observe(value)
        for earlier, later in pairwise(sorted(set(token_seconds))):  # a round's tokens share a time
            self._histograms["inter_token_latency_seconds"].observe(later - earlier)

    def _make(
        self, kind: Callable[..., Any], name: str, text: str, *labels: str, **options: Any
    ) -> Any:
        return kind(
            f"vllm:{name}", text, ["model_name", *labels], registry=self.registry, **options
        )
