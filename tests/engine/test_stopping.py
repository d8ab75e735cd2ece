import pytest
from support.doubles import FunctionDrafter, decode
from support.tiny import random_tokens, write_checkpoint, write_tokenizer

import specdec
from drafters import SyntheticDrafter
from specdec.engine.text import TextStream

PROMPT = random_tokens(7)


def perfect(tokens, extra=0):
    """Knows what follows an end token too, unlike the synthetic drafter."""
    return FunctionDrafter(lambda s, width: tokens[len(s.tokens) - len(PROMPT) :][: width + extra])


def test_an_end_token_anywhere_in_an_accepted_draft(target):
    full = decode(target, PROMPT).tokens
    for ends in [{token} for token in full] + [{full[9], full[3]}]:
        expected = full[: 1 + min(full.index(token) for token in ends)]
        result = decode(target, PROMPT, perfect(full), end_tokens=ends)
        assert (result.tokens, result.finish_reason) == (expected, "end_token")
        assert result.text == target.tokenizer.decode(expected[:-1])
        assert sum(r.emitted for r in result.rounds) == len(expected) - 1
        assert all(r.accepted <= r.emitted for r in result.rounds)


def test_a_rejected_end_token_does_not_stop(target):
    full = decode(target, PROMPT).tokens
    end = min(set(range(64)) - set(full))
    result = decode(target, PROMPT, FunctionDrafter(lambda _, w: [end] * w), end_tokens=[end])
    assert (result.tokens, result.finish_reason) == (full, "max_tokens")


@pytest.mark.parametrize("extra", [0, 5])
def test_max_tokens_is_exact(target, extra):
    full = decode(target, PROMPT).tokens
    for budget in range(11):
        result = decode(target, PROMPT, perfect(full, extra), max_tokens=budget)
        assert (result.tokens, result.finish_reason) == (full[:budget], "max_tokens")
        assert all(r.drafted <= 4 for r in result.rounds)


def test_decoding_ends_where_the_context_does(tmp_path, path):
    target = specdec.load_target(
        write_checkpoint(tmp_path, max_position_embeddings=16), kernels=path
    )
    result = decode(target, PROMPT, SyntheticDrafter(1.0))
    assert (len(result.tokens), result.finish_reason) == (9, "context")


def test_stop_strings_cut_the_text_and_are_never_streamed(target):
    full = decode(target, PROMPT)
    for start in range(0, len(full.text) - 3, 2):
        stop = full.text[start : start + 3]
        options = {"stop": ["never there", stop], "max_tokens": 24, "end_tokens": []}
        chunks = list(specdec.stream(target, PROMPT, **options))
        drafted = decode(target, PROMPT, perfect(full.tokens), **options)
        assert "".join(chunk.text for chunk in chunks) == full.text[: full.text.index(stop)]
        assert (drafted.text, drafted.tokens) == (chunks[-1].result.text, chunks[-1].result.tokens)
        assert drafted.finish_reason == "stop"


def test_chunks_join_to_the_result(target):
    full = decode(target, PROMPT)
    unfinished_stop = full.text[-2:] + "!"
    options = {"gate": specdec.FixedGate(4), "max_tokens": 24, "end_tokens": []}
    drafter = SyntheticDrafter(0.7)
    chunks = list(specdec.stream(target, PROMPT, drafter=drafter, stop=unfinished_stop, **options))
    assert "".join(chunk.text for chunk in chunks) == full.text
    assert [token for chunk in chunks for token in chunk.tokens] == full.tokens
    assert [chunk.round for chunk in chunks[1:]] == chunks[-1].result.rounds


def test_a_character_split_over_tokens_comes_out_whole(tmp_path):
    write_tokenizer(write_checkpoint(tmp_path, vocab_size=257), letters=None)
    tokenizer, text = specdec.load_target(tmp_path).tokenizer, " naïve 日本語 🙂 end"
    for stops, expected in [([], text), (["本語"], " naïve 日")]:
        stream, pieces = TextStream(tokenizer, tokenizer.encode("é"), stops), []
        for token in tokenizer.encode(text):
            if not stream.stopped:
                stream.add(token)
                pieces += stream.take(["plain"], final=False)
        assert "".join(piece.text for piece in pieces + stream.take([], final=True)) == expected
