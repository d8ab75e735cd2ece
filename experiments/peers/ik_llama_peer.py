"""ik_llama.cpp, from a checkout that the user has built, timed by its own `llama-spec-bench`."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf
import numpy as np

from experiments.peers.llama_models import run_program
from experiments.peers.llama_peer import CONTEXT
from specdec import Target

PROGRAMS = ("llama-spec-bench", "llama-quantize", "llama-imatrix")
# Repacked weights and merged projections. The empty prefix turns its chat template off.
OPTIONS = ("-rtr", "-mqkv", "--in-prefix", "", "--no-escape", "--temp", "0", "--log-disable")
DRAFTS = [f"draft:n_max={n},p_min={p}" for n, p in [(3, 0), (1, 0), (3, 0.5), (7, 0.7)]]
LOOKUPS = [
    *(f"ngram-{kind}:n_max=3,ngram_size_n=3,ngram_size_m=3" for kind in ("map-k", "simple")),
    *(f"suffix:n_max={n},suffix_min_match_len={length}" for n, length in [(3, 3), (7, 5)]),
]


def _choices(stages: list[str]) -> list[str]:
    """Flash attention is on by default. The first stage, the likeliest, is also tried without."""
    choices = [f"--spec-type {stage}" for stage in stages]
    return [*choices, f"{choices[0]} --flash-attn off"]


class IkLlamaCpp:
    settings: Mapping[str, Sequence[str]] = {
        "plain": ["--flash-attn on", "--flash-attn off"],
        "draft model": _choices(DRAFTS),
        "n-gram": _choices(LOOKUPS),
    }

    def __init__(self, checkout: Path, model: Path, drafter: Path, ours: Target) -> None:
        """`ours` gives the threads and the tokenizer."""
        self._checkout, self._model, self._drafter = checkout.absolute(), model, drafter
        self._tokenizer, self._threads = ours.tokenizer, str(ours.kernels.threads)
        self.nbytes = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(model).tensors)

    def logits(self, tokens: list[int]) -> np.ndarray:
        program = self._model.with_name("ik_logits")
        if not program.exists():
            root, library = self._checkout, self._checkout / "build/src"
            flags = f"-I{root}/include", f"-I{root}/ggml/include", f"-Wl,-rpath,{library}"
            source = Path(__file__).with_name("ik_logits.cpp")
            run_program("c++", source, *flags, library / "libllama.so", "-o", program)
        with tempfile.NamedTemporaryFile() as file:
            run_program(program, self._model, self._threads, file.name, *map(str, tokens))
            return np.fromfile(file.name, np.float32).reshape(len(tokens), -1)

    def decode(self, prompt: list[int], most: int, mode: str, setting: str) -> tuple[int, float]:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            text = self._tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
            print(text, file=file, flush=True)  # it drops one last newline
            options = ["-f", file.name, "-n", str(most - 1), "-c", str(CONTEXT), *OPTIONS]
            options += ["-m", str(self._model), "-t", self._threads, *setting.split()]
            if mode == "draft model":
                options += ["-md", str(self._drafter), "-td", self._threads]
            program = self._checkout / "build/bin" / PROGRAMS[0]
            lines = run_program(program, *options, "--output-format", "jsonl").splitlines()
        attempt = json.loads(next(line for line in lines if line.startswith("{")))
        # It runs a pass after each token but an end token, so this counts its passes.
        return attempt["generated"] - (attempt["stop"] == "eog"), attempt["decode_s"]
