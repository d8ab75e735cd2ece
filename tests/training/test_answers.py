from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from support.doubles import spy_on_passes
from support.tiny import oracle_greedy, random_tokens

import specdec
from specdec import Rows, SpecdecError
from specdec.engine import Request
from specdec.learned.batch import Example
from specdec.training.answers import collect_answers
from specdec.training.shards import Shard, StoredAnswers

PROMPTS = [("ab"[i % 2], random_tokens(2 + i % 5, seed=i)) for i in range(10)]
REQUEST = Request([], 8)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr("specdec.training.answers.SHARD_PROMPTS", 4)


def test_shards_hold_the_targets_answers_and_their_taps(target, llama, tmp_path):
    ends = set(range(8))  # so that answers end at different steps
    request = Request([], 8, end_tokens=ends)
    folder = tmp_path / "answers"
    answers = collect_answers(target, PROMPTS, folder, [0, "final"], request, batch_size=3)
    assert sorted((e.category, e.tokens[: e.prompt_length]) for e in answers) == sorted(PROMPTS)
    assert len({len(e.tokens) - e.prompt_length for e in answers}) > 2
    for e in answers:
        prompt, answer = e.tokens[: e.prompt_length], e.tokens[e.prompt_length :]
        assert answer == oracle_greedy(llama, prompt, len(answer))
        (output,) = target.forward([Rows(target.new_cache(), e.tokens[:-1])], [0, "final"])
        for tap, rows in output.taps.items():
            np.testing.assert_allclose(np.array(e.taps[tap]), np.array(rows), rtol=1e-2, atol=1e-4)


def test_only_what_is_missing_is_made(teacher, tmp_path, monkeypatch):
    whole = collect_answers(teacher, PROMPTS, tmp_path / "whole", [0, 1], REQUEST)
    assert len(collect_answers(teacher, PROMPTS, tmp_path / "parts", [0], REQUEST, tokens=1)) == 4
    first = (tmp_path / "parts/00000/tokens.safetensors").stat().st_mtime_ns
    parts = collect_answers(teacher, PROMPTS, tmp_path / "parts", [0, 1], REQUEST)
    assert (tmp_path / "parts/00000/tokens.safetensors").stat().st_mtime_ns == first
    for a, b in zip(whole, parts, strict=True):
        assert a.tokens == b.tokens
        assert mx.allclose(a.taps[1], b.taps[1], rtol=1e-2)
    passes = spy_on_passes(monkeypatch, teacher)
    collect_answers(teacher, PROMPTS, tmp_path / "parts", [1], REQUEST)
    assert not passes


def test_a_folder_of_other_answers_is_refused(teacher, relative, tmp_path):
    collect_answers(teacher, PROMPTS, tmp_path, [0], REQUEST)
    for target, prompts, request, cause in [
        (specdec.load_target(relative, weights="f32"), PROMPTS, REQUEST, "model_revision"),
        (teacher, PROMPTS[1:], REQUEST, "prompt_hash"),
        (teacher, PROMPTS, Request([], 9), "max_tokens"),
    ]:
        with pytest.raises(SpecdecError, match=cause):
            collect_answers(target, prompts, tmp_path, [0], request)


def test_answers_from_a_quantised_cache_are_not_taken_for_others(teacher, tmp_path):
    collect_answers(replace(teacher, kv_bits=8), PROMPTS, tmp_path, [0], REQUEST)
    with pytest.raises(SpecdecError, match="kv_bits=8"):
        collect_answers(teacher, PROMPTS, tmp_path, [0], REQUEST)


def test_a_shard_that_is_answered_again_drops_its_old_taps(teacher, tmp_path):
    collect_answers(teacher, PROMPTS, tmp_path, [0], REQUEST)
    (tmp_path / "00001/tokens.safetensors").unlink()
    collect_answers(teacher, PROMPTS, tmp_path, [1], REQUEST)
    assert not (tmp_path / "00001/tap_0.safetensors").exists()


def test_a_damaged_file_is_made_again_or_named(teacher, tmp_path):
    collect_answers(teacher, PROMPTS, tmp_path, [0], REQUEST)
    file = tmp_path / "00001/tap_0.safetensors"
    whole = file.read_bytes()
    file.write_bytes(whole[:-9])
    collect_answers(teacher, PROMPTS, tmp_path, [0], REQUEST)
    assert len(file.read_bytes()) == len(whole)

    (tmp_path / "checksums.json").unlink()  # as release 0.1 left them
    file.write_bytes(whole[:-9])
    with pytest.raises(SpecdecError, match=r"tap_0\.safetensors is damaged"):
        list(collect_answers(teacher, PROMPTS, tmp_path, [0], REQUEST))


def test_an_answer_that_loops_is_cut_where_it_first_repeats(tmp_path):
    tokens = [9, 9, 9, 7, 8, *[1, 2, 3] * 10]
    taps = {0: mx.arange(len(tokens) - 1.0)[:, None]}
    Shard(tmp_path).write([Example(tokens, 3, taps), Example(tokens[:20], 3, {0: taps[0][:19]})])
    (answers := StoredAnswers([Shard(tmp_path)], [0])).cut_loops()
    assert [e.tokens for e in answers] == [[9, 9, 9, 7, 8, 1, 2, 3], tokens[:20]]
    assert [e.taps[0][:, 0].tolist() for e in answers] == [list(range(7)), list(range(19))]


def test_with_no_prompts_it_takes_what_the_folder_has(teacher, relative, tmp_path):
    with pytest.raises(SpecdecError, match="holds no answers"):
        collect_answers(teacher, [], tmp_path, [0], REQUEST)
    written = collect_answers(teacher, PROMPTS, tmp_path, [0], REQUEST, tokens=60)
    found = collect_answers(teacher, [], tmp_path, [0, 1], Request([], 99))
    assert 4 < len(found) < len(PROMPTS)
    assert found.without_taps == written.without_taps
    assert found[0].taps.keys() == {0, 1}

    with pytest.raises(SpecdecError, match="model_digest"):
        collect_answers(specdec.load_target(relative, weights="f32"), [], tmp_path, [0], REQUEST)
    (tmp_path / "00000/tokens.safetensors").unlink()
    with pytest.raises(SpecdecError, match="00000 has lost its answers"):
        collect_answers(teacher, [], tmp_path, [0], REQUEST)
    (tmp_path / "00001/tokens.safetensors").unlink()
    with pytest.raises(SpecdecError, match="holds no answers"):
        collect_answers(teacher, [], tmp_path, [0], REQUEST)
