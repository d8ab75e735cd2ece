import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from specdec.errors import SpecdecError
from specdec.options.saved import read_saved_config, write_config
from specdec.store.formats import FileFormat, filling
from specdec.store.job import JobFolder, hold
from specdec.store.kinds import JobKind


class Notes(JobFolder):
    kind = JobKind("notes", ("options.json", "done.txt"), temporary=("draft.txt",))

    def saved_options(self):
        file = self.path / "options.json"
        return json.loads(file.read_text()) if file.exists() else None


class SharedNotes(Notes):
    kind = replace(Notes.kind, waits=True, takes_turn=False)


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != "cache")


def test_one_job_at_a_time_and_an_idle_one_leaves_nothing(tmp_path):
    with (
        hold(Notes(tmp_path / "a/b", {})),
        pytest.raises(SpecdecError, match="Another job is writing"),
    ):
        hold(Notes(tmp_path / "a/b", {})).__enter__()
    assert names(tmp_path) == []


def test_jobs_that_wait_take_turns(tmp_path):
    (counter := tmp_path / "count").write_text("0")

    def add_one(_):
        with hold(SharedNotes(tmp_path, {})):
            count = int(counter.read_text())
            time.sleep(0.001)
            counter.write_text(str(count + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(40)))
    assert counter.read_text() == "40"


def test_a_refusal_names_the_file_or_the_option(tmp_path):
    (tmp_path / "done.txt").write_text("mine")
    with pytest.raises(SpecdecError, match=r"other files, such as done\.txt"):
        hold(Notes(tmp_path, {})).__enter__()
    (tmp_path / "options.json").write_text('{"gate": {"width": 3}}')
    with pytest.raises(SpecdecError, match=r"gate\.width=3 there, and 4 here"):
        hold(Notes(tmp_path, {"gate": {"width": 4}})).__enter__()
    assert names(tmp_path) == ["done.txt", "options.json"]


def test_it_moves_and_removes_only_its_own_files(tmp_path):
    for name in ("options.json", "done.txt", "draft.txt", ".done.txt.77", ".done.txt.swp", "mine"):
        (tmp_path / name).write_text("{}")
    with hold(folder := Notes(tmp_path, {})):
        folder.finish()
        folder.set_aside()
        assert not folder.is_finished
    assert names(tmp_path) == [".done.txt.swp", "earlier-1", "mine"]
    assert names(tmp_path / "earlier-1") == ["done.txt", "options.json"]


def test_an_older_file_gets_the_fields_that_it_lacks():
    form = FileFormat(2, [filling(unit="ms", note="")])
    assert form.parse({"format_version": 1, "unit": "s"}, "f") == {"unit": "s", "note": ""}
    with pytest.raises(SpecdecError, match=r"f is from a newer specdec \(format 3\)"):
        form.parse({"format_version": 3}, "f")
    for data in ([], {}, {"format_version": "1"}, {"format_version": 0}, {"format_version": 1.5}):
        with pytest.raises(SpecdecError, match="no whole number as its format_version"):
            form.parse(data, "f")


def test_a_saved_config_gives_back_any_text(tmp_path):
    texts = ["${a}", r"\${a}", r"\\${a}", r"\\\${a} ${b}", "\\ $ {"]
    write_config(tmp_path, {"stop": texts})
    assert read_saved_config(tmp_path)["stop"] == texts
