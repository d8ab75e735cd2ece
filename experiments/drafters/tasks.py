"""Training prompts from the public data. An id, such as "summary/7", always names the same one."""

import json
import random
from collections.abc import Callable
from itertools import groupby
from pathlib import Path

import yaml

from experiments.drafters.prompts import read_rows, shuffled, training_prompts

SEEDS = yaml.safe_load(Path(__file__).with_name("seeds.yaml").read_bytes())
NTREX = {"English": "src.eng", "German": "ref.deu", "French": "ref.fra"}
# Most translations are into English, which the targets write best.
DIRECTIONS = [
    *[("German", "English")] * 4,
    *[("French", "English")] * 2,
    ("English", "German"),
    ("English", "French"),
]
TUNING = 16  # the first prompts of each public list are kept apart, to choose settings on


class PublicTasks:
    def __init__(self, data: Path) -> None:
        self._lists = {name: texts[TUNING:] for name, texts in training_prompts(data).items()}
        files = sorted(data.glob("nq_open/*.jsonl"))
        questions = [row["question"] for file in files for row in read_rows(file)]
        self._lists["question"] = shuffled(questions)

        self._news = {
            language: _lines(data / f"ntrex/newstest2019-{name}.txt")
            for language, name in NTREX.items()
        }
        sentences = zip(_lines(data / "ntrex/DOCUMENT_IDS.tsv"), self._news["English"], strict=True)
        self._articles = [
            [text for _, text in article] for _, article in groupby(sentences, lambda pair: pair[0])
        ]

        xquad = json.loads((data / "xquad/xquad.en.json").read_bytes())["data"]
        self._passages = [passage for topic in xquad for passage in topic["paragraphs"]]

    def prompt(self, prompt_id: str) -> str:
        """A list that runs out starts again."""
        category, number = prompt_id.split("/")
        if category in self._lists:
            texts = self._lists[category]
            return texts[int(number) % len(texts)]
        makers: dict[str, Callable[[random.Random], str]] = {
            "translation": self._translation,
            "summary": self._summary,
            "rewrite": self._rewrite,
            "passage": self._question_on_passages,
        }
        return makers[category](random.Random(prompt_id))

    def _translation(self, rng: random.Random) -> str:
        source, language = rng.choice(DIRECTIONS)
        text = rng.choice(self._news[source])
        return rng.choice(SEEDS["translations"]).format(source=source, language=language, text=text)

    def _summary(self, rng: random.Random) -> str:
        text = self._excerpt(rng, rng.randint(8, 40))
        return rng.choice(SEEDS["summaries"]).format(text=text)

    def _rewrite(self, rng: random.Random) -> str:
        text = self._excerpt(rng, rng.randint(2, 8))
        return rng.choice(SEEDS["rewrites"]).format(text=text)

    def _excerpt(self, rng: random.Random, sentences: int) -> str:
        article = rng.choice(self._articles)
        first = rng.randint(0, max(0, len(article) - sentences))
        return rng.choice([" ", "\n"]).join(article[first : first + sentences])

    def _question_on_passages(self, rng: random.Random) -> str:
        """The passage with the answer stands among up to four others, as a search would give."""
        passages = rng.sample(self._passages, rng.randint(1, 5))
        question = rng.choice(rng.choice(passages)["qas"])["question"]
        text = "\n".join(passage["context"] for passage in passages)
        return rng.choice(SEEDS["passage_tasks"]).format(text=text, question=question)


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").removesuffix("\n").split("\n")
