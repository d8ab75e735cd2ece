"""Prometheus metrics, under vLLM's names so that its tools and dashboards read them."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from specdec.serving.worker import Served

SECONDS = [0.01 * 2**power for power in range(16)]
COUNTERS = {
    "prompt_tokens": "Tokens of prompts",
    "generation_tokens": "Tokens of answers",
    "spec_decode_num_drafts": "Rounds that verified a draft",
    "spec_decode_num_draft_tokens": "Drafted tokens that the gate kept",
    "spec_decode_num_verified_tokens": "Drafted tokens that were verified, which are the same",
    "spec_decode_num_accepted_tokens": "Drafted tokens that were emitted",
}
LATENCIES = {
    "time_to_first_token_seconds": "From a request's arrival to its first token",
    "e2e_request_latency_seconds": "From a request's arrival to its last token",
}


class Metrics:
    """A sequence is counted when it ends."""

    def __init__(self, model: str) -> None:
        self.registry, self._model = CollectorRegistry(), model
        self._counters = {
            n: self._make(Counter, n, text).labels(model) for n, text in COUNTERS.items()
        }
        self._first, self._last = (
            self._make(Histogram, *own, buckets=SECONDS).labels(model) for own in LATENCIES.items()
        )
        self._by_position = self._make(
            Counter, "spec_decode_num_accepted_tokens_per_pos", "By depth, from 0", "position"
        )
        self._ended = self._make(Counter, "request_success", "Sequences", "finished_reason")

    def follow(self, name: str, text: str, read: Callable[[], float]) -> None:
        self._make(Gauge, name, text).labels(self._model).set_function(read)

    def observe(self, served: Served) -> None:
        result, counters = served.result, self._counters
        self._ended.labels(self._model, result.finish_reason).inc()
        counters["prompt_tokens"].inc(len(result.prompt_tokens))
        counters["generation_tokens"].inc(len(result.tokens))
        if served.token_seconds:
            self._first.observe(served.token_seconds[0])
            self._last.observe(served.token_seconds[-1])
        for round in result.rounds:
            forced = int(round.notes.get("forced", 0))  # a grammar's tokens are no drafter's
            if (drafted := round.rows - 1 - forced - round.notes.get("scratch", 0)) > 0:
                counters["spec_decode_num_drafts"].inc()
                counters["spec_decode_num_draft_tokens"].inc(drafted)
                counters["spec_decode_num_verified_tokens"].inc(drafted)
                counters["spec_decode_num_accepted_tokens"].inc(round.accepted - forced)
                for position in range(round.accepted - forced):
                    self._by_position.labels(self._model, position).inc()

    def _make(
        self, kind: Callable[..., Any], name: str, text: str, *labels: str, **options: Any
    ) -> Any:
        return kind(
            f"vllm:{name}", text, ["model_name", *labels], registry=self.registry, **options
        )
