"""Two processes under MLX's own launcher, against one."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from specdec.training.group import Group

LAUNCH = "from mlx._distributed_utils.launch import main; main()"  # what mlx.launch runs


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mtp", "dflash2", "model"])
def test_two_processes_give_what_one_does(kind, cli, llama, relative, on_every_core):
    Path("p.json").write_text(json.dumps([{"prompt": f"{i} ab" * (1 + i % 3)} for i in range(150)]))
    words = [f"drafter={kind}", "data.path=p.json", "max_tokens=8", f"target.path={llama}"]
    words += ["target.threads=1", "train.batch_tokens=200", "train.epochs=1", "train.vocabulary=32"]
    words += ["train.weights=f32", "train.byte_products=false", "train.held_out=4"]
    words += [f"drafter.path={relative}"] * (kind == "model")
    assert cli("train", *words, "output_dir=one").status == 0
    launch = [sys.executable, "-c", LAUNCH, "-n", "2", "--starting-port", str(free_port()), "--"]
    command = [*launch, sys.executable, "-m", "specdec", "train", *words, "output_dir=two"]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.stdout.count("Time it with") == 1, done.stderr

    answers = sorted(file.relative_to("one") for file in Path("one/answers").glob("*/*"))
    assert len({file.parent for file in answers}) == 3
    for file in [*answers, Path("answers/checksums.json")]:
        assert ("one" / file).read_bytes() == ("two" / file).read_bytes()
    one, two = (load_file(next(Path(run).glob("m*.safetensors"))) for run in ("one", "two"))
    for name, values in one.items():
        np.testing.assert_allclose(two[name], values, atol=3e-4, err_msg=name)
    one, two = (json.loads(Path(run, "training.json").read_text()) for run in ("one", "two"))
    assert (one["steps"], one["anchors"]) == (two["steps"], two["anchors"])


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_the_shares_are_even_and_leave_nothing_out(size):
    sizes, group, shares = np.random.default_rng(size).integers(1, 50, 5).tolist(), Group(), []
    for group.rank in range(size):
        group.size = size
        shares.append(sizes[group.share(sizes)])
    assert [own for share in shares for own in share] == sizes
    assert max(map(sum, shares)) <= sum(sizes) / size + max(sizes)
