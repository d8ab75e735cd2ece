"""The rules that take trees: their worked values, and the trees that drafters sample for them."""

import functools
import itertools

import mlx.core as mx
import numpy as np
import pytest
from scipy import stats
from support.doubles import decode
from support.tiny import random_tokens

import specdec
from drafters import ModelDrafter
from specdec import Draft, DraftContext, Drafter, FixedGate, SpecdecError, TreeRule, check_gate
from specdec.checks import rule as proof
from specdec.learned.trees import SampledBuilder
from specdec.sampling import DraftSampler, Draws, Sampler, Sampling, find_rule
from specdec.sampling.outcomes import outcomes
from specdec.sampling.trees import grow
from specdec.speculation import DraftTree, Speculator

P, Q = np.array([0.1, 0.6, 0.3]), np.array([0.5, 0.3, 0.2])
SHAPES = [(1,), (2,), (1, 1), (1, 1, 1), (2, 1), (2, 2), (2, 1, 1)]  # the children at each depth
TOKENS_A_ROUND = {
    "recursive": [1.6, 1.94, 1.96, 2.176, 2.504, 2.8236, 2.8424],
    "traversal": [1.6, 1.94, 2.0, 2.3, 2.572, 2.8356, 3.0258],
}
RULES, PROMPT = list(TOKENS_A_ROUND), random_tokens(7)


def parents_of(shape):
    parents, level = [], [-1]
    for children in shape:
        first = len(parents)
        parents += [parent for parent in level for _ in range(children)]
        level = range(first, len(parents))
    return parents


@pytest.mark.parametrize("rule", RULES)
def test_the_worked_tokens_a_round(rule):
    def emitted(shape, rng):
        draft = proof.sample_draft(lambda _: Q, parents_of(shape), rng)
        return len(proof.verify(find_rule(rule), lambda _: P, draft, rng))

    means = [
        sum(prob * count for prob, count in outcomes(functools.partial(emitted, shape)))
        for shape in SHAPES
    ]
    assert means == pytest.approx(TOKENS_A_ROUND[rule], abs=5e-5)


@pytest.mark.parametrize("rule", RULES)
def test_enumeration_gives_the_targets_distribution(rule):
    proof.check_rule(find_rule(rule))


class ForgetsTheResidual(TreeRule):
    """Tries each child against p itself. That is right on a chain."""

    def accept_tree(self, root, rng):
        for child in root.children:
            if rng.passes(root.p[child.token] / child.q[child.token]):
                return [child.token, *self.accept_tree(child, rng)]
        return [rng.pick(np.maximum(root.p - child.q, 0) + 1e-30 if root.children else root.p)]


class DividesByTheRest(TreeRule):
    """Traversal, with the residual's mass divided by what is left of q. It is right at depth 1."""

    def accept_tree(self, node, rng, weight=1.0):
        p = node.p
        for child in node.children:
            odds = min(1.0, weight * p[child.token] / child.q[child.token])
            if odds and (below := self.accept_tree(child, rng, odds)):
                return [child.token, *below]
            residual = np.maximum(weight * p - child.q, 0)
            if not residual.any():
                return None if weight < 1 else [rng.pick(p)]
            mass = residual.sum() / (1 - child.q[child.token] + 1e-12)
            weight, p = mass / (mass + (1 - weight)), residual / residual.sum()
        return [rng.pick(p)] if rng.passes(weight) else None


@pytest.mark.parametrize(
    ("rule", "harmless"), [(ForgetsTheResidual(), (1, 1, 1)), (DividesByTheRest(), (2,))]
)
def test_a_planted_wrong_update_fails(rule, harmless):
    drafts = list(
        outcomes(functools.partial(proof.sample_draft, lambda _: Q, parents_of(harmless)))
    )
    assert proof.departure(rule, proof.Case(lambda _: P, drafts)) < 1e-9
    with pytest.raises(SpecdecError, match="moves the chance"):
        check_gate(FixedGate(3), [rule])


def test_keeping_a_sampled_trees_likeliest_nodes_would_be_biased(monkeypatch):
    check_gate(gate := FixedGate(3, nodes=3), RULES)
    monkeypatch.setattr(Speculator, "_keep", lambda _, state, draft, nodes: draft.best_first(nodes))
    with pytest.raises(SpecdecError, match="moves the chance"):
        check_gate(gate, ["recursive"])


class ToyHead:
    """Draws as `Head.best` does, from the proof's drafter. An `honest` one ranks confidences."""

    def __init__(self, rng, honest):
        self.rng, self.honest = rng, honest

    def best(self, logits, context, paths, count, ids):
        rows = []
        for path in paths:
            q = proof.toy_probs(proof.DRAFTER, tuple(path))
            tokens = proof.sample_draft(lambda _, q=q: q, [-1] * count, self.rng).tokens
            odds = sorted(q, reverse=True) if self.honest else sorted(q[tokens], reverse=True)
            rows.append(list(zip(tokens, odds, strict=False)))
        return rows


