import gc
import logging
import os
import sys
from contextlib import suppress
from types import SimpleNamespace

import mlx.core as mx
import pytest
from support.architectures import TUNED
from support.hub import serving_hub
from support.tiny import write_checkpoint

import specdec
from specdec.cli import build
from specdec.cli.main import main
from specdec.kernels import available_kernels, select_kernels
from specdec.target.network import PREFILL_CHUNK

ISAS = ["avx512", "avx512bw", "avx2", "neon", "portable"]
FASTEST = available_kernels()[0]
# A case that has both marks of a pair repeats one on the fastest kernels, and is left to `-m slow`.
REPEATS = [("stock", "slow_on_stock"), ("older_isa", "slow_on_older_isas")]
STOCK = pytest.param("stock", marks=pytest.mark.stock)
EACH_ISA = [
    pytest.param(isa, marks=() if isa == FASTEST else pytest.mark.older_isa) for isa in ISAS
]


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "gpu"], default="cpu", help="where MLX runs")
    parser.addoption("--require-native", action="store_true", help="fail without our C++ kernels")


def pytest_configure(config):
    """Each worker gets cores of its own, since an idle kernel thread spins and holds up others."""
    if sys.platform == "linux" and (worker := getattr(config, "workerinput", None)):
        config.cpus = sorted(os.sched_getaffinity(0))
        worker_cpus = config.cpus[
            int(worker["workerid"].removeprefix("gw")) :: worker["workercount"]
        ]
        os.sched_setaffinity(0, worker_cpus or config.cpus)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Where there are no native kernels, as on a Mac, `make test` keeps all of the stock path."""
    if FASTEST == "stock":
        return
    for item in items:
        if any(all(map(item.get_closest_marker, pair)) for pair in REPEATS):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.config.getoption("device") == "gpu" and (mark := item.get_closest_marker("cpu_only")):
        pytest.skip(*mark.args)


def pytest_collection_finish():
    gc.freeze()  # every job collects garbage, and would walk all that the imports made


def kernels_or_skip(name):
    if name == "native":
        name = FASTEST
        if name == "stock":
            pytest.skip("the extension is not built")
    if name not in available_kernels() or (name in ISAS and mx.default_device() == mx.gpu):
        pytest.skip(f"this machine cannot run {name}")
    return name


@pytest.fixture(scope="module")
def on_every_core(pytestconfig):
    """Lifts a worker's limit to its own cores."""
    if not hasattr(pytestconfig, "cpus"):
        yield
        return
    worker_cpus = os.sched_getaffinity(0)
    move_threads(pytestconfig.cpus)
    yield
    move_threads(worker_cpus)


def move_threads(cpus):
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)


@pytest.fixture(scope="session", autouse=True)
def on_the_device(pytestconfig):
    os.environ["MLX_ENABLE_TF32"] = "0"  # or an M5 rounds float32 products
    mx.set_default_device(mx.gpu if pytestconfig.getoption("device") == "gpu" else mx.cpu)
    specdec.target.model.GPU_PREFILL_CHUNK = PREFILL_CHUNK  # or no tiny model's prompt would be cut


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """No test reads or writes the user's cost tables."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def calm_machine(monkeypatch):
    """Other tests load the cores, and must not decide whether costs are measured again."""
    monkeypatch.setattr("specdec.costs.disturbance.free_share", lambda kernels, seconds: 1.0)
    monkeypatch.setattr("specdec.costs.store.verify_holds", lambda *given: True)
    monkeypatch.setattr("specdec.costs.store.draft_holds", lambda *given: True)


@pytest.fixture(params=EACH_ISA)
def native(request):
    """Each instruction set, forced."""
    return select_kernels(kernels_or_skip(request.param), threads=2)


@pytest.fixture(params=[*EACH_ISA, STOCK])
def kernels(request):
    return select_kernels(kernels_or_skip(request.param), threads=2)


@pytest.fixture(scope="session", params=["native", STOCK])
def path(request):
    """The name of the best native kernels, then of the path that a Mac runs."""
    return kernels_or_skip(request.param)


@pytest.fixture(scope="session")
def native_path():
    return kernels_or_skip("native")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def relative(tmp_path_factory):
    """A model that often agrees with `llama`."""
    return write_checkpoint(tmp_path_factory.mktemp("relative"), noise=0.06)


@pytest.fixture(scope="session")
def target(llama, path):
    return specdec.load_target(llama, weights="f32", kernels=path)


@pytest.fixture(scope="session", params=TUNED)
def family(request, tmp_path_factory):
    """A checkpoint of each tuned family, other than plain Llama."""
    return write_checkpoint(tmp_path_factory.mktemp("family"), TUNED[request.param])


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path / "hub", monkeypatch) as hub:
        yield hub


@pytest.fixture
def cli(llama, tmp_path, monkeypatch, capsys):
    """Runs a command on the tiny model, from an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("specdec.costs.measure.SWEEPS", 1)
    monkeypatch.setattr("specdec.costs.measure.MIN_SAMPLES", 1)
    # Commands share this process, where a relative path may have named another test's model.
    if any(str(llama) not in options for options in build._loaded):
        build._loaded.clear()
    log = logging.getLogger("specdec")
    for setting in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, setting, getattr(log, setting))

    def run(command, *words, defaults=True):
        given = {word.partition("=")[0] for word in words}
        usual = {"target.path": llama, "drafter": "ngram", "max_tokens": 12} if defaults else {}
        flags = [word for word in words if word.startswith("-") and defaults]
        rest = [word for word in words if word not in flags]
        status = main(
            [command, *flags, *(f"{k}={v}" for k, v in usual.items() if k not in given), *rest]
        )
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
