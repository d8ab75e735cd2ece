"""Has a model write either side of a chat."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import specdec
from specdec.store.files import write_json
from specdec.store.sources import short_hash
from specdec.text.loops import length_before_loop

BATCH = 32
PREFIX_BYTES = 1 << 28  # the prompts share little but their template
MARKER = "\0"
Chat = list[dict[str, str]]


class Writer:
    """Each batch is kept in `folder`, so a run that was stopped goes on where it was."""

    def __init__(self, target: specdec.Target, folder: Path) -> None:
        self._target, self._folder = target, folder
        self._engine = batched_engine(target)

    def complete(self, chats: Sequence[Chat], most: int, temperature: float = 1.0) -> list[str]:
        """Each chat's last message, continued, and cut to whole sentences before any loop."""
        texts: list[str] = []
        for first in range(0, len(chats), BATCH):
            batch = chats[first : first + BATCH]
            key = short_hash([self._target.digest, batch, first, most, temperature])
            if not (file := self._folder / f"{key}.json").exists():
                write_json(file, {"texts": self._sample(batch, most, temperature, key)})
            texts += json.loads(file.read_bytes())["texts"]
        return texts

    def _sample(self, chats: Sequence[Chat], most: int, temperature: float, key: str) -> list[str]:
        sampling = specdec.Sampling(temperature=temperature, top_p=0.95)
        requests = [
            specdec.Request(self._encode(chat), most, sampling, sequence_id=f"{key}/{i}")
            for i, chat in enumerate(chats)
        ]
        texts = []
        for chat, result in zip(chats, self._engine.generate(requests), strict=True):
            tokens = result.tokens[: length_before_loop(result.tokens)]
            text = chat[-1]["content"] + self._target.tokenizer.decode(
                tokens, skip_special_tokens=True
            )
            is_whole = result.finish_reason == "end_token"
            texts.append(text.strip() if is_whole else _whole_sentences(text))
        return texts

    def _encode(self, chat: Chat) -> list[int]:
        """The chat template, cut off inside the last message."""
        *before, last = chat
        marked = [*before, last | {"content": last["content"] + MARKER}]
        text = self._target.tokenizer.apply_chat_template(marked, tokenize=False)
        return self._target.tokenizer.encode(text.partition(MARKER)[0], add_special_tokens=False)


def batched_engine(target: specdec.Target) -> specdec.Engine:
    prefixes = specdec.PrefixCache(target, PREFIX_BYTES)
    return specdec.Engine(target, batch_size=BATCH, prefix_cache=prefixes)


def chat_of(*texts: str) -> Chat:
    """The user speaks first."""
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def sentences(text: str) -> list[str]:
    return re.split(r"(?<=[a-zäöüé]{2}[.?!])\s+|\n+", text)


def _whole_sentences(text: str) -> str:
    return text[: max(map(text.rfind, ".?!")) + 1].strip()
