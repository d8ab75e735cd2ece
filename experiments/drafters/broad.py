"""Has a target write training prompts of every kind. The same command resumes it."""

import random
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from experiments.benchmarks.common import load, make_parser
from experiments.drafters.overlap import Sieve
from experiments.drafters.prompts import evaluation_texts, training_prompts, write
from experiments.drafters.writer import Chat, Writer, chat_of, sentences

SEEDS = yaml.safe_load(Path(__file__).with_name("seeds.yaml").read_bytes())
TUNING = 3  # prompts of each category that are kept apart, to choose settings on


class Prompts:
    """Each method's number is its share of `total`."""

    def __init__(self, writer: Writer, total: int) -> None:
        self._writer, self._total, self._random = writer, total, random.Random(0)

    def by_category(self, public: dict[str, list[str]]) -> dict[str, list[Any]]:
        def borrowed(kind: str, share: float) -> list[str]:
            return public[kind][::-1][: self._count(share)]  # the first ones are for tuning

        shares = {"chat": 0.16, "writing": 0.09, "question": 0.13, "maths": 0.02, "code": 0.02}
        found: dict[str, list[Any]] = {
            kind: self._own(kind, share) for kind, share in shares.items()
        }
        found["second turn"] = self._second_turns([*found["chat"], *found["writing"]], 0.05)
        found["chat"] += borrowed("chat", 0.03) + borrowed("short", 0.03)
        found["maths"] += borrowed("maths", 0.09)
        found["code"] += borrowed("code", 0.05)
        return found | {
            "translation": self._translations(0.15),
            "summary": self._summaries(0.10),
            "passage": self._questions_on_passages(0.08),
        }

    def _own(self, kind: str, share: float) -> list[str]:
        openings = self._draw(SEEDS["openings"][kind], share)
        return self._writer.complete(list(map(chat_of, openings)), 20 if kind == "question" else 48)

    def _second_turns(self, firsts: Sequence[str], share: float) -> list[Chat]:
        asked = self._random.sample(list(filter(None, firsts)), self._count(share))
        answers = self._writer.complete([chat_of(text, "") for text in asked], 96, temperature=0)
        openings = self._draw(SEEDS["follow_ups"], share)
        turns = self._writer.complete(list(map(chat_of, asked, answers, openings)), 32)
        return list(map(chat_of, asked, answers, turns))

    def _translations(self, share: float) -> list[str]:
        """Most are into English, which the target writes best."""
        languages = self._draw([*SEEDS["foreign"], "German"], share / 3)
        requests = [SEEDS["foreign"][language] for language in languages]
        chats = [chat_of(self._fill(ask), self._random.choice(starts)) for ask, starts in requests]
        pairs = [
            (language, "English", text)
            for language, report in zip(languages, self._writer.complete(chats, 128), strict=True)
            for text in sentences(report)
        ]
        english = [text for _, report in self._news for text in sentences(report)]
        for text in self._draw(english, share / 5):
            pairs.append(("English", self._random.choice(languages), text))
        pairs = [pair for pair in pairs if len(pair[2].split()) > 5]
        return [
            self._random.choice(SEEDS["translations"]).format(source=a, language=b, text=text)
            for a, b, text in self._random.sample(pairs, min(len(pairs), self._count(share)))
        ]

    def _summaries(self, share: float) -> list[str]:
        """One in eight is of four texts together, for a long context."""
        texts, prompts = [text for _, text in [*self._news, *self._news, *self._entries]], []
        for i, template in enumerate(self._draw(SEEDS["summaries"], share)):
            chosen = self._random.choices(texts, k=1 if i % 8 else 4)
            prompts.append(template.format(text="\n\n".join(chosen)))
        return prompts

    def _questions_on_passages(self, share: float) -> list[str]:
        """Some have other passages around theirs, as a search would give."""
        passages, prompts = self._draw(self._entries, share), []
        openings = self._draw(SEEDS["passage_questions"], share)
        chats = [
            chat_of(*passage, opening) for passage, opening in zip(passages, openings, strict=True)
        ]
        for (_, text), question in zip(passages, self._writer.complete(chats, 24), strict=True):
            others = self._random.choices(self._entries, k=self._random.choice([0, 0, 1, 2]))
            shown = self._random.sample([text, *(other for _, other in others)], 1 + len(others))
            template = self._random.choice(SEEDS["passage_tasks"])
            if question:
                prompts.append(template.format(text="\n".join(shown), question=question))
        return prompts

    @cached_property
    def _news(self) -> list[tuple[str, str]]:
        return self._passages(SEEDS["news"], 0.05, 208)

    @cached_property
    def _entries(self) -> list[tuple[str, str]]:
        return self._passages(SEEDS["entry"], 0.05, 128)

    def _passages(self, template: str, share: float, most: int) -> list[tuple[str, str]]:
        """Each with the request for it."""
        asked = [self._fill(template) for _ in range(self._count(share))]
        texts = self._writer.complete([chat_of(text, "") for text in asked], most, temperature=0.9)
        return [pair for pair in zip(asked, texts, strict=True) if pair[1]]

    def _fill(self, template: str) -> str:
        pick = self._random.choice
        return template.format(
            subject=pick(SEEDS["subjects"]),
            place=pick(SEEDS["places"]),
            entry=pick(SEEDS["entries"]),
            letter=pick("ABCDEFGHJLMNPRSTW"),
        )

    def _draw(self, items: Sequence[Any], share: float) -> list[Any]:
        return self._random.choices(items, k=self._count(share))

    def _count(self, share: float) -> int:
        return max(1, round(share * self._total))


def main() -> None:
    parser = make_parser(__doc__, "1.7B", "q4-calibrated")
    parser.add_argument("data", type=Path, help="the folder of public data")
    parser.add_argument("output", type=Path, help="gets train.jsonl and tuning.jsonl")
    parser.add_argument("--count", type=int, default=1200, help="before any are dropped")
    args = parser.parse_args()
    sieve, public = Sieve(evaluation_texts(args.data)), training_prompts(args.data)
    found = Prompts(Writer(load(args), args.output / "batches"), args.count).by_category(public)
    kept = {category: list(filter(sieve.keeps, chats)) for category, chats in found.items()}
    write(args.output / "tuning.jsonl", {c: chats[-TUNING:] for c, chats in kept.items()})
    write(args.output / "train.jsonl", {c: chats[:-TUNING] for c, chats in kept.items()})
    print("Dropped:", dict(sieve.dropped))


if __name__ == "__main__":
    main()
