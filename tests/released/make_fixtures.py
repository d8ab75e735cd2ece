"""Made `examples` and `stored`. It is run at the release's commit, a40db51, and at no later one:

    cd tests && ../.venv/bin/python -m released.make_fixtures

Those folders stand for what users already have. So if a test of them fails, mend the package. A
later release adds folders of its own. This needs a CPU with AVX2, and the native kernels.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from unittest import mock

from released import home, setups
from released.home import EXAMPLES, STORED

import drafters
import specdec
from specdec.cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = "python your-own-drafter gates replay reports costs sweeps drafters training weights"
PAGES += " targets prompts"
SAVED_AS = {"your-own-drafter_1": "pairs", "your-own-drafter_3": "cell", "gates_1": "streak"}
KERNELS = ("portable", "avx2", "stock")
NUDGE = 2e-5  # of the weights, which moves a logit much further than any CPU's rounding does


def freeze_examples():
    for page in [ROOT / "README.md", *(ROOT / f"docs/{name}.md" for name in PAGES.split())]:
        text, stem = page.read_text(), page.stem.lower()
        for language, suffix in [("python", "py"), ("yaml", "yaml")]:
            for n, code in enumerate(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL), 1):
                name = SAVED_AS.get(f"{stem}_{n}", f"{stem}_{n}")
                (EXAMPLES / f"{name}.{suffix}").write_text(code)
        shell = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
        if commands := re.findall(r"^specdec (?:.*\\\n)*.*\n", shell, re.MULTILINE):
            (EXAMPLES / f"{stem}.sh").write_text("".join(commands))
    for notebook in ROOT.glob("notebooks/*.ipynb"):
        cells = [c["source"] for c in home.read_json(notebook)["cells"] if c["cell_type"] == "code"]
        code = "\n\n".join("# %%\n" + "".join(cell) for cell in cells)
        (EXAMPLES / f"notebook_{notebook.stem[2:]}.py").write_text(code + "\n")
    subprocess.run([sys.executable, "-m", "ruff", "format", "-q", EXAMPLES], check=True)


def run(line, status=0):
    if (found := main(shlex.split(line)[1:])) != status:
        raise SystemExit(f"{line} ended with {found}")


def run_until(line, owner, method, enough):
    """Presses Ctrl-C in the first call of that method at which there is `enough`."""
    real = getattr(owner, method)

    def interrupting(*arguments):
        if enough():
            raise KeyboardInterrupt
        return real(*arguments)

    with mock.patch.object(owner, method, interrupting):
        run(line, status=130)


def store_jobs():
    journal = Path("stored/unfinished-run/journal.jsonl")
    record = Path("stored/unfinished-training/training.json")
    stops = {
        "unfinished-run": (
            drafters.NgramDrafter,
            "propose",
            lambda: journal.exists() and len(home.read_lines(journal)) >= 3,
        ),
        "unfinished-training": (
            import_module("narrow").NarrowDrafter,
            "loss",
            lambda: home.read_json(record)["steps"] >= 5,
        ),
    }
    for job in home.JOBS:
        run_until(home.command(job), *stops[job]) if job in stops else run(home.command(job))
    run("specdec report runs=stored output_dir=report")
    Path("stored/report").mkdir()
    for name in ("results", "acceptance", "replays"):
        shutil.copy(f"report/{name}.csv", "stored/report")
    model = specdec.load_target("stored/quantized")
    logits = [round(logit, 4) for logit in model.logits([1, 2, 3, 4])[-1].tolist()]
    Path("stored/quantized_logits.json").write_text(json.dumps(logits) + "\n")
    shutil.copytree("stored", STORED)


def store_tokens():
    """Takes the first seed whose outputs are long, show drafts that are accepted and drafts that
    are not, and are the same on all kernels and with the weights nudged either way."""
    judges = [setups.Models(Path(name), name) for name in KERNELS]
    judges += [setups.Models(Path(f"nudged{n}"), KERNELS[0], n) for n in (NUDGE, -NUDGE)]
    lines = []
    for setup in setups.SETUPS:
        for seed in range(100):
            outputs = setups.decode(judges[0], setup, seed)
            rounds = [round for output in outputs for round in output["rounds"]]
            drafted, accepted = (sum(round[i] for round in rounds) for i in (1, 3))
            if (
                all(len(output["tokens"]) >= 16 for output in outputs)
                and (" plain " in setup or 2 <= accepted < drafted)
                and all(setups.decode(other, setup, seed) == outputs for other in judges[1:])
            ):
                break
        else:
            raise SystemExit(f"No seed suits {setup}")
        entry = json.dumps({"seed": seed, "outputs": outputs}, separators=(",", ":"))
        lines.append(f'"{setup}": {entry}')
    (STORED / "tokens.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    for folder in (EXAMPLES, STORED):
        shutil.rmtree(folder, ignore_errors=True)
    EXAMPLES.mkdir()
    freeze_examples()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["XDG_CACHE_HOME"] = scratch
        sys.path.append(scratch)
        home.write_inputs(home.write_models(Path()))
        store_jobs()
        store_tokens()
