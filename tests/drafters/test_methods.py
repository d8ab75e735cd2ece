"""Token Recycling, suffix decoding and layer skipping."""

import ast
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support.doubles import decode, trace
from support.tiny import oracle_logits, random_tokens, write_checkpoint

import specdec
import specdec.learned
from drafters import MixDrafter, ModelDrafter, RecyclingDrafter, SkipDrafter, SuffixDrafter
from specdec import DraftContext, FixedGate, SpecdecError, check_drafter

pytestmark = pytest.mark.slow_on_stock

PROMPT, TREE = random_tokens(7), FixedGate(4, nodes=12)
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("kind", ["recycling", "suffix", "skip", "mix"])
def test_each_conforms_and_stays_lossless(target, kind, monkeypatch):
    monkeypatch.setattr("specdec.checks.drafter.NEW_TOKENS", 16)
    drafter = {
        "recycling": RecyclingDrafter(),
        "suffix": SuffixDrafter(),
        "skip": SkipDrafter(),
        "mix": MixDrafter([SuffixDrafter(), RecyclingDrafter()]),
    }[kind]
    check_drafter(drafter, target)
    for options in ({}, {"temperature": 0.5}):
        result = decode(target, PROMPT, drafter, gate=TREE, max_tokens=40, **options)
        assert result.tokens == decode(target, PROMPT, max_tokens=40, **options).tokens
        assert any(r.drafted for r in result.rounds)


@pytest.mark.parametrize("make", [RecyclingDrafter, SuffixDrafter])
def test_what_is_learned_lasts_but_not_from_the_tuner_or_a_check(target, make, monkeypatch):
    monkeypatch.setattr("specdec.costs.measure.SWEEPS", 1)
    monkeypatch.setattr("specdec.checks.drafter.NEW_TOKENS", 12)
    fresh, drafter = decode(target, PROMPT, make(), gate=TREE), make()
    specdec.tune(target, drafter)
    check_drafter(drafter, target)
    assert trace(decode(target, PROMPT, drafter, gate=TREE)) == trace(fresh)
    assert len(decode(target, PROMPT, drafter, gate=TREE).rounds) < len(fresh.rounds)


def test_recycling_ranks_as_the_target_last_did_and_learns_from_rejected_rows(target, llama):
    drafter = RecyclingDrafter(top_k=3)
    result = decode(target, PROMPT, drafter, gate=TREE)
    text, table = PROMPT + result.tokens, drafter.state_dict()
    assert (
        table["tokens"][text[-2]].tolist()
        == np.argsort(-oracle_logits(llama, text)[-2])[:3].tolist()
    )
    assert set(np.flatnonzero(table["chances"][:, 0])) > set(text[6:-1])

    (tree,) = drafter.propose_trees([DraftContext(text[:-1], 7, None)], [3], [1])
    for token, parent in zip(tree.tokens, tree.parents, strict=True):
        assert token in table["tokens"][text[-2] if parent < 0 else tree.tokens[parent]]
    assert tree.parents.count(-1) == 3


def test_recycling_starts_from_the_prompts_commonest_next_tokens(target):
    (drafter := RecyclingDrafter(top_k=2)).attach(target)
    state = drafter.start(DraftContext([5, 9, 5, 8, 7, 5, 8, 7, 5, 6, 5], 10, None))
    assert drafter.propose(state, 4).tokens == [8, 7, 5, 8]


@pytest.mark.parametrize("seed", range(20))
def test_a_suffix_draft_is_the_commonest_continuation_of_some_match(seed):
    tokens, drafter = random_tokens(60, seed, vocab_size=5), SuffixDrafter()
    draft = drafter.propose(drafter.start(DraftContext(tokens, 59, None)), 3).tokens

    def is_commonest(before, token):
        n = len(before)
        counts = Counter(tokens[i + n] for i in range(60 - n) if tokens[i : i + n] == before)
        return counts[token] == max(counts.values(), default=None)

    assert draft and any(
        all(is_commonest(tokens[-n:] + draft[:i], token) for i, token in enumerate(draft))
        for n in range(1, 60)
    )


def test_suffix_prefers_a_long_match_and_forgets_the_oldest_outputs():
    drafter = SuffixDrafter(max_tokens=12)
    outputs = [[1, 2, 3, 4, 5, 6], [9, 4, 7, 9, 4, 7]]
    drafter.load_state_dict({"outputs": list(map(np.array, outputs))})

    def after(tokens):
        return drafter.propose(drafter.start(DraftContext(tokens, 1, None)), 2).tokens

    assert (after([1, 2, 3, 4]), after([8, 4]), after([5])) == ([5, 6], [7, 9], [6])
    drafter.load_state_dict({"outputs": list(map(np.array, [*outputs, [8]]))})
    assert after([1, 2, 3, 4]) == [7, 9]


def test_skip_drafts_as_the_model_without_those_layers(tmp_path, path):
    target = specdec.load_target(write_checkpoint(tmp_path, num_hidden_layers=8), kernels=path)
    for drafter, kept in [
        (SkipDrafter(0.25), [0, 1, 2, 4, 6, 7]),
        (SkipDrafter(layers=[7]), range(7)),
    ]:
        expected = decode(target, PROMPT, ModelDrafter(target.with_layers(kept)))
        assert trace(decode(target, PROMPT, drafter)) == trace(expected)
    with pytest.raises(SpecdecError, match="no layer 8"):
        SkipDrafter(layers=[8]).attach(target)


def test_skip_looks_for_no_other_model(target, monkeypatch):
    asked = []
    monkeypatch.setattr("specdec.learned.loader.read_architectures", asked.append)
    assert any(r.drafted for r in decode(target, PROMPT, SkipDrafter()).rounds)
    assert asked == []


def test_the_published_methods_use_only_public_names():
    public = {"specdec": specdec.__all__, "specdec.learned": specdec.learned.__all__}
    names = "gates/bandit gates/likeliest sampling/recursive sampling/traversal sampling/typical"
    inside, private = [ROOT / f"specdec/{name}.py" for name in names.split()], []
    for file in [*ROOT.glob("drafters/**/*.py"), *inside]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("specdec"):
                allowed = public.get("specdec" if file in inside else node.module, ())
                private += [name.name for name in node.names if name.name not in allowed]
    assert private == []


def test_suffix_saves_any_number_of_outputs_as_one_array(target):
    drafter, restored = SuffixDrafter(), SuffixDrafter()
    outputs = [decode(target, [5, i], drafter, max_tokens=3).tokens for i in range(1, 6)]
    restored.load_state_dict(drafter.state_dict())
    (text,) = restored.state_dict()["outputs"]
    assert text.tolist() == [token for output in outputs for token in (-1, *output)][1:]
