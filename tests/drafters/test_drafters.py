import numpy as np
import pytest
from scipy import stats
from support.doubles import decode, spy_on_passes
from support.tiny import (
    CHAT_TEMPLATE,
    oracle_greedy,
    random_tokens,
    write_checkpoint,
    write_tokenizer,
)

import specdec
from drafters import (
    DFlash2Drafter,
    MixDrafter,
    ModelDrafter,
    MtpDrafter,
    NgramDrafter,
    SyntheticDrafter,
)
from specdec import DraftContext, SpecdecError

pytestmark = pytest.mark.slow_on_stock

PROMPT = random_tokens(7)


def slow_lookup(tokens, min_n, max_n, width):
    for n in range(max_n, min_n - 1, -1):
        for end in range(len(tokens) - 1, n - 1, -1):
            if tokens[end - n : end] == tokens[-n:]:
                copied = list(tokens)
                for i in range(width):
                    copied.append(copied[end + i])
                return copied[len(tokens) :]
    return []


@pytest.mark.parametrize("seed", range(10))
def test_ngram_equals_a_search_from_the_end(seed):
    rng, tokens = np.random.default_rng(seed), []
    min_n, max_n = sorted(rng.integers(1, 5, 2).tolist())
    drafter = NgramDrafter(min_n, max_n)
    state = drafter.start(DraftContext(tokens, 0, sampler=None))
    for _ in range(60):
        tokens += rng.integers(0, 4, rng.integers(1, 4)).tolist()
        assert list(drafter.propose(state, 5).tokens) == slow_lookup(tokens, min_n, max_n, 5)


def test_synthetic_is_right_at_its_rate_at_every_position(target):
    rounds = decode(target, PROMPT, SyntheticDrafter(0.7), 3, max_tokens=1000).rounds
    seen = np.bincount([r.accepted for r in rounds if r.drafted == 3])
    expected = np.array([0.3, 0.7 * 0.3, 0.7**2 * 0.3, 0.7**3])
    assert stats.chisquare(seen, seen.sum() * expected).pvalue > 1e-3


def test_a_model_drafts_its_own_greedy_continuation_after_any_outcome(target, relative):
    class Checked(ModelDrafter):
        def propose_batch(self, states, widths):
            (draft,) = super().propose_batch(states, widths)
            tokens = states[0].context.tokens
            assert draft.tokens.tolist() == oracle_greedy(relative, tokens, widths[0])
            return [draft]

    result = decode(target, random_tokens(300), Checked(relative, "f32"), 3, max_tokens=40)
    assert {r.accepted for r in result.rounds} == {0, 1, 2, 3}


@pytest.mark.parametrize("temperature", [0.0, 3.0])
@pytest.mark.parametrize("sizes", [(64, 72), (72, 64)])
def test_padded_vocabularies_work_both_ways(tmp_path, path, monkeypatch, sizes, temperature):
    folders = [write_checkpoint(tmp_path / str(size), vocab_size=size) for size in sizes]
    target, small = (specdec.load_target(folder, kernels=path) for folder in folders)
    for model in (target, small):

        def checked(batch, taps=(), model=model, forward=model.forward):
            assert all(max(np.array(rows.tokens)) < model.vocab_size for rows in batch)
            return forward(batch, taps)

        monkeypatch.setattr(model, "forward", checked)
    options = {"temperature": temperature, "max_tokens": 60}
    expected = decode(target, PROMPT, **options).tokens
    assert decode(target, PROMPT, ModelDrafter(small), **options).tokens == expected
    assert (max(expected) >= 64) == (target.vocab_size == 72)


def test_a_model_can_read_only_the_ends_of_a_long_prompt(target, relative):
    prompt, drafter = random_tokens(40), ModelDrafter(relative, "f32", prompt_tokens=12)
    result, output = decode(target, prompt, drafter, width=3), decode(target, prompt).tokens
    assert result.tokens == output
    for round in result.rounds:
        done = round.context - len(prompt) + 1
        draft = oracle_greedy(relative, prompt[:3] + prompt[-9:] + output[:done], round.drafted)
        right = np.cumprod(np.equal(draft, output[done : done + len(draft)]))
        assert round.accepted == right.sum()
    assert any(round.accepted for round in result.rounds)


