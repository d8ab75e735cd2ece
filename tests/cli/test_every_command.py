"""What holds for all commands alike. Every input and output here is in the user's home folder."""

import json
import re
import resource
import shlex
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import specdec
from specdec.cli.help import COMMANDS

MODEL = "'target.path={home}/my model' max_tokens=6 drafter=ngram"
DATA = f"{MODEL} data.path={{home}}/p.jsonl"
SMALL = "drafter=model 'drafter.path={home}/my model'"
TRAIN = "train.epochs=0.5 train.evaluations=1"
# Each job's command line, after that of any job whose output it reads.
JOBS = {
    "generate": [f"generate {MODEL} prompt=hi grammar.json_schema={{home}}/schema.json"],
    "run": [f"run {DATA} {SMALL} costs={{home}}/costs.yaml"],
    "sweep": [f"run -m {DATA} gate=fixed gate.width=1,2"],
    "tune": [f"tune {MODEL} {SMALL}"],
    "check": [f"check {DATA} {SMALL} data.limit=1"],
    "recommend": [f"recommend {DATA} {SMALL} recommend.seconds=1 gate=fixed"],
    "trace": [f"trace {DATA} {SMALL}"],
    "replay": [f"trace {DATA}", "replay trace={home}/0 costs={home}/costs.yaml"],
    "report": [f"run {DATA} {SMALL} gate=fixed", "report runs={home}/0 baseline={home}/0"],
    "report replays": [f"trace {DATA}", "replay trace={home}/0", "report runs={home}/1"],
    "train": [f"train {DATA} drafter=mtp {TRAIN} train.answers={{out}}-answers"],
    "train model": [f"train {DATA} {SMALL} {TRAIN}"],
    "quantize": [f"quantize {MODEL} target.weights=q8"],
    "export": [f"export {MODEL} export.format=ncnn"],
    "export drafter": [
        f"train {DATA} drafter=dflash {TRAIN}",
        f"export {MODEL} drafter=dflash drafter.path={{home}}/0",
    ],
}


@pytest.fixture
def home(llama, tmp_path, monkeypatch):
    home = tmp_path / "ann.example"
    shutil.copytree(llama, home / "my model")
    (home / "p.jsonl").write_text("".join(f'{{"prompt": "{"ab" * n}"}}\n' for n in range(1, 5)))
    (home / "schema.json").write_text(json.dumps({"type": "integer"}))
    (home / "costs.yaml").write_text("verify_ms: {1: 10, 32: 20}\ndraft_ms: {1: 1, 8: 2}")
    monkeypatch.setenv("HOME", str(home))
    return home


@pytest.fixture
def job(request, cli, home):
    """Runs the earlier command lines, and returns a function that runs the last."""

    def run(line, folder):
        words = shlex.split(line.format(home=home, out=home / folder))
        last_of_each = {word.partition("=")[0]: word for word in words}
        return cli(*last_of_each.values(), f"output_dir={home / folder}", defaults=False)

    *earlier, last = JOBS[request.param]
    for number, line in enumerate(earlier):
        assert run(line, str(number)).status == 0
    return lambda folder: run(last, folder)


def test_they_are_all_here():
    """The server's tests try the same."""
    assert {lines[-1].split()[0] for lines in JOBS.values()} == {*COMMANDS} - {"serve"}


@pytest.mark.parametrize("job", JOBS, indirect=True)
def test_no_file_names_the_home_folder_and_what_is_advised_works(job, cli, home):
    done = job("out")
    assert done.status == 0, done.err
    for file in filter(Path.is_file, home.rglob("*")):
        if not any((folder / ".gitignore").exists() for folder in file.parents[:3]):
            is_table = file.suffix == ".parquet"
            text = str(pq.read_table(file).to_pydict()).encode() if is_table else file.read_bytes()
            assert home.name.encode() not in text, file
    advised = re.findall(r"(?:with: | {2})specdec (.*)", done.out + done.err)
    targets = re.findall("Use it with (target.*)", done.out)
    advised += [f"generate prompt=hi drafter=none {options}" for options in targets]
    for line in advised:
        shorter = [] if line.startswith("train") else ["max_tokens=2", "data.limit=1"]
        again = cli(*shlex.split(line), *shorter, defaults=False)
        assert again.status == 0, (line, again.err)


@pytest.mark.parametrize(
    ("job", "folder", "name"),
    [
        *(("report", "0", name) for name in ("generations.jsonl", "summary.json", "costs.json")),
        ("report replays", "1", "summary.json"),
        ("replay", "0", "trace.json"),
    ],
    indirect=["job"],
)
def test_a_changed_digit_is_noticed_but_other_line_ends_are_no_damage(job, home, folder, name):
    file = home / folder / name
    whole = file.read_bytes()
    digit = [*re.finditer(rb"(?<=[ .\[])[1-8]", whole)][-1]
    file.write_bytes(whole[: digit.start()] + b"9" + whole[digit.end() :])
    done = job("out")
    assert done.status == 1 and f"{name} is missing or damaged" in done.err, done.err
    file.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n"))
    (specdec.load_trace if name == "trace.json" else specdec.load_runs)(file.parent)


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS, indirect=True)
def test_a_full_disk_gets_one_line_and_a_rerun_works(job):
    usual, refusals = resource.getrlimit(resource.RLIMIT_FSIZE), 0
    for room in (0, 1500, 9000):  # bytes for each file
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
        try:
            done = job(f"out{room}")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        if done.status:
            refusals += 1
            assert "Traceback" not in done.err and "Free some space" in done.err, done.err
            again = job(f"out{room}")
            assert again.status == 0, again.err
    assert refusals
