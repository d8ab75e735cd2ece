"""Writes the prompts that the shipped drafters are trained and measured on.

The folder of public data holds gsm8k/{train,test}.jsonl, spec_bench/question.jsonl,
self_instruct/seed_tasks.jsonl, and GPTeacher's codegen and roleplay files under gpteacher/.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import specdec
from specdec.engine import Engine, Request
from specdec.files import write_text
from specdec.sampling import Sampling

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MATHS, CODE, ROLEPLAY, OWN = 3300, 3000, 1100, 1500  # training prompts of each kind
HELD_OUT = 80  # evaluation prompts of each kind
# The model's own prompts start with these, which spreads them over the kinds of chat.
OPENINGS = (
    *("Write a", "Write a short story", "Write an email", "Compose a", "Draft a", "Describe"),
    *("Explain", "Explain why", "What is", "What are", "Why do", "Why is", "How do", "How can I"),
    *("How does", "Who was", "When did", "Which", "Can you", "Give me", "Suggest", "Compare"),
    *("Discuss", "Tell me about", "I am", "I need advice", "Imagine", "Rewrite", "List", "Is it"),
)


def read_rows(path: Path) -> list[dict[str, Any]]:
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".json":
        return list(json.loads(text))
    return [json.loads(line) for line in text.split("\n") if line]


def instructions(path: Path) -> list[str]:
    """Shuffled, and each instruction only once, so that a split cannot share one."""
    by_instruction = {}
    for row in read_rows(path):
        given = (row.get("instances") or [row])[0].get("input") or ""
        by_instruction[plain(row["instruction"])] = f"{row['instruction']}\n\n{given}".strip()
    return shuffled(list(by_instruction.values()))


def tuning_prompts(data: Path, each: int) -> dict[str, list[str]]:
    """Prompts by category, to choose settings on, from the training sets alone.

    They have no long texts, so GPTeacher's roleplay answers are joined to make some.
    Self-Instruct's tasks mostly have short answers, on which a drafter's prefill weighs most.
    """
    roleplay = next(data.glob("gpteacher/roleplay-*.json"))
    stories = shuffled([row["response"] for row in read_rows(roleplay)])
    texts = ["\n\n".join(stories[5 * i : 5 * i + 5]) for i in range(each)]
    kinds = {
        "maths": shuffled([row["question"] for row in read_rows(data / "gsm8k/train.jsonl")]),
        "code": instructions(data / "gpteacher/codegen-instruct.json")[HELD_OUT:],
        "chat": instructions(roleplay),
        "short": instructions(data / "self_instruct/seed_tasks.jsonl"),
        "long": [f"Summarize: {text}" for text in texts],
    }
    return {kind: prompts[:each] for kind, prompts in kinds.items()}


def own_prompts(count: int) -> list[str]:
    """The model writes the user's turn of its own chat template."""
    target, marker = specdec.load_target(MODEL, weights="q8a8"), "\0"
    chat = target.tokenizer.apply_chat_template(
        [{"role": "user", "content": marker}], tokenize=False
    )
    before = chat.partition(marker)[0]
    openings = [OPENINGS[i % len(OPENINGS)] for i in range(count)]
    requests = [
        Request(
            target.tokenizer.encode(before + opening, add_special_tokens=False),
            max_tokens=48,
            sampling=Sampling(temperature=1.0, top_p=0.95),
            sequence_id=str(i),
            stop=["\n"],
        )
        for i, opening in enumerate(openings)
    ]
    prompts = []
    for opening, result in zip(
        openings, Engine(target, batch_size=40).generate(requests), strict=True
    ):
        text = opening + result.text
        if end := max(map(text.rfind, ".?!")) + 1:  # whole sentences only
            prompts.append(text[:end])
    return list(dict.fromkeys(prompts))


def plain(text: str) -> str:
    return " ".join(text.lower().split())


def shuffled(items: list[str]) -> list[str]:
    return random.Random(0).sample(items, len(items))


def write(path: Path, by_category: dict[str, list[str]]) -> None:
    rows = [{"category": c, "prompt": p} for c, prompts in by_category.items() for p in prompts]
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
    print(path, {category: len(prompts) for category, prompts in by_category.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data")
    parser.add_argument("output", type=Path, help="gets train.jsonl, tuning.jsonl and test.jsonl")
    parser.add_argument(
        "--test-only", action="store_true", help="skips train.jsonl, which needs a model"
    )
    args = parser.parse_args()

    def questions(split: str) -> list[str]:
        return shuffled([row["question"] for row in read_rows(args.data / f"gsm8k/{split}.jsonl")])

    code = instructions(args.data / "gpteacher/codegen-instruct.json")
    spec_bench = [row["turns"][0] for row in read_rows(args.data / "spec_bench/question.jsonl")]
    test = {
        "maths": questions("test")[:HELD_OUT],
        "code": code[:HELD_OUT],
        "chat": spec_bench[:HELD_OUT],  # MT-Bench's first turns
    }
    write(args.output / "test.jsonl", test)
    write(args.output / "tuning.jsonl", tuning_prompts(args.data, 4))
    if args.test_only:
        return
    train = {
        "maths": questions("train")[:MATHS],
        "code": code[HELD_OUT:][:CODE],
        "chat": [
            *instructions(next(args.data.glob("gpteacher/roleplay-*.json")))[:ROLEPLAY],
            *instructions(args.data / "self_instruct/seed_tasks.jsonl"),
            *own_prompts(OWN),
        ],
    }
    reserved = set(map(plain, [*spec_bench, *questions("test"), *test["code"]]))
    train = {c: [p for p in prompts if plain(p) not in reserved] for c, prompts in train.items()}
    write(args.output / "train.jsonl", train)


if __name__ == "__main__":
    main()
