"""The text, coloured by where each token came from."""

from dataclasses import replace

import pytest

import specdec
from drafters import SyntheticDrafter
from specdec.engine.outputs import Piece


def options(wrong_from):
    drafter, gate = SyntheticDrafter(wrong_from=wrong_from), specdec.FixedGate(2)
    return {"drafter": drafter, "gate": gate, "max_tokens": 8, "end_tokens": []}


@pytest.mark.parametrize(
    ("wrong_from", "kinds"), [(None, "paapaapp"), (1, "pacacacp"), (0, "pccccccp")]
)
def test_each_token_has_its_kind(target, wrong_from, kinds):
    result = specdec.generate(target, "hi", **options(wrong_from))
    assert [text for text, _ in result.pieces] == [
        target.tokenizer.decode([t]) for t in result.tokens
    ]
    assert "".join(kind[0] for _, kind in result.pieces) == kinds


def test_pieces_join_to_the_text_round_a_stop_string(target):
    text = specdec.generate(target, "hi", **options(1)).text
    for start in range(len(text) - 2):
        stops = [text[start : start + 3], text[:2] + "?"]
        chunks = list(specdec.stream(target, "hi", stop=stops, **options(1)))
        assert all("".join(piece.text for piece in c.pieces) == c.text for c in chunks)
        assert chunks[-1].result.pieces == [piece for chunk in chunks for piece in chunk.pieces]


def test_jupyter_shows_the_text_as_text(target):
    result = specdec.generate(target, "hi", max_tokens=2)
    page = replace(result, pieces=[Piece("<b>&", "accepted")])._repr_html_()
    assert 'title="accepted"' in page.partition("&lt;b&gt;&amp;</span>")[0].rpartition("<span")[2]
