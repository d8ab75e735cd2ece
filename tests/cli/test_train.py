import json
import shlex
import signal
import subprocess
import sys
import time
from importlib import resources

import pytest
import yaml

from drafters import DFlash2Drafter, DFlashDrafter
from drafters.mtp.drafter import RECIPE as MTP_RECIPE


@pytest.fixture
def prompts(tmp_path_factory):
    file = tmp_path_factory.mktemp("prompts") / "p.json"
    file.write_text(json.dumps([{"question": "ab" * i} for i in range(1, 9)]))
    return f"data.path={file}"


def test_two_drafters_share_their_answers_and_then_run(cli, prompts, tmp_path):
    for kind in ("mtp", "dflash2"):
        done = cli(
            "train", f"drafter={kind}", prompts, "train.answers=shared", f"output_dir={kind}"
        )
        assert "acceptance by position" in done.err
        assert not (tmp_path / kind / "answers").exists()
        advised = shlex.split(done.out.partition("Time it with: specdec ")[2])
        table = cli(*advised, "data.limit=2", "max_tokens=12", defaults=False)
        assert f"{kind} " in table.out
        assert "2/2" in table.out
    assert "is a trained drafter" in cli("run", "drafter=model", "drafter.path=mtp").err
    files = {file.name for file in (tmp_path / "shared/00000").iterdir()}
    assert files == {f"{name}.safetensors" for name in ("tokens", "tap_final", "tap_0", "tap_1")}


def test_a_loss_of_ones_own_and_a_weighted_one(cli, prompts, tmp_path):
    (tmp_path / "own_loss.py").write_text(
        "import specdec\n"
        "class Scaled(specdec.Loss):\n"
        "    def __init__(self, by): self.by = by\n"
        "    def __call__(self, logits, teacher): return self.by * teacher.kl(logits)\n"
    )
    own = ["train.loss._target_=own_loss.Scaled", "train.loss.by=3"]
    for folder, loss in [("own", own), ("weighted", ["train.loss={kl:3}"]), ("plain", [])]:
        assert cli("train", "drafter=mtp", prompts, *loss, f"output_dir={folder}").status == 0
    own, weighted, plain = (
        (tmp_path / run / "mtp.safetensors").read_bytes() for run in ("own", "weighted", "plain")
    )
    assert own == weighted != plain


def test_it_resumes_after_kill_9(cli, prompts, llama, tmp_path):
    words = [
        "drafter=mtp",
        prompts,
        "max_tokens=12",
        "train.epochs=60",
        "train.checkpoint_seconds=0",
    ]
    command = [sys.executable, "-m", "specdec", "train", f"target.path={llama}", *words]
    with subprocess.Popen([*command, "output_dir=cut"], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "cut/checkpoint.safetensors").exists():
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "Resuming" in cli("train", "cut/config.yaml", "output_dir=cut", defaults=False).err
    cli("train", *words, "output_dir=whole")
    cut, whole = ((tmp_path / run / "mtp.safetensors").read_bytes() for run in ("cut", "whole"))
    assert cut == whole


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["drafter=suffix"], "defines no loss"),
        (["drafter=mtp", "train.loss=l2"], "Unknown train.loss"),
        (["drafter=mtp", "train.loss._target_=drafters.NgramDrafter"], "is no Loss"),
        (["drafter=eagle3", "drafter.recipe.size=1"], "no setting 'size'"),
        (["drafter=none"], "defines no loss"),
        (["drafter=mtp", "data.path=null"], "needs a file of prompts"),
        (["drafter=mtp", "train.epoch=1"], "Did you mean 'train.epochs'"),
        (["drafter=mtp", "+train.speed=1"], "Unknown option 'train.speed'"),
        (["drafter=mtp", "train.weights=q5"], "train.weights"),
        (["drafter=mtp", "train.batch_tokens=0"], "train.batch_tokens"),
        (["drafter=mtp", "train.taps=[7]"], "no tap 7"),
        (["drafter=mtp", "+drafter.recipe.size=1"], "no setting 'size'"),
        (["drafter=mtp", "drafter.recipe.num_key_value_heads=3"], "heads"),
        (["drafter=dflash2", "drafter.recipe.window=2"], "shorter than its block"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_options(cli, prompts, tmp_path, words, cause):
    done = cli("train", prompts, *words)
    assert (done.status, done.err.count("\n")) == (1, 1)
    assert cause in done.err
    assert {entry.name for entry in tmp_path.iterdir()} <= {"cache"}  # of the locks on the cores


def test_the_configs_and_python_have_the_same_defaults():
    def read(name):
        return yaml.safe_load((resources.files("specdec.configs") / f"{name}.yaml").read_text())

    assert read("drafter/mtp")["recipe"] == MTP_RECIPE
    for drafter in (DFlashDrafter, DFlash2Drafter):
        assert read(f"drafter/{drafter.kind}")["recipe"] == drafter.default_recipe


OWN_CLASS = """
import drafters
class Own(drafters.MtpDrafter):
    def __init__(self, path=None, **options):
        super().__init__(path)
        Own.given = path, options
class Pathless(drafters.MtpDrafter):
    def __init__(self):
        super().__init__()
"""


@pytest.mark.parametrize("folder", ["-out", "1e3", "it's a, b=[c]"])
def test_the_commands_that_it_prints_work_as_printed(cli, prompts, tmp_path, monkeypatch, folder):
    (tmp_path / "own_head.py").write_text(OWN_CLASS)
    monkeypatch.delitem(sys.modules, "own_head", raising=False)
    words = ["+drafter.heads=2", "+drafter.label='1, \\${a}'", "+drafter.more={a:[1.5,null],b:on}"]
    words += ["drafter._target_=own_head.Own", "drafter=custom", "target.kv_bits=8"]
    done = cli("train", *words, prompts, f"output_dir={folder}")
    _, trained_with = sys.modules["own_head"].Own.given

    def printed(text, start):
        return shlex.split(text.partition(f"{start} with: specdec ")[2].splitlines()[0])

    assert "Trained" in cli(*printed(done.err, "resume it"), defaults=False).out
    brief = ["data.limit=1", "max_tokens=4", "gate=fixed", "costs=m4-pro", "output_dir=timed"]
    assert cli(*printed(done.out, "Time it"), *brief, defaults=False).status == 0
    assert sys.modules["own_head"].Own.given == (folder, trained_with)
    assert trained_with == {"heads": 2, "label": "1, ${a}", "more": {"a": [1.5, None], "b": "on"}}
    assert json.loads((tmp_path / "timed/manifest.json").read_text())["kv_bits"] == 8


def test_it_prints_no_command_for_a_class_that_takes_no_path(cli, prompts, tmp_path):
    (tmp_path / "pathless.py").write_text(OWN_CLASS)
    done = cli("train", "drafter=custom", "drafter._target_=pathless.Pathless", prompts)
    assert "a `path` argument" in done.out
    assert "specdec run" not in done.out
