import mlx.core as mx
import numpy as np
import pytest
from support.architectures import GENERIC, TUNED
from support.doubles import decode
from support.tiny import LLAMA, oracle_greedy, oracle_model, random_tokens, write_checkpoint

from drafters import ModelDrafter
from specdec import Rows, SpecdecError, load_target
from specdec.costs.store import cost_key

pytestmark = pytest.mark.slow_on_stock

DEEP_LLAMA = LLAMA | {"num_hidden_layers": 5}
CASES = {
    "llama": (DEEP_LLAMA, [1, 2, 4]),
    "qwen3_5": (TUNED["qwen3_5"], [1, 2]),
    "gemma4": (TUNED["gemma4"], [0, 2, 3, 5]),  # layer 5 reads the cache of layer 3
    "gemma4 large": (TUNED["gemma4 large"], [1, 4]),
}


def oracle_without_layers(folder, kept, tokens):
    """mlx-lm's model, in which every other layer hands its input on."""
    model = oracle_model(folder)
    body = model.get("language_model", model).model

    class Skipped:
        def __init__(self, layer):
            self.layer = layer

        def __getattr__(self, name):
            return getattr(self.layer, name)

        def __call__(self, x, *args, **kwargs):
            return (x, None, None) if "shared_kv" in kwargs else x

    body.layers = [layer if i in kept else Skipped(layer) for i, layer in enumerate(body.layers)]
    return model(mx.array([tokens]))[0]


@pytest.mark.parametrize("case", CASES)
def test_it_matches_mlx_lm_and_drafts_for_the_whole_model(tmp_path, path, case):
    config, kept = CASES[case]
    folder, tokens = write_checkpoint(tmp_path, config), random_tokens(20)
    target = load_target(folder, weights="f32", kernels=path)
    part = target.with_layers(kept)
    expected = oracle_without_layers(folder, kept, tokens)
    np.testing.assert_allclose(part.logits(tokens), expected, atol=3e-3)

    result = decode(target, tokens, ModelDrafter(part), 3, max_tokens=10)
    assert result.tokens == oracle_greedy(folder, tokens, 10)
    assert result.rounds[0].drafted == 3


def test_layers_can_be_left_out_twice(tmp_path, path):
    target = load_target(write_checkpoint(tmp_path, TUNED["gemma4"]), kernels=path)
    twice, once = target.with_layers([1, 2, 3, 5]).with_layers([2, 3]), target.with_layers([3, 5])
    np.testing.assert_array_equal(twice.logits([1, 2, 3]), once.logits([1, 2, 3]))


def test_it_shares_the_weights_and_describes_itself(tmp_path, path):
    target = load_target(write_checkpoint(tmp_path / "5", DEEP_LLAMA), kernels=path)
    before, part = mx.get_active_memory(), target.with_layers(np.array([0, 1, 3]))
    assert mx.get_active_memory() <= before
    three = load_target(write_checkpoint(tmp_path / "3", num_hidden_layers=3), kernels=path)
    assert (part.depth, part.network.nbytes) == (3, three.network.nbytes)
    assert (target.depth, part.name) == (5, f"{target.name}[0-1,3]")

    models = [target, part, target.with_layers(range(3))]
    assert len({str(cost_key(model)) for model in models}) == 3
    assert len({ModelDrafter(model).cost_key for model in models}) == 3

    whole, own = (m.forward([Rows(m.new_cache(), [1, 2])], [1, 2])[0] for m in (target, part))
    np.testing.assert_array_equal(own.taps[1], whole.taps[1])
    assert not np.allclose(own.taps[2], whole.taps[2])
    with pytest.raises(SpecdecError, match="no tap 3"):
        part.check_taps([3])


@pytest.mark.parametrize("layers", [[], [2], [-1], [1, 0], [0, 0], [0.0], [True], "01", 1, None])
def test_a_bad_list_is_refused(target, layers):
    with pytest.raises(SpecdecError, match="from 0 to 1, in rising order"):
        target.with_layers(layers)


def test_a_missing_source_of_shared_keys_and_the_generic_path_are_refused(tmp_path):
    gemma = load_target(write_checkpoint(tmp_path / "gemma", TUNED["gemma4"]))
    with pytest.raises(SpecdecError, match="Layer 4 reads the keys and values of layer 2"):
        gemma.with_layers([0, 1, 3, 4])
    with pytest.raises(SpecdecError, match="generic path"):
        load_target(write_checkpoint(tmp_path / "olmo2", GENERIC["olmo2"])).with_layers([0])
