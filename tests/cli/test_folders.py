"""Commands lose no file, and their records name no home folder."""

import errno
import shutil
from pathlib import Path

import pytest
import yaml

import specdec
from specdec.report.folder import ReportFolder
from specdec.store.files import locking

QUICK = "gate=fixed", "costs=costs.yaml", "prompt=abc", "max_tokens=4"


@pytest.fixture(autouse=True)
def costs(tmp_path):
    (tmp_path / "costs.yaml").write_text("verify_ms: {1: 10, 9: 12}\ndraft_ms: {1: 1, 8: 2}\n")


@pytest.mark.parametrize(
    ("command", "name"),
    [("generate", "generation.json"), ("check", "check.json"), ("run", "journal.jsonl")],
)
def test_a_users_file_and_another_jobs_lock_are_respected(cli, command, name):
    Path("a").mkdir()
    with locking(Path("a/.lock")):
        assert "Another job is writing" in cli(command, *QUICK, "output_dir=a").err
    Path("a", name).write_text('{"format_version": 1}')
    assert f"other files, such as {name}" in cli(command, *QUICK, "output_dir=a").err
    assert Path("a", name).read_text() == '{"format_version": 1}'


def report(folder, **texts):
    with ReportFolder(folder, ["plot"]).drafting() as draft:
        draft.mkdir()
        for name, text in texts.items():
            (draft / name.replace("_", ".")).write_text(text)


def held(folder):
    files = [f for f in folder.rglob("*.*") if f.is_file() and "checksums" not in f.name]
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


def test_a_report_replaces_only_what_the_last_one_wrote(tmp_path):
    (paper := tmp_path / "paper").mkdir()
    (paper / "plot.pdf").write_text("mine")
    report(paper, a_tex="1", b_tex="1", c_tex="1")
    (paper / "c.tex").write_text("edited")
    report(paper, a_tex="2", c_tex="2")
    after = {"plot.pdf": "mine", "a.tex": "2", "c.tex": "2", "earlier-1/c.tex": "edited"}
    assert held(paper) == after
    with pytest.raises(specdec.SpecdecError, match=r"other files, such as plot\.pdf"):
        report(paper, a_tex="3", plot_pdf="3")
    assert held(paper) == after


def test_a_report_with_no_listing_gives_way_and_is_kept(tmp_path):
    (old := tmp_path / "old").mkdir()
    names = "report.md", "report.tex", "results.csv", "plot.png"
    for name in names:
        (old / name).write_text("old")
    report(old, report_md="new", report_tex="new", results_csv="new")
    assert held(old) == dict.fromkeys(names[:3], "new") | {f"earlier-1/{n}": "old" for n in names}


def test_training_goes_on_after_a_full_disk(cli, monkeypatch):
    Path("p.txt").write_text("a\nb\nc\n")
    words = "train", "drafter=mtp", "data.path=p.txt", "max_tokens=4", "output_dir=a"
    write = Path.write_bytes

    def full(path, data):
        if "tap_" in path.name:
            raise OSError(errno.ENOSPC, "No space left")
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        assert "No space left" in cli(*words).err.splitlines()[-1]
    assert cli(*words).status == 0


def test_records_name_no_home_folder_and_rerun_under_another(cli, llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(llama, "model")
    paths = [f"{name}={tmp_path}/model" for name in ("target.path", "drafter.path")]
    words = "run", "-m", "drafter=model", *paths, *QUICK[::2], f"costs={tmp_path}/costs.yaml"
    assert cli(*words, f"output_dir={tmp_path}/a").status == 0
    for file in filter(Path.is_file, Path("a").rglob("*")):
        assert bytes(tmp_path) not in file.read_bytes(), file
    assert "skipped" in cli(*words, "output_dir=a").out

    (other := tmp_path / "other").mkdir()
    for name in ("model", "costs.yaml"):
        Path(name).rename(other / name)
    monkeypatch.setenv("HOME", str(other))
    text = f"{other}/model is text here"
    assert (
        cli("run", "a/0/config.yaml", f"prompt={text}", "output_dir=b", defaults=False).status == 0
    )
    saved = yaml.safe_load(Path("b/config.yaml").read_text())
    assert (saved["drafter"]["path"], saved["prompt"]) == ("~/model", text)


@pytest.mark.parametrize(
    "words",
    [
        "run prompt=a gate=fixed",
        "trace prompt=a",
        "tune",
        "check prompt=a",
        "generate prompt=a gate=fixed",
        "recommend",
        "train drafter=mtp data.path=p.txt",
        "quantize target.weights=q8",
        "export export.format=ncnn",
        "export drafter=dflash2",
    ],
)
def test_every_heavy_command_waits_for_the_cores(cli, monkeypatch, words):
    def busy(threads, stack):
        raise specdec.SpecdecError("It would wait.")

    Path("p.txt").write_text("a\nb\n")
    monkeypatch.setattr("specdec.store.turns._claim", busy)
    monkeypatch.setattr("specdec.cli.build._loaded", {})
    monkeypatch.setattr("specdec.cli.build.load_target", pytest.fail)
    assert "It would wait." in cli(*words.split(), "output_dir=a").err
    assert not Path("a").exists()
