"""What the papers of Medusa, Hydra and Domino say of them, and the static trees."""

import re

import mlx.core as mx
import numpy as np
import pytest
from support import drafter_cases as cases
from support.doubles import decode
from support.drafter_files import CLASSES, draft_along_the_text, load_case, write_drafter

import specdec
from drafters import DFlashDrafter, DominoDrafter, HydraDrafter, MedusaDrafter
from specdec import FixedGate, SpecdecError
from specdec.speculation.forcing import TeacherForcing

PROMPT, ANCHOR = cases.TOKENS[:9].tolist(), cases.ANCHORS[0]


def logits_of(drafter, target, monkeypatch):
    with monkeypatch.context() as patch:
        return draft_along_the_text(drafter, target, patch)["logits"]


def test_an_untrained_medusa_repeats_the_targets_last_logits(any_deep, tmp_path, monkeypatch):
    tensors = {f"blocks.{k}.layers.0.weight": np.zeros((64, 64), np.float32) for k in range(4)}
    drafter = MedusaDrafter(write_drafter(tmp_path, {"model_type": "medusa"}, tensors))
    last = cases.HIDDEN_STATES[-1, np.array(cases.ANCHORS) - 1] @ cases.HEAD.T
    expected = np.repeat(last[:, None], 4, axis=1)
    np.testing.assert_allclose(logits_of(drafter, any_deep, monkeypatch), expected, atol=1e-3)


@pytest.mark.parametrize("layout", ["vllm", "whole model", "sidecar"])
def test_medusa_loads_in_its_other_layouts(layout, any_deep, tmp_path, monkeypatch):
    _, config, tensors, expected = cases.read_fixture("medusa")
    if layout == "vllm":
        names = [re.sub(r"(.)\.(.)\.linear", r"blocks.\1.layers.\2", name) for name in tensors]
        names = [re.sub(r"^(.)\.2", r"lm_heads.\1", name) for name in names]
        tensors = dict(zip(names, tensors.values(), strict=True))
    elif layout == "whole model":
        tensors = {f"medusa_head.{name}": x for name, x in tensors.items()}
        tensors |= {"lm_head.weight": cases.HEAD, "model.embed_tokens.weight": cases.EMBEDDING}
    file = "medusa_lm_head.safetensors" if layout == "sidecar" else "model.safetensors"
    drafter = MedusaDrafter(write_drafter(tmp_path, config, tensors, file))
    logits = logits_of(drafter, any_deep, monkeypatch)
    np.testing.assert_allclose(logits, expected["logits"], atol=2e-3)


def test_a_published_pickle_is_never_opened(any_deep, tmp_path):
    (tmp_path / "medusa_lm_head.pt").write_bytes(b"not even a pickle")
    with pytest.raises(SpecdecError, match="pickles are never loaded"):
        MedusaDrafter(tmp_path).attach(any_deep)


def test_domino_with_no_correction_is_dflash(any_deep, tmp_path, monkeypatch):
    _, config, tensors, _ = cases.read_fixture("domino-unshifted")
    tensors["embed_proj.2.weight"] *= 0
    domino = DominoDrafter(write_drafter(tmp_path / "domino", config, tensors))
    config |= {"architectures": ["DFlashDraftModel"], "dflash_config": {"mask_token_id": 3}}
    body = {name: x for name, x in tensors.items() if not name.startswith(("prefix", "embed"))}
    dflash = DFlashDrafter(write_drafter(tmp_path / "dflash", config, body))
    np.testing.assert_array_equal(*(logits_of(d, any_deep, monkeypatch) for d in (domino, dflash)))


@pytest.mark.parametrize(
    ("case", "kind"), [("domino", "dflash"), ("peagle", "eagle3"), ("dflash", "domino")]
)
def test_the_wrong_kind_is_named(case, kind, any_deep, tmp_path):
    with pytest.raises(SpecdecError, match=f"Use drafter={case}"):
        CLASSES[kind](load_case(case, tmp_path).loader.path).attach(any_deep)


def tree_at_the_anchor(drafter, target, width=4):
    drafter.attach(target)
    taps = {"final": mx.array(cases.HIDDEN_STATES[-1])}
    forced = TeacherForcing(drafter, target, cases.TOKENS.tolist(), ANCHOR, taps)
    return drafter.propose(forced.cursor.catch_up(), width)


def test_medusas_tree_has_each_heads_tokens_by_rank(deep, tmp_path):
    paths = [[0], [2], [0, 0], [0, 3], [2, 1], [2, 1, 0]]
    draft = tree_at_the_anchor(load_case("medusa", tmp_path, tree=paths[::-1]), deep)
    ranked = np.argsort(-cases.read_fixture("medusa")[3]["logits"][0], axis=1)
    assert list(draft.tokens) == [ranked[len(path) - 1, path[-1]] for path in paths]
    assert list(draft.parents) == [-1, -1, 0, 0, 1, 4]


def test_each_node_of_hydras_tree_follows_its_own_path(any_deep, tmp_path):
    drafter = load_case("hydra-mlp", tmp_path, tree=[[0], [1], [0, 0], [1, 0], [1, 0, 0]])
    draft, tensors = tree_at_the_anchor(drafter, any_deep), cases.read_fixture("hydra-mlp")[2]

    def linear(name, x):
        return tensors[f"{name}.weight"] @ x + tensors[f"{name}.bias"]

    def best_after(*path):
        k, embedded = len(path), cases.EMBEDDING[[cases.TOKENS[ANCHOR], *path]]
        z = np.concatenate([cases.HIDDEN_STATES[-1, ANCHOR - 1], *embedded])
        x = linear(f"hydra_mlp.{k}.0.res_connection", z)
        x = x + (y := linear(f"hydra_mlp.{k}.0.linear", z)) / (1 + np.exp(-y))
        x = x + (y := linear(f"hydra_mlp.{k}.1.linear", x)) / (1 + np.exp(-y))
        return linear(f"hydra_lm_head.{k}", x).argmax()

    first, second, *later = draft.tokens
    assert later == [best_after(first), best_after(second), best_after(second, later[1])]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("case", ["medusa", "hydra-prefix-mlp"])
def test_the_papers_tree_is_verified_whole(case, temperature, any_deep, tmp_path):
    drafter, options = load_case(case, tmp_path, tree="paper"), {"temperature": temperature}
    result = decode(any_deep, PROMPT, drafter, gate=FixedGate(4), max_tokens=16, **options)
    assert result.tokens == decode(any_deep, PROMPT, max_tokens=16, **options).tokens
    assert {(r.rows, r.drafted) for r in result.rounds if r.width == 4} == {(64, 4)}


def test_a_static_tree_keeps_the_contract(any_deep, tmp_path, monkeypatch):
    monkeypatch.setattr("specdec.checks.drafter.NEW_TOKENS", 8)
    drafter = load_case("hydra-prefix-mlp", tmp_path, tree=[[0], [1], [1, 0]])
    specdec.check_drafter(drafter, any_deep)
    assert drafter.name == "hydra, tree of 3"


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ("big", "null, paper, or"),
        ([], "null, paper, or"),
        ([0, 1], "null, paper, or"),
        ([[-1]], "null, paper, or"),
        ([[0], [1, 0]], r"Add its parent, \[1\]"),
        ([[0] * depth for depth in range(1, 6)], "5 deep, but the drafter has 4 heads"),
    ],
)
def test_a_bad_tree_is_refused(tree, cause, any_deep, tmp_path):
    with pytest.raises(SpecdecError, match=cause):
        HydraDrafter(load_case("hydra-mlp", tmp_path).loader.path, tree=tree).attach(any_deep)
