import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from support.folded import HIDDEN, write_dflash2, write_folded, write_unfolded
from support.tiny import oracle_logits, random_tokens

import specdec
from drafters import DFlash2Drafter, MtpDrafter
from specdec import FixedGate, Rows, SpecdecError, load_target
from specdec.checkpoints.bun import FOLD, Fold
from specdec.checkpoints.checkpoint import find_checkpoint
from specdec.learned import Head
from specdec.loading.quantize import quantize

TOKENS = random_tokens(6)
PACKED_MLP = "f32+mlp:stored"  # affine weights would round their activations to 8 bits
UP = "model.language_model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def folded(tmp_path_factory):
    return write_folded(tmp_path_factory.mktemp("bun") / "folded")


@pytest.fixture(scope="module")
def unfolded(folded):
    return write_unfolded(folded, folded.with_name("unfolded"))


@pytest.fixture(scope="module")
def targets(folded, unfolded):
    ours = load_target(folded, weights=PACKED_MLP, threads=1)
    return ours, load_target(unfolded, weights="f32", threads=1)


def edited(folder, copy, file, change):
    shutil.copytree(folder, copy)
    data = json.loads((copy / file).read_text())
    change(data)
    (copy / file).write_text(json.dumps(data))
    return copy


def test_the_rotations_worked_values(tmp_path):
    fold = Fold(tmp_path, 42, 5120, None)
    signs = np.array(fold.signs())
    assert "".join("+-"[int(s < 0)] for s in signs[:32]) == "+++----++--++---+--++--+-++-+++-"
    assert (signs < 0).sum() == 2525
    rotated = np.array(fold.rotate(mx.array(np.cos(np.arange(5120)), mx.float32)))
    expected = [-0.30288, -1.50981, 0.31070, 0.75855]
    np.testing.assert_allclose(rotated[[0, 1, 2, 256]], expected, atol=1e-5)


def test_it_has_the_logits_and_the_taps_of_the_unfolded_model(targets, unfolded):
    taps = [-1, 1, "final"]
    ours, theirs = (t.forward([Rows(t.new_cache(), TOKENS)], taps)[0] for t in targets)
    np.testing.assert_allclose(ours.logits, oracle_logits(unfolded, TOKENS), atol=2e-3)
    for tap in taps:
        np.testing.assert_allclose(ours.taps[tap], theirs.taps[tap], atol=3e-3)


def test_as_stored_it_stays_packed_unless_stock_mlx_runs_it(folded, targets, kernels):
    target = load_target(folded, kernels=kernels.name, threads=1)
    error = mx.abs(target.logits(TOKENS) - targets[1].logits(TOKENS)).mean()
    assert error < (0.1 if kernels.native else 1e-3)  # the native ones round their activations
    assert target.expanded == (not kernels.native)
    assert (target.network.nbytes < targets[1].network.nbytes / 7) == kernels.native


@pytest.mark.parametrize("kind", ["mtp", "mtp in its own folder", "original mtp", "dflash2"])
def test_a_drafter_drafts_as_on_the_unfolded_model(
    targets, folded, unfolded, kind, tmp_path, monkeypatch
):
    if kind == "dflash2":
        pair = [DFlash2Drafter(write_dflash2(tmp_path / "dflash2"))] * 2
    elif kind == "mtp in its own folder":
        own = shutil.copytree(folded, tmp_path / "copy") / "mtp"
        own.mkdir()
        shutil.copy(max(folded.glob("model-*")), own / "model.safetensors")
        pair = [MtpDrafter(own, "f32"), MtpDrafter()]
    else:
        pair = [MtpDrafter(None if kind == "mtp" else unfolded, "f32"), MtpDrafter()]
    seen, draw = [], Head.draw

    def record(head, logits, *arguments):
        token, confidence = draw(head, logits, *arguments)
        seen.append((token.item(), np.sort(logits[0])))  # DFlash2's candidates are in no set order
        return token, confidence

    def drafts(target, drafter):
        seen.clear()
        result = specdec.generate(target, TOKENS, drafter=drafter, gate=FixedGate(3), max_tokens=6)
        assert result.tokens == specdec.generate(target, TOKENS, max_tokens=6).tokens
        return tuple(zip(*seen, strict=True))

    monkeypatch.setattr(Head, "draw", record)
    (our_tokens, our_logits), (tokens, logits) = map(drafts, targets, pair)
    assert our_tokens == tokens and len(set(tokens)) > 3
    np.testing.assert_allclose(our_logits, logits, atol=5e-3)


