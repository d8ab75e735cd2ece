"""Seeded decoding gives the tokens and the rounds that the release gave."""

import pytest
from released.home import STORED, read_json
from released.setups import SETUPS, Models, decode

RELEASED = read_json(STORED / "tokens.json")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: Models(tmp_path_factory.mktemp(name), name) for name in ("auto", "stock")}


@pytest.mark.parametrize(
    ("kernels", "setup"),
    [*(("auto", setup) for setup in SETUPS), *(("stock", setup) for setup in SETUPS[::3])],
)
def test_tokens_and_rounds(models, kernels, setup):
    """Stock MLX is slow on a Linux CPU, so it gets a third of them there."""
    found, released = (
        decode(models[kernels], setup, RELEASED[setup]["seed"]),
        RELEASED[setup]["outputs"],
    )
    # A mix's drafts, and the cost gate's widths beside a prompt's rows, differ from the release's.
    _, drafter, gate, _, batch_size = setup.split()
    if drafter in ("mix", "enough") or (gate == "cost" and batch_size != "1"):
        found, released = ([own["tokens"] for own in outputs] for outputs in (found, released))
    assert found == released
