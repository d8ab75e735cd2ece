"""Made the newest release's folder. It is run by the Python of a checkout of that release:

    cd tests && CHECKOUT/.venv/bin/python -m released.make_fixtures CHECKOUT

0.1.0 is commit a40db51, and 0.2.0 is d6ca46c. Their folders stand for what users already have. So
if a test of them fails, mend the package. This needs a CPU with AVX2, and the native kernels.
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

import httpx
from released import home
from released.releases import RELEASES, TARGET

import specdec
from specdec.cli.main import main

*EARLIER, RELEASE = RELEASES
COPY = Path(RELEASE.copy)
SAVED_AS = {"gates_3": "top", "tutorial_1": "echo", "training_1": "focal"}
SAVED_AS["your-own-drafter_3"] = "recycle"
NOT_EXAMPLES = {"drafters_1", "targets_1"}  # a script for PyTorch, and lines of our own source
KERNELS = ("portable", "avx2", "stock")
NUDGE = 2e-5  # of the weights, which moves a logit much further than any CPU's rounding does


def freeze_examples(checkout):
    """Copies the examples that no earlier release had. A page's commands go in `PAGE.sh`."""
    frozen = "\n".join(file.read_text() for old in EARLIER for file in old.examples.glob("*.*"))
    for page in [checkout / "README.md", *checkout.glob("docs/*.md")]:
        text, stem = page.read_text(), page.stem.lower()
        for language, suffix in [("python", "py"), ("yaml", "yaml"), ("json", "jsonl")]:
            for n, code in enumerate(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL), 1):
                name = SAVED_AS.get(f"{stem}_{n}", f"{stem}_{n}")
                if code not in frozen and name not in NOT_EXAMPLES:
                    (RELEASE.examples / f"{name}.{suffix}").write_text(code)
        shell = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace(".venv/bin/", "")
        commands = re.findall(r"^(?:mlx.launch .*)?specdec (?:.*\\\n)*.*\n", shell, re.MULTILINE)
        if new := [line for line in commands if line not in frozen]:
            (RELEASE.examples / f"{stem}.sh").write_text("".join(new))
    subprocess.run([sys.executable, "-m", "ruff", "format", "-q", RELEASE.examples], check=True)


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


def serve(line):
    with home.serving(line) as url:
        for prompt, answers in [("abc", 2), ("abcd", 1)]:
            body = {"prompt": prompt, "n": answers, "max_tokens": 12, "ignore_eos": True}
            reply = httpx.post(f"{url}/completions", json=body, trust_env=False, timeout=60)
            reply.raise_for_status()


def store_jobs():
    journal = COPY / "unfinished-run/journal.jsonl"
    record = COPY / "unfinished-training/training.json"
    stops = {
        "unfinished-run": (
            import_module("recycle").RecycleDrafter,
            "propose",
            lambda: journal.exists() and len(home.read_lines(journal)) >= 3,
        ),
        "unfinished-training": (
            import_module("narrow").NarrowDrafter,
            "loss",
            lambda: home.read_json(record)["steps"] >= 5,
        ),
    }
    for job in RELEASE.jobs:
        line = RELEASE.command(job)
        if job in stops:
            run_until(line, *stops[job])
        elif job == "served":
            serve(line)
        else:
            run(line)


def store_report():
    """Keeps the tables that hold the figures, and the list of the report's files."""
    (COPY / "report").mkdir()
    kept = {"run": ["results.csv", "acceptance.csv", "report.checksums.json"]}
    kept |= {"served": ["served.csv"], "compared": ["rejections.csv"]}
    for job, names in kept.items():
        run(f"specdec report runs={COPY / job} output_dir=reports/{job}")
        for name in names:
            shutil.copy(f"reports/{job}/{name}", COPY / "report")


def store_logits():
    """Loading calibrated weights also leaves their statistics in the cache."""
    with mock.patch("specdec.calibration.text.ANSWER_TOKENS", 12):
        targets = {"calibrated": specdec.load_target(TARGET, weights="q4-calibrated")}
    shutil.copytree("specdec/calibration", COPY / "calibration")
    targets["rotated"] = specdec.load_target(COPY / "rotated")
    for name, target in targets.items():
        logits = [round(logit, 4) for logit in target.logits([1, 2, 3, 4])[-1].tolist()]
        (COPY / f"{name}_logits.json").write_text(json.dumps(logits) + "\n")


def store_tokens():
    """Takes the first seed whose outputs are long, show drafts that are accepted and drafts that
    are not, and are the same on all kernels and with the weights nudged either way."""
    from released import setups  # it imports one of the frozen examples

    judges = [setups.Models(Path(name), name) for name in KERNELS]
    judges += [setups.Models(Path(f"nudged{n}"), KERNELS[0], n) for n in (NUDGE, -NUDGE)]
    lines = []
    for setup in setups.SETUPS[RELEASE.version]:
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
    (RELEASE.stored / "tokens.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    if not Path(specdec.__file__).is_relative_to(checkout):
        raise SystemExit(f"Run this with the Python of {checkout}")
    shutil.rmtree(RELEASE.examples.parent, ignore_errors=True)
    RELEASE.examples.mkdir(parents=True)
    freeze_examples(checkout)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["XDG_CACHE_HOME"] = os.environ["HOME"] = scratch  # paths are stored with ~
        sys.path.append(scratch)
        home.write_inputs(home.write_models(Path()))
        for release in EARLIER:
            shutil.copytree(release.stored, release.copy)
        store_jobs()
        store_report()
        store_logits()
        shutil.copytree(COPY, RELEASE.stored)
        store_tokens()
