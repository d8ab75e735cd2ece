"""An answer's text token by token, so that a report can show it with no tokenizer."""

from typing import Any

from specdec.engine import Generation
from specdec.engine.text import TextStream
from specdec.runs.rejections import find_rejections


def token_pieces(tokenizer: Any, result: Generation) -> list[list[str]]:
    """[text, kind] for each token. One that replaced a draft also has the draft's text."""
    stream, pieces = TextStream(tokenizer, result.prompt_tokens, ()), []
    for number, (token, kind) in enumerate(zip(result.tokens, result.kinds, strict=True), start=1):
        stream.add(token)
        taken = stream.take([kind], final=number == len(result.tokens))
        pieces.append(["".join(piece.text for piece in taken), kind])
    for position, _, rejected in find_rejections(result):
        before = result.tokens[position - 1 : position]  # or a leading space would be lost
        whole, start = tokenizer.decode([*before, *rejected]), tokenizer.decode(before)
        pieces[position].append(whole.removeprefix(start))
    return pieces
