"""Quantises a model with the tools of llama.cpp, or of its fork ik_llama.cpp."""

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
    "IQ4_XS imatrix": ("IQ4_XS", True),
}
# The fork writes its own kind of matrix, and has no option to read special tokens as such.
IMATRIX_OPTIONS = {
    "llama.cpp": ("gguf", "--parse-special"),
    "ik_llama.cpp": ("dat", "--log-disable"),
}


def quantised(engine: str, build: Path, files: Path, model: str, format: str) -> Path:
    kind, calibrated = FORMATS[format]
    whole = files / f"{Path(model).name} F16.gguf"
    path = files / engine / f"{Path(model).name} {format}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        if not whole.exists():
            write_gguf(model, whole)
        options: list[str | Path] = [] if kind == "Q4_K_M" else ["--pure"]
        if calibrated:
            options += ["--imatrix", _importance_matrix(engine, build, model, whole)]
        with replacing(path) as scratch:
            run_program(build / "bin/llama-quantize", *options, whole, scratch, kind)
    return path


def _importance_matrix(engine: str, build: Path, model: str, whole: Path) -> Path:
    """On the text that specdec calibrates on."""
    suffix, *options = IMATRIX_OPTIONS[engine]
    path, file = whole.with_suffix(f".imatrix.{suffix}"), whole.with_suffix(".txt")
    if not file.exists():
        target = specdec.load_target(model, weights="q4")
        texts = write_answers(target, calibration_prompts(target.encode, None))
        write_text(file, "\n".join(target.tokenizer.decode(text.tokens) for text in texts))
    if not path.exists():
        partial = whole.with_suffix(f".partial.{suffix}")  # it saves as it goes
        options += ["--no-escape", "--no-ppl"]
        run_program(build / "bin/llama-imatrix", "-m", whole, "-f", file, "-o", partial, *options)
        partial.rename(path)
    return path


def run_program(*command: str | Path) -> str:
    """Returns what it printed."""
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[-500:]}")
    return done.stdout
