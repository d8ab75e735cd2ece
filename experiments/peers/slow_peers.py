"""mlx-lm and transformers, which are too slow on a CPU for more than one short prompt."""

import copy
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx_lm.generate import generate_step, speculative_generate_step
from mlx_lm.models.cache import make_prompt_cache
from transformers import AutoModelForCausalLM

from specdec.checks.speed import load_with_mlx_lm


class MlxLm:
    """At our bit widths. Stock MLX has one thread on a CPU."""

    def __init__(self, model: str, drafter: str, prompt: list[int]) -> None:
        self._model, self._drafter = load_with_mlx_lm(model, "q4"), load_with_mlx_lm(drafter, "q8")
        self._caches = [make_prompt_cache(self._model), make_prompt_cache(self._drafter)]
        before, self._last = mx.array([prompt[:-1]]), mx.array(prompt[-1:])
        for network, cache in zip((self._model, self._drafter), self._caches, strict=True):
            network(before, cache=cache)
            mx.eval([layer.state for layer in cache])

    def decode(self, most: int, drafts: bool) -> tuple[int, float]:
        """From the prompt's last token, so every token has a pass."""
        target_cache, drafter_cache = copy.deepcopy(self._caches)
        cache = target_cache + drafter_cache if drafts else target_cache
        options: dict[str, Any] = {"max_tokens": most, "prompt_cache": cache}
        tokens: Iterator[object] = (
            speculative_generate_step(self._last, self._model, self._drafter, **options)
            if drafts
            else generate_step(self._last, self._model, **options)
        )
        started = perf_counter()
        stamps = [perf_counter() for _ in tokens]
        mx.synchronize()
        if drafts:
            return len(stamps), stamps[-1] - started
        return len(stamps) - 1, stamps[-1] - stamps[0]  # its plain steps run one ahead


class Transformers:
    """In float32. It has no 4-bit weights of its own for a CPU."""

    def __init__(self, model: str, drafter: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._model, self._drafter = (
            AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            for name in (model, drafter)
        )
        self.parameters = self._model.num_parameters()

    def logits(self, tokens: list[int]) -> np.ndarray:
        with torch.no_grad():
            return self._model(torch.tensor([tokens])).logits[0].numpy()

    def decode(self, prompt: list[int], most: int, drafts: bool) -> tuple[int, float]:
        """The clock starts at the first tokens, which come with the prefill."""
        stamps: list[tuple[int, float]] = []

        class Clock:
            def put(self, tokens: Any) -> None:
                stamps.append((tokens.numel(), perf_counter()))

            def end(self) -> None: ...

        model: Any = self._model
        options = {"assistant_model": self._drafter} if drafts else {}
        model.generate(
            torch.tensor([prompt]),
            max_new_tokens=most,
            do_sample=False,
            streamer=Clock(),
            **options,
        )
        return sum(count for count, _ in stamps[2:]), stamps[-1][1] - stamps[1][1]
