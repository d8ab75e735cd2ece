"""Lookahead, against its steps done the slow way, and under the default gate."""

import json
import random
from pathlib import Path

import pytest
from support.doubles import decode
from support.tiny import random_tokens, write_checkpoint

import specdec
from drafters import LookaheadDrafter
from specdec import SpecdecError

PROMPT = random_tokens(6, vocab_size=5)


@pytest.fixture(scope="module")
def small(tmp_path_factory, path):
    """With five tokens, the pool soon has n-grams for the anchor."""
    folder = write_checkpoint(tmp_path_factory.mktemp("five"), vocab_size=5)
    return specdec.load_target(folder, weights="f32", kernels=path)


def slow_lookahead(target, rounds, window, n, guesses):
    """Each round's accepted tokens. Every guess is scored by a pass over its own whole text."""

    def after(tokens):
        return target.logits(tokens)[-1].argmax().item()

    text, pool, counts, choices = [*PROMPT, after(PROMPT)], {}, [], random.Random(0).choices
    levels = [choices(PROMPT, k=window) for _ in range(n - 1)]
    for _ in range(rounds):
        levels[0][0], grams = text[-1], pool.get(text[-1], [])
        emitted = [after(text)]
        while any(gram[: len(emitted)] == emitted for gram in grams):
            emitted.append(after(text + emitted))
        columns = [[level[j] for level in levels] for j in range(window)]
        new = [after(text[:-1] + levels[0][:j] + column) for j, column in enumerate(columns)]
        for (first, *rest), token in zip(columns, new, strict=True):
            others = [gram for gram in pool.get(first, []) if gram != [*rest, token]]
            pool[first] = [*others, [*rest, token]][-guesses:]
        levels, text = [*levels[1:], new], text + emitted
        counts.append(len(emitted) - 1)
    return counts


@pytest.mark.slow_on_stock
@pytest.mark.parametrize("sizes", [(4, 4, 2), (1, 3, 1)])
def test_each_round_accepts_what_the_papers_steps_give(small, sizes):
    window, n, guesses = sizes
    result = decode(small, PROMPT, LookaheadDrafter(*sizes), max_tokens=60)
    assert result.tokens == decode(small, PROMPT, max_tokens=60).tokens
    expected = slow_lookahead(small, 14, *sizes)
    assert [r.accepted for r in result.rounds[:14]] == expected
    assert sum(expected) > 3
    assert max(r.rows for r in result.rounds) <= (window + guesses) * (n - 1)


def test_it_keeps_the_contract(small):
    specdec.check_drafter(LookaheadDrafter(from_prompt=True), small, [PROMPT, PROMPT[::-1]])


def test_the_pool_can_start_from_the_prompt(small):
    prompt = [0, 1, 2, 3, 4] * 2
    rounds = [decode(small, prompt, LookaheadDrafter(from_prompt=b)).rounds for b in (False, True)]
    assert [each[0].drafted for each in rounds] == [0, 4]


@pytest.mark.parametrize("sizes", [(0, 5, 7), (7, 2, 7), (7, 5, "7"), (40, 5, 40)])
def test_impossible_sizes_are_refused(sizes):
    with pytest.raises(SpecdecError, match="Lookahead needs"):
        LookaheadDrafter(*sizes)


@pytest.mark.parametrize(
    ("ms_of_64_rows", "share", "said"),
    [
        (1.1, pytest.approx(10 / 11), "ran whole in 91% of rounds"),
        (13, 0, "idle in every round"),
        (99, None, "idle in every round"),  # no row can pay, so it is never asked
    ],
)
def test_under_the_default_gate_a_run_says_whether_it_ran(cli, ms_of_64_rows, share, said):
    table = f"verify_ms: {{1: 1, 64: {ms_of_64_rows}}}\ndraft_ms: {{1: 0.001, 8: 0.001}}\n"
    Path("costs.yaml").write_text(table)
    done = cli("run", "drafter=lookahead", "costs=costs.yaml", "prompt=hi", "output_dir=out")
    assert said in done.out, done.out + done.err
    assert json.loads(Path("out/summary.json").read_text()).get("static_share") == share
