from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from support.drafter_files import load_case

from drafters import MixDrafter, ModelDrafter, NgramDrafter, SyntheticDrafter
from specdec import Draft, DraftContext, Drafter, SpecdecError, check_drafter
from specdec.learned import Head
from specdec.sampling import Draws, Sampler, Sampling


@pytest.fixture(autouse=True)
def short_answers(monkeypatch):
    monkeypatch.setattr("specdec.checks.drafter.NEW_TOKENS", 12)


@pytest.mark.slow_on_stock
@pytest.mark.parametrize("case", ["medusa", "hydra-prefix-mlp", "peagle", "domino"])
def test_the_baselines_conform(case, deep, tmp_path):
    check_drafter(load_case(case, tmp_path), deep)


@pytest.mark.parametrize(
    "case", ["mtp-llama", "dflash", "dflash2-causal", "dspark-rnn", "eagle3.1-qwen"]
)
def test_our_learned_drafters_conform(case, deep, tmp_path):
    check_drafter(load_case(case, tmp_path), deep)


def test_our_other_drafters_conform(target, relative):
    for drafter in (NgramDrafter(min_n=1), ModelDrafter(relative, "f32"), SyntheticDrafter(0.5)):
        check_drafter(drafter, target)
    for enough in (None, 0.3):
        check_drafter(MixDrafter([NgramDrafter(1), ModelDrafter(relative, "f32")], enough), target)


class Summing(Drafter):
    """Correct: it drafts from the sum of all that was committed."""

    def start(self, context):
        return {"context": context, "sum": 0}

    def commit(self, state, tokens, taps):
        state["sum"] += sum(tokens)

    def propose(self, state, width):
        return Draft([state["sum"] % 64] * width)


def broken(**methods):
    return type("Broken", (Summing,), methods)()


def keeps_its_sum(self, context):
    return self.__dict__.setdefault("state", {"sum": 0})


def shares_one_state(self, context):
    state = self.__dict__.setdefault("state", {})
    state["sum"] = 0
    return state


def hears_only_the_last_row(self, state, tokens, taps):
    state["sum"] += tokens[-1]


def keeps_rejected_rows(self, state, width):
    state["sum"] += (width == 1) * 7
    return Summing.propose(self, state, width)


def appends_its_draft(self, state, width):
    state["context"].tokens.append(1)
    return Draft([1])


def learns_from_rejected_rows(self, state, verification):
    rejects = len(verification.path) < len(verification.tokens)
    self.rejected = getattr(self, "rejected", False) or rejects
    state["sum"] += self.rejected


@pytest.mark.parametrize(
    ("drafter", "cause"),
    [
        (broken(on_verify=learns_from_rejected_rows), "ran in the engine"),
        (broken(start=keeps_its_sum), "came again"),
        (broken(start=shares_one_state), "beside another"),
        (broken(commit=hears_only_the_last_row), "after skips"),
        (broken(propose=keeps_rejected_rows), "after a short draft"),
        (broken(propose=appends_its_draft), "changed its context"),
        (broken(propose_batch=lambda _, s, w: [Draft([0])] * len(s)), "in propose_batch"),
        (broken(propose_trees=lambda *_: [Draft([0], parents=[-1])]), "in propose_trees"),
        (broken(propose=lambda *_: Draft([1] * 9)), "4 at most"),
        (broken(propose=lambda *_: Draft([64])), "token ids"),
        (broken(propose=lambda *_: [1]), "specdec.Draft"),
        (broken(propose=lambda *_: Draft([])), "proposed nothing"),
        (broken(propose=lambda *_: Draft([1], {"confidence": [-2.3]})), "probabilities"),
        (broken(propose=lambda *_: Draft([1], {"entropy": [1, 2]})), "one a token"),
    ],
)
def test_each_broken_rule_is_named(drafter, cause, any_deep):
    check_drafter(Summing(), any_deep)
    with pytest.raises(SpecdecError, match=cause):
        check_drafter(drafter, any_deep)


class Counting(Summing):
    """Correct: it counts passes across prompts, in its state_dict."""

    def __init__(self):
        self.counts = Counter()

    def on_verify(self, state, verification):
        self.counts[int(verification.logits[-1].argmax())] += len(verification.path)

    def propose(self, state, width):
        return Draft([self.counts.total() % 64] * width)

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, saved):
        self.counts = Counter(saved["counts"])


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        ({"state_dict": lambda _: {}, "load_state_dict": lambda *_: None}, "came again"),
        ({"state_dict": lambda self: {"counts": self.counts, "f": abs}}, "cannot be saved"),
        (
            {
                "load_state_dict": lambda self, s: setattr(
                    self, "counts", s["counts"] if type(s["counts"]) is Counter else Counter()
                )
            },
            "after a resume",
        ),
    ],
)
def test_what_a_drafter_learns_must_be_in_its_state_dict(methods, cause, any_deep):
    check_drafter(drafter := Counting(), any_deep)
    assert not drafter.counts
    with pytest.raises(SpecdecError, match=cause):
        check_drafter(type("Broken", (Counting,), methods)(), any_deep)


def test_confidence_may_be_bfloat16(any_deep):
    draft = Draft([1], {"confidence": mx.array([0.5], mx.bfloat16)})
    check_drafter(broken(propose=lambda *_: draft), any_deep)


def test_a_reduced_head_meets_the_targets_noise(target):
    ids = np.arange(3, 64, 2)
    head, rng, agreed = Head(target, lambda x: x, ids.tolist()), np.random.default_rng(0), 0
    for seed in range(40):
        logits = mx.array(rng.normal(size=(1, 64)), mx.float32)
        sampler = Sampler(target.kernels, Sampling(temperature=1.0), Draws(seed, ""))
        theirs = sampler.draw(logits, [1, 2], [7]).item()
        context = DraftContext([1, 2], 1, sampler)
        ours, _ = head.draw(logits[:, mx.array(ids)], context, [mx.array([7])])
        assert ours.item() == theirs or theirs not in ids
        agreed += ours.item() == theirs
    assert agreed > 10
