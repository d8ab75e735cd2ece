"""The text, coloured by where each token came from."""

from dataclasses import replace

import pytest
from support.tiny import write_checkpoint, write_tokenizer

import specdec
from drafters import SyntheticDrafter
from specdec.engine.outputs import Piece
from specdec.engine.text import TextStream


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


class ShortBranch(SyntheticDrafter):
    """Its right token is a leaf, beside a deeper branch that is wrong."""

    def propose_trees(self, states, depths, beams):
        (right,) = self.propose(states[0], 1).tokens
        wrong = int(right == 0)
        return [specdec.Draft([wrong, right, wrong], parents=[-1, -1, 0])]


def test_the_token_after_a_short_branch_corrects_nothing(target):
    given = options(None) | {"drafter": ShortBranch(), "gate": specdec.FixedGate(2, nodes=3)}
    result = specdec.generate(target, "hi", **given)
    assert (result.rounds[0].drafted, result.rounds[0].accepted) == (2, 1)
    assert "".join(kind[0] for kind in result.kinds) == "papapapp"
    assert result._repr_html_().count('title="corrected"') == 1  # in the key


def test_a_character_is_a_correction_if_any_of_its_tokens_is(tmp_path):
    write_tokenizer(write_checkpoint(tmp_path, vocab_size=257), letters=None)
    tokenizer = specdec.load_target(tmp_path).tokenizer
    stream = TextStream(tokenizer, [], ())
    for token in tokenizer.encode("ééaé", add_special_tokens=False):
        stream.add(token)
    kinds = ["corrected", "accepted", "accepted", "accepted", "corrected", "plain", "accepted"]
    expected = [("é", "corrected"), ("é", "accepted"), ("a", "corrected"), ("é", "accepted")]
    assert stream.take(kinds, final=True) == expected