def test_a_mix_spares_its_later_parts_when_an_earlier_is_sure(target, monkeypatch):
    prompt, model, calls = random_tokens(9), ModelDrafter(target), []
    output, propose = decode(target, prompt).tokens, model.propose_trees

    def sure_but_wrong_in_the_middle(state, width):
        done = len(state.tokens) - len(prompt)
        if not 5 <= done < 12:
            return specdec.Draft()
        return specdec.Draft([(output[done] + 1) % 64], {"confidence": [0.9]})

    first = SyntheticDrafter()
    monkeypatch.setattr(first, "propose", sure_but_wrong_in_the_middle)
    monkeypatch.setattr(model, "propose_trees", lambda *given: calls.append(1) or propose(*given))
    result = decode(target, prompt, MixDrafter([first, model], enough=0.8), width=3)
    assert result.tokens == output
    assert [round.accepted for round in result.rounds] == [3, *[0] * 7, 3, 3, 3]
    assert len(calls) == 4


@pytest.mark.parametrize("kind", [MtpDrafter, DFlash2Drafter])
def test_rows_behind_every_window_are_skipped_and_change_nothing(
    kind, target, tmp_path, monkeypatch
):
    prompts = [random_tokens(4, seed=i) for i in range(5)]
    specdec.train(
        kind(recipe={"window": 6}), target, prompts, tmp_path, max_tokens=8, evaluations=1
    )
    drafter, confidences, filled, fill = kind(tmp_path), [], [], specdec.Cache.fill

    class Listener(specdec.FixedGate):
        def keep(self, state, drafted, features):
            confidences.extend(features["confidence"])
            return drafted

    for skips in (True, False):
        monkeypatch.setattr(
            specdec.Cache, "fill", lambda c, n, s=skips: s and (filled.append(n), fill(c, n))
        )
        decode(target, random_tokens(150), drafter, gate=Listener(3), max_tokens=9)
    assert filled == [144]
    np.testing.assert_allclose(*np.reshape(confidences, (2, -1)), rtol=1e-4)


def test_a_model_stops_drafting_at_the_end_of_its_own_context(target, tmp_path):
    drafter = ModelDrafter(write_checkpoint(tmp_path, max_position_embeddings=16), "f32")
    result = decode(target, PROMPT, drafter)
    assert result.tokens == decode(target, PROMPT).tokens
    assert max(r.context + r.rows for r in result.rounds if r.drafted) == 16


@pytest.mark.parametrize(
    "make",
    [
        lambda: NgramDrafter(0),
        lambda: NgramDrafter(3, 2),
        lambda: SyntheticDrafter(1.5),
        lambda: SyntheticDrafter(wrong_from=-1),
    ],
)
def test_bad_arguments_are_refused(make):
    with pytest.raises(SpecdecError):
        make()


def test_a_model_reads_the_chat_templates_opening_once(tmp_path, path, monkeypatch):
    opening = "You are a tiny model "
    folder = write_checkpoint(tmp_path / "model")
    write_tokenizer(folder, chat_template=opening + CHAT_TEMPLATE)
    target = specdec.load_target(folder, weights="f32", kernels=path)
    (drafter := ModelDrafter(folder, "f32")).attach(target)
    passes, rows = spy_on_passes(monkeypatch, drafter.model), []
    for prompt in ("abc", "xyz"):
        passes.clear()
        assert {r.accepted for r in decode(target, prompt, drafter, 3, max_tokens=9).rounds} == {3}
        rows.append(sum(map(sum, passes)))
    assert rows[0] - rows[1] == (len(f"{opening}u:") if drafter.model.exact else 0)
