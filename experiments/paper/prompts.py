"""Prompts of set lengths, for the sweep over context."""

import json
from pathlib import Path
from typing import Any

from specdec import read_prompts
from specdec.store.files import write_text

LENGTHS = (250, 500, 1000, 2000, 4000, 8000)  # tokens. SmolLM2 holds 8,192, with the answer
PASSAGES, PASSAGE_TOKENS = 12, 150


def write_context_prompts(questions: Path, tokenizer: Any, file: Path) -> None:
    """Asks for a summary of each passage at each length, which other articles make up.

    The lengths take turns, so that neither the machine's drift nor the gate's learning favours one.
    """
    found = read_prompts(questions, categories="summarization")
    texts = (f"{c.turns[0].removeprefix('Summarize: ')}\n\n" for c in found)
    articles = [tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
    rows = []
    for number in range(PASSAGES):
        passage = tokenizer.decode(articles[number][:PASSAGE_TOKENS])
        request = f"\n\nSummarize only the following passage.\n\n{passage}"
        others = [t for article in articles[number + 1 :] + articles[:number] for t in article]
        for length in LENGTHS:
            before = tokenizer.decode(others[: max(0, length - _length(tokenizer, request))])
            rows.append({"prompt": before + request, "category": f"length-{length}"})
    write_text(file, "".join(json.dumps(row) + "\n" for row in rows))


def _length(tokenizer: Any, prompt: str) -> int:
    """With the chat template."""
    messages = [{"role": "user", "content": prompt}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return len(tokenizer.encode(text, add_special_tokens=False))
