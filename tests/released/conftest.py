"""The two promises to users: the docs' programs keep working, and stored data opens whole.

These tests use only the names and commands that the released docs show.
"""

import ast
import shlex
import shutil
import sys

import pytest
from matplotlib.figure import Figure
from released import home
from released.releases import RELEASES, TARGET, V0_1

import specdec


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    folder = home.write_models(tmp_path_factory.mktemp("hub"))
    shutil.copy(V0_1.stored / "mtp/mtp.safetensors", folder / TARGET)  # as its own head
    shutil.copytree(V0_1.stored / "dflash", folder / "z-lab/Qwen3-8B-DFlash-b16")
    return folder


@pytest.fixture(scope="session")
def tiny(hub):
    return specdec.load_target(hub / TARGET)


@pytest.fixture(params=RELEASES, ids=str)
def release(request):
    return request.param


@pytest.fixture
def blank_figures(monkeypatch):
    """Rendering takes most of a report's time, so only one report here keeps it."""
    save = Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda _, *a, **k: save(Figure((0.1, 0.1)), *a, **k))


@pytest.fixture
def shell(cli, hub, tmp_path, tmp_path_factory, private_cache, monkeypatch):
    """Runs a command line, which must succeed, in a user's folder. `more` overrides its options."""
    for owner in hub.iterdir():
        (tmp_path / owner.name).symlink_to(owner)
    home.write_inputs(tmp_path)
    for release in RELEASES:
        shutil.copytree(release.stored, tmp_path / release.copy)
    # One cache for all these tests, so that each cost table is measured once.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "released-cache"))
    monkeypatch.setattr("specdec.calibration.text.ANSWER_TOKENS", 4)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])

    def run(line, *more):
        done = cli(*shlex.split(line, comments=True)[1:], *more, defaults=False)
        assert done.status == 0, done.err
        return done.out

    yield run
    for name in home.MODULES:
        sys.modules.pop(name, None)


@pytest.fixture
def python(shell, capsys):
    """Runs an example, and returns its names. `printed` is its output, and `shown` has the value
    of each line that is a bare expression, as a notebook shows it."""

    def run(example, release=V0_1, **names):
        file = release.examples / f"{example}.py"
        shown = []
        capsys.readouterr()
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.Expr):
                shown.append(eval(compile(ast.Expression(node.value), file, "eval"), names))
            else:
                exec(compile(ast.Module([node], []), file, "exec"), names)
        shown = [value for value in shown if value is not None]
        return names | {"printed": capsys.readouterr().out, "shown": shown}

    return run
