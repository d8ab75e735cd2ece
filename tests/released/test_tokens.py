"""Seeded decoding gives the tokens and the rounds that the release gave."""

import pytest
from released.home import read_json
from released.releases import RELEASES, V0_1
from released.setups import SETUPS, Models, decode

# Stock MLX is slow on a Linux CPU, so it gets a third of the set-ups.
CASES = [
    pytest.param(release, kernels, setup, id=f"{release}-{kernels}-{setup}", marks=marks)
    for release in RELEASES
    for kernels, step, marks in [("auto", 1, ()), ("stock", 3, pytest.mark.stock)]
    for setup in SETUPS[release.version][::step]
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: Models(tmp_path_factory.mktemp(name), name) for name in ("auto", "stock")}


@pytest.mark.parametrize(("release", "kernels", "setup"), CASES)
def test_tokens_and_rounds(models, release, kernels, setup):
    stored = read_json(release.stored / "tokens.json")[setup]
    found = decode(models[kernels], setup, stored["seed"])
    assert [output["tokens"] for output in found] == [o["tokens"] for o in stored["outputs"]]

    # 0.2.0 changed a mix's drafts, and the cost gate's widths beside a prompt's rows.
    family, drafter, gate, sampling, prompts = setup.split()
    changed_since = drafter in ("mix", "enough") or (gate == "cost" and prompts != "1")
    # Since 0.2.0, sampling ranks every sibling by its noise, and recurrent layers take trees.
    has_other_trees = gate == "tree" and (sampling != "greedy" or family == "qwen3_5")
    if not (has_other_trees or (release is V0_1 and changed_since)):
        assert found == stored["outputs"]
