"""llama.cpp, as build_llama_cpp.sh builds it: its library, and its speculative loop."""

import importlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import perf_counter

import numpy as np

from specdec import Target

CONTEXT = 4096
# What its best settings are chosen among. Its kernels favour 4 rows, which is a draft of 3.
MODEL = "--spec-draft-n-max {} --spec-draft-p-min {}"
SIMPLE = "--spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}"
DRAFT_SETTINGS = [
    *(f"--spec-type draft-simple {MODEL.format(*s)}" for s in [(1, 0), (3, 0), (3, 0.5), (7, 0.7)]),
    f"--spec-type ngram-simple,draft-simple {MODEL.format(3, 0)} {SIMPLE.format(4, 7)}",
]
NGRAM_SETTINGS = [
    *(f"--spec-type ngram-simple {SIMPLE.format(*sizes)}" for sizes in [(2, 3), (4, 7)]),
    "--spec-type ngram-map-k --spec-ngram-map-k-size-n 3 --spec-ngram-map-k-size-m 3",
]


class LlamaCpp:
    """Flash attention is off unless asked for: on a CPU it slows decoding at long contexts."""

    settings: Mapping[str, Sequence[str]] = {
        "draft model": DRAFT_SETTINGS,
        "n-gram": NGRAM_SETTINGS,
    }

    def __init__(
        self, build: Path, model: Path, drafter: Path, ours: Target, flash: bool = False
    ) -> None:
        """`ours` gives the threads, the tokenizer and the end tokens."""
        self._ours, threads = ours, ours.kernels.threads
        os.environ["LLAMA_CPP_LIB_PATH"] = str((build / "bin").absolute())
        sys.path.append(str(build / "source"))
        self._api = api = importlib.import_module("llama_cpp")
        importlib.import_module("llama_cpp._logger").set_verbose(False)
        self._program = build / "bin/llama-speculative-simple"
        self.path, self._drafter = model, drafter

        api.llama_backend_init()
        loaded = api.llama_model_load_from_file(bytes(self.path), api.llama_model_default_params())
        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = CONTEXT
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash)
        self._context = api.llama_init_from_model(loaded, options)
        self._batch = api.llama_batch_init(CONTEXT, 0, 1)
        self.nbytes = api.llama_model_size(loaded)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(loaded))

    def forward(self, tokens: Sequence[int], start: int, scored: int) -> np.ndarray:
        """Drops the cache from `start` on. The logits are a view, until the next pass."""
        api, batch = self._api, self._batch
        api.llama_memory_seq_rm(api.llama_get_memory(self._context), 0, start, -1)
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.logits[i] = (
                token,
                start + i,
                i >= len(tokens) - scored,
            )
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        if api.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(
            api.llama_get_logits(self._context), (scored, self._vocabulary)
        )

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        return self.forward(tokens, 0, len(tokens)).copy()

    def time_pass(self, start: int, rows: int, scored: int) -> float:
        started = perf_counter()
        self.forward(range(100, 100 + rows), start, scored).argmax(axis=1)
        return perf_counter() - started

    def decode(self, prompt: list[int], most: int, mode: str, setting: str) -> tuple[int, float]:
        if mode == "plain":
            return self._plain(prompt, most)
        text = self._ours.tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
        return self._speculative(text, most, setting)

    def _plain(self, prompt: list[int], most: int) -> tuple[int, float]:
        token, count = int(self.forward(prompt, 0, 1).argmax()), 0
        started = perf_counter()
        while count < most - 1 and token not in self._ours.end_tokens:
            token = int(self.forward([token], len(prompt) + count, 1).argmax())
            count += 1
        return count, perf_counter() - started

    def _speculative(self, text: str, most: int, settings: str) -> tuple[int, float]:
        """By its own clock, which starts after the drafter's prefill as well as the target's."""
        threads = str(self._ours.kernels.threads)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as prompt:
            print(text, file=prompt, flush=True)  # it drops one last newline
            command = [str(self._program), "-m", str(self.path), "-f", prompt.name, "--no-escape"]
            command += ["-n", str(most - 1), "-c", str(CONTEXT), "--temp", "0", "-t", threads]
            command += ["--flash-attn", "off"]
            command += ["-md", str(self._drafter), "-td", threads] * ("draft-simple" in settings)
            log = subprocess.run(
                [*command, *settings.split()], capture_output=True, text=True, errors="replace"
            )
        if not (found := re.search(r"decoded +(\d+) tokens in +([\d.]+) seconds", log.stderr)):
            raise RuntimeError(f"llama.cpp failed: {log.stderr[-500:]}")
        return int(found[1]), float(found[2])
