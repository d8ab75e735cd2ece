"""Serves OpenVINO GenAI over pipes from an environment of its own, a JSON line for each call."""

import json
import os
import sys
from functools import cache
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

TARGET, DRAFTER, THREADS = sys.argv[1:]
OPTIONS = {"INFERENCE_NUM_THREADS": int(THREADS)}


@cache
def pipeline(mode: str) -> Any:
    drafting: dict[str, Any] = {"prompt_lookup": True} if mode == "lookup" else {}
    if mode == "draft model":
        drafting["draft_model"] = genai.draft_model(DRAFTER, "CPU", **OPTIONS)
    return genai.LLMPipeline(TARGET, "CPU", **OPTIONS, **drafting)


@cache
def network() -> Any:
    model = ov.Core().compile_model(f"{TARGET}/openvino_model.xml", "CPU", OPTIONS)
    return model.create_infer_request()


def decode(prompt: list[int], most: int, mode: str, settings: dict[str, Any]) -> tuple[int, float]:
    """The tokens after the first, and their seconds by its own clock."""
    ids = ov.Tensor(np.array([prompt], np.int64))
    result = pipeline(mode).generate(ids, max_new_tokens=most, do_sample=False, **settings)
    times = result.perf_metrics
    milliseconds = times.get_generate_duration().mean - times.get_ttft().mean
    return len(result.tokens[0]) - 1, milliseconds / 1000


def save_logits(tokens: list[int], file: str) -> None:
    ids = np.array([tokens], np.int64)
    inputs = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.arange(len(tokens))[None],
        "beam_idx": np.zeros(1, np.int32),
    }
    network().reset_state()
    np.save(file, network().infer(inputs)["logits"][0])


def main() -> None:
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # the library prints on standard output
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            function: Any = {"decode": decode, "save_logits": save_logits}[name]
            print(json.dumps(function(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
