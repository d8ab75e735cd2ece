"""Streamed text under byte fallback, against Python's own UTF-8 decoder."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from specdec.engine.text import TextStream

WORD = 256  # after the bytes


@pytest.fixture(scope="module")
def tokenizer():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁one"]
    backend = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), *steps])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("prompt", [[WORD], [WORD, 10], [WORD, *"한".encode()]])
def test_only_bad_bytes_are_replaced(tokenizer, prompt):
    parts = [*(text.encode() for text in "한é🙂\n\ufffd"), b"\xea", b"\x80", b"\xf0\x9f", [WORD]]
    for seed in range(100):
        tokens = [token for part in random.Random(seed).choices(parts, k=6) for token in part]
        stream, pieces = TextStream(tokenizer, prompt, []), []
        for token in tokens:
            stream.add(token)
            pieces += stream.take(["plain"], final=False)
        data = b"".join(b" one" if token == WORD else bytes([token]) for token in tokens)
        text = "".join(piece.text for piece in pieces + stream.take([], final=True))
        assert text == data.decode(errors="replace")