def test_a_drafters_tensors_are_freed_as_they_are_packed(targets, tmp_path):
    drafter = DFlash2Drafter(folder := write_dflash2(tmp_path / "dflash2"), "q4")
    stored, before = drafter.loader.open(targets[0], "dflash2"), mx.get_active_memory()
    drafter.attach_stored(stored, targets[0])
    assert mx.get_active_memory() - before < (folder / "model.safetensors").stat().st_size / 2


def test_a_folded_head_is_refused_by_another_basis_and_by_training(targets, folded, tmp_path):
    other = edited(folded, tmp_path / "other", FOLD, lambda fold: fold.update(seed=7))
    for target, head in [(targets[1], folded), (targets[0], other)]:
        with pytest.raises(SpecdecError, match="has a rotation folded in"):
            MtpDrafter(head).attach(target)
    with pytest.raises(SpecdecError, match="cannot be trained further"):
        specdec.train(MtpDrafter(), targets[0], [TOKENS], tmp_path / "out", init=str(folded))
    assert find_checkpoint(other).digest != find_checkpoint(folded).digest


def test_a_saved_copy_keeps_its_codes_and_its_rotation(targets, folded, tmp_path):
    quantize(str(folded), PACKED_MLP, tmp_path / "copy", threads=1)
    copy = load_target(tmp_path / "copy", weights=PACKED_MLP, threads=1)
    assert copy.network.nbytes == targets[0].network.nbytes
    np.testing.assert_array_equal(copy.logits(TOKENS), targets[0].logits(TOKENS))
    np.testing.assert_array_equal(copy.embed(TOKENS), targets[0].embed(TOKENS))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"bits": 5}, "bits=5.*bits=2 or 3 or 4"),
        ({"group_size": 128}, "group_size=128"),
        ({"trellis": {"L": 16, "code": "1mad", "axis": 1}}, "L=16"),
        ({"trellis": {"L": 12, "code": "3inst", "axis": 1}}, "code='3inst'"),
        ({"trellis": {"L": 12, "code": "1mad"}}, "axis=None"),
        ({"trellis": {"L": 12, "code": "1mad", "axis": 1, "V": 2}}, "V=2.*with no V"),
        ({"bits": 3}, "mlx-lm cannot load"),
    ],
)
def test_another_trellis_is_refused_by_name(folded, tmp_path, change, cause):
    def edit(config):
        config["quantization"][UP].update(change)

    with pytest.raises(SpecdecError, match=cause):
        load_target(edited(folded, tmp_path / "copy", "config.json", edit), threads=1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"r1": False}, "r1=false"),
        ({"r2": True}, "r2=true"),
        ({"final_gain": None}, "no final_gain"),
        ({"final_gain": ["1"] * HIDDEN}, "damaged"),
        ({"seed": 1.5}, "whole numbers"),
        ({"hiddenSize": 1024, "final_gain": None}, "where the model has 1536"),
        ({"hiddenSize": 576, "final_gain": None}, "no Hadamard matrix"),
    ],
)
def test_another_fold_is_refused_by_name(folded, tmp_path, change, cause):
    copy = edited(folded, tmp_path / "copy", FOLD, lambda fold: fold.update(change))
    with pytest.raises(SpecdecError, match=cause):
        load_target(copy, threads=1)


def test_codes_that_would_not_fit_once_expanded_are_refused(folded, monkeypatch):
    monkeypatch.setattr("specdec.target.build.memory_size", lambda: 1 << 20)
    with pytest.raises(SpecdecError, match="kernels=metal keeps them packed"):
        load_target(folded, kernels="stock")
