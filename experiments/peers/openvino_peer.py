"""OpenVINO GenAI, as install_openvino.sh installs it, with its default precisions."""

import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from subprocess import PIPE
from typing import Any

import numpy as np

from specdec.checkpoints.checkpoint import find_checkpoint

# What each mode's best settings are chosen among.
SETTINGS = {
    "draft model": [
        *(f"num_assistant_tokens={width}" for width in (1, 3, 5)),
        "assistant_confidence_threshold=0.6",
    ],
    "lookup": [
        f"num_assistant_tokens={width} max_ngram_size={size}"
        for width, size in [(1, 3), (3, 3), (5, 4)]
    ],
}
INT4 = ("int4", "--group-size", "64", "--ratio", "1.0")  # the tied embedding stays at 8 bits


class OpenVino:
    settings: Mapping[str, Sequence[str]] = SETTINGS

    def __init__(self, env: Path, files: Path, model: str, drafter: str, threads: int) -> None:
        target, small = _export(env, files, model, *INT4), _export(env, files, drafter, "int8")
        self.nbytes = (target / "openvino_model.bin").stat().st_size
        script = Path(__file__).with_name("openvino_worker.py")
        command = [env / "bin/python", "-P", script, target, small, threads]
        self._worker = subprocess.Popen(list(map(str, command)), stdin=PIPE, stdout=PIPE, text=True)
        for mode, choices in {"plain": [""], **SETTINGS}.items():  # compiles each, off the clock
            self.decode(list(range(100, 132)), 8, mode, choices[0])

    def decode(self, prompt: list[int], most: int, mode: str, setting: str) -> tuple[int, float]:
        pairs = (word.split("=") for word in setting.split())
        return self._call("decode", prompt, most, mode, {k: json.loads(v) for k, v in pairs})

    def logits(self, tokens: list[int]) -> np.ndarray:
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            self._call("save_logits", tokens, file.name)
            return np.load(file.name)

    def _call(self, *words: Any) -> Any:
        assert self._worker.stdin and self._worker.stdout
        print(json.dumps(words), file=self._worker.stdin, flush=True)
        if not (answer := self._worker.stdout.readline()):
            raise RuntimeError("OpenVINO failed, with the message above")
        return json.loads(answer)


def _export(env: Path, files: Path, model: str, *format: str) -> Path:
    folder = files / f"{Path(model).name}-{format[0]}"
    if not folder.exists():
        partial, source = folder.with_name(f"{folder.name}.partial"), find_checkpoint(model).folder
        command = [env / "bin/optimum-cli", "export", "openvino", "--model", source]
        command += ["--task", "text-generation-with-past", "--weight-format", *format, partial]
        subprocess.run(list(map(str, command)), check=True)
        partial.rename(folder)
    return folder
