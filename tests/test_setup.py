"""scripts/make_venv.sh, among stand-ins for the Pythons that a Mac has."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts/make_venv.sh"
PYTHON = """#!/bin/sh
case "$*" in
--version) echo Python {version}.0 ;;
"-m venv "*) mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; cp "$0" "$3/bin/pip"
  touch "$3/pyvenv.cfg" ;;
"-m pip install"*) exit 1 ;;
*) code=$2; shift 2; exec {real} -S -c "import sys; sys.version_info = ({numbers}, 0)
$code" "$@" ;;
esac
"""


@pytest.fixture
def set_up(tmp_path):
    (tools := tmp_path / "bin").mkdir()
    for name in ("sh", "mkdir", "cp", "touch", "rm"):
        (tools / name).symlink_to(shutil.which(name))

    def run(wanted="", **programs):
        for name, version in programs.items():
            fields = {"version": version, "numbers": version.replace(".", ", ")}
            text = PYTHON.format(real=os.path.realpath(sys.executable), **fields)
            (file := tools / name.replace("_", ".")).write_text(version if name == "uv" else text)
            file.chmod(0o755)
        options = {
            "cwd": tmp_path,
            "env": {"PATH": str(tools)},
            "capture_output": True,
            "text": True,
        }
        done = subprocess.run(["sh", SCRIPT, wanted], **options)
        if done.returncode:
            return done.stderr
        return subprocess.run([".venv/bin/python", "--version"], **options).stdout.strip()

    return run


@pytest.mark.parametrize("usual", ["3.9", "3.15"])
def test_a_python_that_fits_is_found(set_up, usual):
    assert set_up(python3=usual, python3_12="3.12") == "Python 3.12.0"


def test_a_venv_is_kept_until_it_is_stale_or_another_python_is_named(set_up, tmp_path):
    set_up(python3="3.11", old="3.9", python3_13="3.13")
    (mark := tmp_path / ".venv/installed").touch()
    assert (set_up(), mark.exists()) == ("Python 3.11.0", True)
    assert "PYTHON=old does not fit" in set_up("old")
    assert (set_up("python3.13"), mark.exists()) == ("Python 3.13.0", False)
    shutil.copy(tmp_path / "bin/old", tmp_path / ".venv/bin/python")
    assert set_up() == "Python 3.11.0"


def test_uv_fetches_one_and_without_it_the_versions_are_named(set_up):
    assert "needs Python 3.11" in set_up(python3="3.9")
    uv = '#!/bin/sh\n[ "$*" = "venv --seed --python 3.13 .venv" ] && fetched -m venv .venv'
    assert set_up(uv=uv, fetched="3.13") == "Python 3.13.0"


def test_a_folder_that_is_no_venv_is_left_alone(set_up, tmp_path):
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv/mine").touch()
    assert "Move it away" in set_up(python3="3.12")
    assert (tmp_path / ".venv/mine").exists()
