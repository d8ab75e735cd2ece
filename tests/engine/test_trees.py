import logging

import numpy as np
import pytest
from support.architectures import GENERIC, TUNED
from support.doubles import decode
from support.drafter_files import load_case, write_target
from support.tiny import random_tokens, write_checkpoint

import specdec
from drafters import MixDrafter, ModelDrafter, NgramDrafter, SyntheticDrafter
from specdec import CostGate, CostTable, Draft, Drafter, FixedGate, Rows, SpecdecError
from specdec.learned import Head
from specdec.sampling import Draws, Sampler, Sampling

PROMPT, TREE = random_tokens(7), FixedGate(4, nodes=14, beam=3)
SAMPLED = {"temperature": 0.8, "repetition_penalty": 1.3}


class Bushy(Drafter):
    """Hides the right path as the last of three children at each depth."""

    needs_continuation, taps = True, (0, "final")

    def __init__(self):
        self.heard = []

    def commit(self, state, tokens, taps):
        self.heard.append(taps["final"])

    def propose(self, state, width):
        return Draft()

    def propose_trees(self, states, depths, beams):
        (context,), tokens, parents = states, [], []
        for level, token in enumerate(
            context.continuation[len(context.tokens) - context.prompt_length :][: depths[0]]
        ):
            tokens += [(token + 1) % 64, (token + 2) % 64, token]
            parents += [3 * level - 1] * 3
        return [Draft(tokens, {"confidence": [0.4, 0.3, 0.3] * (len(tokens) // 3)}, parents)]


@pytest.mark.parametrize(
    "options", [{}, SAMPLED, {"logits_processors": [lambda t, x: x.at[0, t[-1]].add(-9)]}]
)
def test_the_accepted_path_is_committed_with_its_taps(target, options):
    drafter = Bushy()
    result = decode(target, PROMPT, drafter, gate=TREE, **options)
    assert result.tokens == decode(target, PROMPT, **options).tokens
    assert {(r.drafted, r.rows, r.accepted) for r in result.rounds[:4]} == {(4, 13, 4)}
    heard = np.vstack(drafter.heard)
    (fresh,) = target.forward(
        [Rows(target.new_cache(), (PROMPT + result.tokens)[: len(heard)])], ["final"]
    )
    np.testing.assert_allclose(heard, fresh.taps["final"], atol=1e-4)


def test_an_end_token_inside_a_tree_ends_the_text(target):
    plain = decode(target, PROMPT).tokens
    for end in set(plain[:8]):
        assert (
            decode(target, PROMPT, Bushy(), gate=TREE, end_tokens=[end]).tokens
            == plain[: plain.index(end) + 1]
        )


@pytest.mark.parametrize("options", [{}, SAMPLED])
def test_a_models_tree_beats_its_chain(target, relative, options):
    options, drafter = options | {"max_tokens": 70}, ModelDrafter(relative, "f32")
    chain, tree = (decode(target, PROMPT, drafter, gate=g, **options) for g in (FixedGate(4), TREE))
    assert tree.tokens == chain.tokens
    assert len(tree.rounds) < len(chain.rounds)
    assert max(r.rows for r in tree.rounds) == 15


@pytest.mark.parametrize("case", ["mtp-llama", "eagle3.1-qwen", "dflash", "dflash2", "dspark-rnn"])
def test_each_branch_is_what_a_chain_through_it_would_be(case, path, tmp_path, monkeypatch):
    target = specdec.load_target(write_target(tmp_path / "m"), weights="f32", kernels=path)
    (drafter := load_case(case, tmp_path)).attach(target)

    def fresh():
        state = drafter.start(
            specdec.DraftContext(PROMPT, 6, Sampler(target.kernels, Sampling(), Draws(0, "")))
        )
        (output,) = target.forward([Rows(target.new_cache(), PROMPT[:-1])], drafter.taps)
        drafter.commit(state, PROMPT[:-1], output.taps)
        return state

    (tree,), draw = drafter.propose_trees([fresh()], [4], [3]), Head.draw
    node = len(tree.tokens) - 4  # the first child of the last node that was continued
    route = [node]
    while tree.parents[route[0]] >= 0:
        route.insert(0, tree.parents[route[0]])
    assert route[:3] != [0, 4, 16]

    def forced(head, logits, context, draft=(), ids=None):
        token, confidence = draw(head, logits, context, draft, ids)
        return token * 0 + tree.tokens[route[len(draft)]] if len(draft) < 3 else token, confidence

    monkeypatch.setattr(Head, "draw", forced)
    chain = drafter.propose(fresh(), 4)
    assert chain.tokens[-1].item() == tree.tokens[node]
    assert chain.features["confidence"][-1].item() == pytest.approx(
        tree.features["confidence"][node], abs=1e-4
    )


def test_a_bfloat16_model_on_stock_mlx_drafts_for_any_target(target, relative):
    drafter = ModelDrafter(specdec.load_target(relative, weights="bf16", kernels="stock"))
    assert decode(target, PROMPT, drafter, gate=TREE).tokens == decode(target, PROMPT).tokens


def test_batches_of_trees_give_each_prompts_own_text(target, relative):
    prompts, options = (
        [random_tokens(3 + i, i) for i in range(3)],
        {"max_tokens": 16, "end_tokens": []},
    )
    results = specdec.generate_batch(
        target, prompts, drafter=ModelDrafter(relative), gate=TREE, **options
    )
    assert [r.tokens for r in results] == [decode(target, p, **options).tokens for p in prompts]


@pytest.mark.slow_on_stock
@pytest.mark.parametrize("rows", [None, [1, 4]], ids=str)
def test_a_recurrent_model_drafts_and_verifies_trees(tmp_path, path, rows):
    folder = write_checkpoint(tmp_path / "target", TUNED["qwen3_5"])
    target = specdec.load_target(folder, weights="f32", kernels=path, rows=rows)
    drafter = ModelDrafter(write_checkpoint(tmp_path / "kin", TUNED["qwen3_5"], noise=0.05), "f32")
    plain = decode(target, PROMPT, logprobs=1)
    chain, tree = (
        decode(target, PROMPT, drafter, gate=gate, logprobs=1) for gate in (FixedGate(4), TREE)
    )
    assert tree.tokens == plain.tokens
    assert tree.logprobs == plain.logprobs or not target.exact
    assert len(tree.rounds) < len(chain.rounds)


def test_a_target_that_takes_no_trees_says_so_and_gets_chains(tmp_path, caplog):
    target = specdec.load_target(write_checkpoint(tmp_path, GENERIC["mamba"]), weights="f32")
    with caplog.at_level(logging.WARNING):
        result = decode(target, PROMPT, ModelDrafter(tmp_path, "f32"), gate=TREE)
    assert caplog.text.count("verifies no trees, so") == 1
    assert all(r.rows == r.drafted + 1 for r in result.rounds)


def test_the_default_gate_branches_only_where_rows_are_cheap(target, relative):
    def branches(row_ms):
        costs = CostTable(
            {}, {0: {1: 1.0, 32: 1 + 31 * row_ms}}, {"any": {0: {1: 0.01, 8: 0.08}}}, kind="written"
        )
        rounds = decode(target, PROMPT, ModelDrafter(relative), gate=CostGate(), costs=costs).rounds
        assert any(r.drafted for r in rounds)
        return any(r.rows > r.drafted + 1 for r in rounds)

    assert branches(0.005)
    assert not branches(0.3)


def test_a_mix_spends_its_rows_on_the_part_that_is_sure(target):
    class Sure(SyntheticDrafter):
        def propose(self, state, width):
            tokens, right = super().propose(state, width).tokens, len(state.tokens) % 2 == self.side
            return Draft(
                [(t + (not right)) % 64 for t in tokens],
                {"confidence": [0.9 if right else 0.2] * len(tokens)},
            )

    parts = [type("Side", (Sure,), {"side": side})(1.0) for side in (0, 1)]
    for gate in (FixedGate(2), FixedGate(2, nodes=2)):
        result = decode(target, PROMPT, MixDrafter([*parts, NgramDrafter()]), gate=gate)
        assert all(r.accepted == r.drafted for r in result.rounds)
        assert result.rounds[0].drafted == 2


@pytest.mark.parametrize(
    "draft", [Draft([1, 2], parents=[1, -1]), Draft([1, 2], {"confidence": [1.0]})]
)
def test_a_malformed_draft_is_refused(target, draft):
    with pytest.raises(SpecdecError, match="A draft needs"):
        decode(target, PROMPT, type("Bad", (Drafter,), {"propose": lambda *_: draft})())
