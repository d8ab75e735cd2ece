"""The wheel works as installed, away from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import specdec

ROOT = Path(__file__).parents[1]
COMPOSE_EVERY_OPTION = """
from importlib import resources
from hydra import compose, initialize_config_module
from specdec.options.config import read_config

with initialize_config_module("specdec.configs", version_base="1.3"):
    for group in resources.files("specdec.configs").iterdir():
        for file in group.glob("*.yaml"):
            choice = f"{group.name}={file.stem}"
            needs_class = "_target_: ???" in file.read_text()
            own = [f"{group.name}._target_=mine.Own"] if needs_class else []
            read_config(compose("config", [choice, "target.path=m", *own]))
            print(f"{group.name}/{file.name}")
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_wheel(folder, **env):
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation"]
    run(*command, "--wheel-dir", folder, ROOT, env=os.environ | env)
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def installed(tmp_path_factory, on_every_core):
    """A new environment with the wheel. Its other packages are links, to need no network."""
    folder = tmp_path_factory.mktemp("installed")
    run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    python = folder / "env/bin/python"
    site = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('platlib'))").strip())
    for package in Path(sysconfig.get_path("platlib")).iterdir():
        if "specdec" not in package.name and package.name not in ("drafters", "__pycache__"):
            (site / package.name).symlink_to(package)
    wheel = build_wheel(folder, SKBUILD_CMAKE_BUILD_TYPE="None")  # unoptimised, to build quickly
    run(python, "-m", "pip", "install", "--no-deps", "--no-index", wheel)
    return python.parent


@pytest.mark.slow
def test_the_installed_command_runs_the_main_job(installed, llama, relative, tmp_path):
    options = [f"target.path={llama}", f"drafter.path={relative}", "data.limit=2", "output_dir=out"]
    table = run(installed / "specdec", "run", "experiment=quick", *options, cwd=tmp_path)
    assert "tokens/round" in table
    kernels = json.loads((tmp_path / "out/manifest.json").read_text())["kernels"]
    assert (kernels != "stock") == (sys.platform == "linux")


@pytest.mark.slow
def test_every_config_is_installed_and_composes(installed, tmp_path):
    composed = run(installed / "python", "-c", COMPOSE_EVERY_OPTION, cwd=tmp_path).split()
    shipped = [str(file.relative_to(ROOT / "configs")) for file in ROOT.glob("configs/*/*.yaml")]
    assert sorted(composed) == sorted(shipped) != []


def test_off_linux_the_wheel_builds_with_no_compiler(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, sysconfig; sysconfig.get_config_vars()\n"
        "import scikit_build_core.settings.skbuild_overrides as overrides, types\n"
        "overrides.sys = types.SimpleNamespace(**vars(sys) | {'platform': 'darwin'})\n"
    )
    wheel = build_wheel(tmp_path, PYTHONPATH=str(tmp_path), CC="false", CXX="false")
    names = zipfile.ZipFile(wheel).namelist()
    assert wheel.name.endswith("py3-none-any.whl")
    assert {"specdec/configs/config.yaml", "drafters/ngram.py"} <= set(names)
    assert "drafters/checkpoints/smollm2-360m-mtp/mtp.safetensors" in names


def test_every_public_name_resolves():
    assert all(callable(getattr(specdec, name)) for name in specdec.__all__)


def test_help_does_not_load_mlx():
    code = "import sys, specdec.cli.main as m; m.main(['--help']); print('mlx' in sys.modules)"
    output = run(sys.executable, "-c", code)
    assert output.startswith("usage: specdec")
    assert output.endswith("False\n")