@pytest.mark.slow
@pytest.mark.parametrize("honest", [True, False])
def test_any_start_of_the_builders_list_is_unbiased(honest):
    def goes_on(features):
        return len(features["confidence"]) == 1 or features["confidence"][1] > 0.45

    def build(rng):
        context = DraftContext([0], 0, None, goes_on=goes_on)
        builder = SampledBuilder(context, limit=3, beam=2)
        builder.children = 2
        while not builder.depth or builder.goes_on():
            builder.add(ToyHead(rng, honest), None)
        tree = DraftTree.read(builder.draft(), 3, 3)
        tree.probs = [proof.toy_probs(proof.DRAFTER, path[:-1]) for path in tree.paths()]
        return tree

    trees, target = list(outcomes(build)), functools.partial(proof.toy_probs, proof.TARGET)
    assert {tree.depth for _, tree in trees} == {2, 3}
    errors = []
    for nodes in range(2, 8):
        kept = {}
        for prob, tree in trees:
            head = tree.head(nodes)
            kept.setdefault(tuple(head.paths()), [0, head])[0] += prob
        case = proof.Case(target, list(kept.values()))
        errors += [proof.departure(find_rule(rule), case) for rule in RULES]
    assert (max(errors) < 1e-9) == honest


@pytest.mark.parametrize("apart", [False, True])
def test_siblings_are_drawn_without_replacement(target, apart):
    p, count = np.array([0.5, 0.3, 0.15, 0.05, 0]), 1500
    sampler = Sampler(target.kernels, Sampling(1.0), Draws(0, ""))
    sampler = DraftSampler(sampler, [1]) if apart else sampler
    logits = mx.repeat(mx.log(mx.array(p[None], mx.float32)), count, axis=0)
    paths = [[i] if apart else range(i) for i in range(count)]  # the noise is by path, or by depth
    drawn = sampler.draw_siblings(logits, [1], paths, 5)
    assert {tuple(sorted(row)) for row in drawn} == {(0, 1, 2, 3)}
    pairs = list(itertools.permutations(range(4), 2))
    seen = [sum(row[:2] == list(pair) for row in drawn) for pair in pairs]
    assert stats.chisquare(seen, [count * p[a] * p[b] / (1 - p[a]) for a, b in pairs]).pvalue > 1e-3


def test_under_match_the_second_sibling_is_the_targets_draw_without_the_first(target):
    logits = mx.random.normal((1, 64), key=mx.random.key(0))
    for seed in range(20):
        sampler = Sampler(target.kernels, Sampling(1.0), Draws(seed, ""))
        ((first, second),) = sampler.draw_siblings(logits, [1, 2], [[3]], 2)
        assert first == sampler.draw(logits, [1, 2], [3]).item()
        assert second == sampler.draw(logits.at[0, first].add(-99), [1, 2], [3]).item()


@pytest.mark.parametrize("rule", RULES)
def test_a_model_that_drafts_for_itself_has_its_whole_main_path_accepted(target, llama, rule):
    options = {"temperature": 1.3, "top_k": 20, "repetition_penalty": 1.3, "accept": rule}
    gate = FixedGate(3, nodes=12, beam=2)
    rounds = decode(target, PROMPT, ModelDrafter(llama, "f32"), gate=gate, **options).rounds
    assert all(r.accepted == r.drafted for r in rounds)
    assert (rounds[0].drafted, rounds[0].rows) == (3, 13)


def test_siblings_out_of_the_order_drawn_are_refused(target):
    class Sorts(Drafter):
        def propose(self, state, width):
            (tokens,) = state.sampler.draw_siblings(mx.zeros((1, 64)), state.tokens, [[]], 2)
            return Draft(tokens[::-1], parents=[-1, -1], drawn=True)

    with pytest.raises(SpecdecError, match="says `drawn`"):
        decode(target, PROMPT, Sorts(), accept="recursive", temperature=1.0)


def test_typical_takes_the_longest_path_then_the_likeliest_and_knows_its_departure():
    p = np.array([[0.5, 0.3, 0.19, 0.01]] * 8)
    #       0 -> 3 is too unlikely;  1 -> 2 and 2 -> 0 both stand;  so would 3 -> 0, but for 3
    draft, parents = [0, 1, 2, 3, 3, 2, 0], [-1, -1, -1, -1, 0, 1, 2]
    root, typical = grow(p, draft, parents, []), find_rule("typical")
    results = list(outcomes(functools.partial(typical.accept_tree, root)))
    assert {tuple(emitted[:-1]) for _, emitted in results} == {(2, 0)}
    assert sorted(prob for prob, _ in results) == pytest.approx(sorted(p[0]))
    assert typical.tree_notes(root, [2, 0, 1])["departure"] == pytest.approx(0.81 + 0.5)


def test_typical_verifies_a_tree_of_the_drafters_likeliest_tokens(target, relative):
    class Watched(specdec.FixedGate):
        def keep(self, state, drafted, features):
            shown.append(features["token"][0])
            return drafted

    shown, drafter = [], ModelDrafter(relative, "f32")
    options = {"gate": Watched(2, nodes=8), "accept": "typical", "temperature": 2.0}
    result = decode(target, PROMPT, drafter, **options)
    assert max(r.rows - r.drafted for r in result.rounds) > 1
    assert all("departure" in r.notes for r in result.rounds if r.drafted)
    small, text = specdec.load_target(relative, weights="f32"), PROMPT + result.tokens
    best = small.logits(text).argmax(axis=1).tolist()
    assert shown == [best[r.context] for r in result.rounds if r.width]
