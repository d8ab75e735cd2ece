"""Quantises a model with llama.cpp's own tools."""

import subprocess
from pathlib import Path

import specdec
from experiments.peers.gguf_files import write_gguf
from specdec.calibration.text import calibration_prompts, write_answers
from specdec.store.files import replacing, write_text

# Each name's type, and whether it has an importance matrix. Q4_K_M mixes widths by design. The
# others have every matrix at one width, as ours do.
FORMATS = {
    "Q8_0": ("Q8_0", False),
    "Q4_0": ("Q4_0", False),
    "Q4_0 imatrix": ("Q4_0", True),
    "Q4_K_M imatrix": ("Q4_K_M", True),
}


def quantised(build: Path, files: Path, model: str, format: str) -> Path:
    kind, calibrated = FORMATS[format]
    whole, path = (files / f"{Path(model).name} {suffix}.gguf" for suffix in ("F16", format))
    if not path.exists():
        if not whole.exists():
            write_gguf(model, whole)
        options: list[str | Path] = [] if kind == "Q4_K_M" else ["--pure"]
        if calibrated:
            options += ["--imatrix", _importance_matrix(build, model, whole)]
        with replacing(path) as scratch:
            _run(build / "bin/llama-quantize", *options, whole, scratch, kind)
    return path


def _importance_matrix(build: Path, model: str, whole: Path) -> Path:
    """On the text that specdec calibrates on."""
    path, file = whole.with_suffix(".imatrix.gguf"), whole.with_suffix(".txt")
    if not file.exists():
        target = specdec.load_target(model, weights="q4")
        texts = write_answers(target, calibration_prompts(target.encode, None))
        write_text(file, "\n".join(target.tokenizer.decode(text.tokens) for text in texts))
    if not path.exists():
        partial = whole.with_suffix(".partial.gguf")  # it saves as it goes
        options = "--parse-special", "--no-escape", "--no-ppl"
        _run(build / "bin/llama-imatrix", "-m", whole, "-f", file, "-o", partial, *options)
        partial.rename(path)
    return path


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[-500:]}")
