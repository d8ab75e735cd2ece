import numpy as np
import pandas as pd
import pytest
from support.doubles import decode
from support.tiny import oracle_greedy, random_tokens

from drafters import MixDrafter, ModelDrafter, NgramDrafter
from drafters.mix.calibration import Calibration, fit_calibration
from specdec import Draft, DraftContext, Drafter, SpecdecError
from specdec.speculation.forcing import TeacherForcing


class Given(Drafter):
    def __init__(self, tokens, confidence, parents=None):
        self.draft = Draft(tokens, {"confidence": confidence}, parents)

    def propose(self, state, width):
        return self.draft


def tree_of(mix):
    (draft,) = mix.propose_trees([mix.start(DraftContext([1], 0, None))], [4], [1])
    return draft


def test_one_part_keeps_its_own_confidences():
    draft = tree_of(MixDrafter([Given([5, 6, 7], [0.2, 0.5, 0.9], [-1, -1, 0])]))
    assert (draft.tokens, draft.parents) == ([6, 5, 7], [-1, -1, 1])
    assert draft.features["confidence"] == pytest.approx([0.5, 0.2, 0.9])


def test_equal_tokens_merge_and_rivals_share_what_is_left():
    draft = tree_of(MixDrafter([Given([5, 6], [0.5, 0.8]), Given([5, 7], [0.5, 0.5])]))
    assert (draft.tokens, draft.parents) == ([5, 6, 7], [-1, 0, 0])
    assert draft.features["confidence"] == pytest.approx([0.75, 4 / 6, 1 / 6])
    assert draft.features["confidence_2"] == [0.5, 0, 0.5]


def test_the_last_part_goes_on_from_another_parts_token(target, llama):
    prompt = random_tokens(6)
    text = prompt + oracle_greedy(llama, prompt, 2)
    other = (text[-1] + 1) % 64
    mix = MixDrafter([Given([other], [0.999]), ModelDrafter(target)])
    mix.attach(target)
    draft = mix.propose(TeacherForcing(mix, target, text, 6, {}).cursor.catch_up(), 4)
    assert draft.tokens == [other, *oracle_greedy(llama, [*text[:-1], other], 3)]


def test_a_fit_finds_the_chances_behind_the_verdicts():
    truth, rng, rows = (
        Calibration(2, [-1.0, 2.0, -0.5, 0.5, 1.0, -1.0, 0.7]),
        np.random.default_rng(0),
        [],
    )
    groups = [
        [[a, b * rng.integers(2)], [0, (1 - b) * c]] for a, b, c in rng.uniform(size=(6000, 3))
    ]
    for anchor, siblings in enumerate(groups):
        chances = truth.probs(siblings)
        winner = rng.choice(3, p=[*chances, 1 - sum(chances)])
        rows += [(anchor, *own, i == winner) for i, own in enumerate(siblings)]
    frame = pd.DataFrame(rows, columns=["anchor", "confidence_1", "confidence_2", "accepted"])
    fitted = fit_calibration(frame.assign(prompt_id="", turn=0, parent=-1, reached=True), 2)

    def error(own):
        return np.mean([np.abs(np.subtract(own.probs(g), truth.probs(g))) for g in groups])

    assert error(fitted) < 0.015 < 0.08 < error(Calibration(2))


def test_calibration_takes_the_rows_from_a_part_that_is_sure_and_wrong(target):
    def rounds(calibration):
        parts = [Given([0], [0.99]), ModelDrafter(target)]
        return len(decode(target, random_tokens(6), MixDrafter(parts, None, calibration)).rounds)

    assert rounds([-8, 1, 0, 0, 1, -1, 0]) == 5 < 15 < rounds(None)


@pytest.mark.parametrize("calibration", [[0, 1], [0, -1, 0, 0], ["a", 1, 0, 0], 3, "nowhere"])
def test_a_calibration_that_does_not_fit_is_refused(calibration):
    with pytest.raises(SpecdecError, match="trace"):
        MixDrafter([NgramDrafter()], calibration=calibration)
