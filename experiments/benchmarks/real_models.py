"""Real checkpoints against other implementations, and with a drafter against plain decoding.

`families` needs PyTorch, which the extra `oracles` brings.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from matplotlib.cbook import get_sample_data

import specdec
from drafters import ModelDrafter
from experiments.benchmarks.common import smollm2
from specdec import read_prompts
from specdec.checks.speed import load_with_mlx_lm
from specdec.report.tables import format_table
from specdec.target.graphs import Asked
from specdec.target.graphs.export import export_graph
from specdec.weights import Converter

FAMILIES = ("HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct")
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURES = ("grace_hopper.jpg", "logo2.png")  # which come with matplotlib
PROMPTS = [conversation.turns[0][:300] for conversation in read_prompts(limit=4)]
# An export's weights, and ours that match them. Its embedding is never a palette.
CORE_ML = {"stored": "f32", "lut6": "lut6+embed_tokens:f32"}
TOKENS = 32
Rows = Iterator[list[str]]


def families() -> Rows:
    import torch
    from transformers import AutoModelForCausalLM

    for name in FAMILIES:
        target = specdec.load_target(name, weights="q4")
        text, same = target.encode(PROMPTS[0]), _same_with_a_drafter(target, PROMPTS)
        target = specdec.load_target(name, weights="f32")
        logits = np.array(target.logits(text))
        del target
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        with torch.no_grad():
            expected = model(torch.tensor([text])).logits[0].numpy()
        del model
        yield [name, "transformers", *_compare(logits, expected), f"{same} at q4"]


def vision() -> Rows:
    """mlx-vlm reads our answer whole. If every best token agrees, it would have written it."""
    from mlx_vlm import utils
    from PIL import Image

    target = specdec.load_target(VISION, weights="f32")
    model, processor = utils.load(VISION)
    model.set_dtype(mx.float32)
    for name in PICTURES:
        image = Image.open(str(get_sample_data(name, asfileobj=False))).convert("RGB")
        parts = [{"type": "image", "image": image}, {"type": "text", "text": "Describe it."}]
        prompt = target.encode(messages := [{"role": "user", "content": parts}])
        answer = specdec.generate(target, prompt, max_tokens=TOKENS).tokens
        text = target.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        inputs: Any = processor(text=[text], images=[image], add_special_tokens=False)
        inputs = {key: mx.array(value) for key, value in inputs.items() if key != "attention_mask"}
        ids = mx.concatenate([inputs.pop("input_ids"), mx.array([answer[:-1]])], axis=1)
        x = model.get_input_embeddings(ids, **inputs).inputs_embeds
        expected = model.language_model(ids, inputs_embeds=x).logits[0, -len(answer) :]
        first = target.prefill(cache := target.new_cache(), prompt, logits=1).logits
        rest = target.prefill(cache, answer[:-1], logits=len(answer) - 1).logits
        found = _compare(np.vstack([first, rest]), np.array(expected))
        yield [f"{VISION}, {name}", "mlx-vlm", *found, _same_with_a_drafter(target, [prompt])]


def ncnn() -> Rows:
    yield _exported("ncnn", "stored", "f32")


def coreml() -> Rows:
    for weights, our_weights in CORE_ML.items():
        yield _in_float16(weights, our_weights)
        yield _exported("coreml", weights, our_weights)


def _in_float16(weights: str, our_weights: str) -> list[str]:
    """What float16 itself does to the model with those weights."""
    ours = specdec.load_target(name := smollm2("135M"), weights=our_weights)
    model, converter = load_with_mlx_lm(name, "stored"), Converter(weights)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.weight = Converter("f32").convert(converter.matrix(module)).weight
    model.set_dtype(mx.float16)
    texts = list(map(ours.encode, PROMPTS))
    halves = np.vstack([model(mx.array([text]))[0] for text in texts])
    expected = np.vstack(list(map(ours.logits, texts)))
    return [f"{name}, {weights}, in float16 on mlx-lm", "specdec", *_compare(halves, expected), ""]


def _exported(runtime: str, weights: str, our_weights: str) -> list[str]:
    ours = specdec.load_target(name := smollm2("135M"), weights=our_weights)
    with tempfile.TemporaryDirectory() as folder:
        written = export_graph(name, runtime, Path(folder), asked=Asked(weights))
        graph = specdec.load_target(folder)
        logits = [np.vstack([t.logits(t.encode(p)) for p in PROMPTS]) for t in (graph, ours)]
        same = _same_with_a_drafter(graph, PROMPTS)
    return [f"{name} {written}, as a {graph.network.path}", "specdec", *_compare(*logits), same]


def _compare(logits: np.ndarray, expected: np.ndarray) -> list[str]:
    same = logits.argmax(axis=1) == expected.argmax(axis=1)
    return [f"{np.abs(logits - expected).max():.1e}", f"{same.sum()} of {len(same)}"]


def _same_with_a_drafter(target: specdec.Target, prompts: list[Any]) -> str:
    drafting: dict[str, Any] = {"drafter": ModelDrafter(), "gate": specdec.FixedGate(3, nodes=6)}
    plain, drafted = (
        specdec.generate_batch(target, prompts, max_tokens=TOKENS, batch_size=1, **options)
        for options in ({}, drafting)
    )
    same = sum(a.tokens == b.tokens for a, b in zip(plain, drafted, strict=True))
    return f"{same} of {len(prompts)}"


def main() -> None:
    parts = {part.__name__: part for part in (families, vision, ncnn, coreml)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    header = ["model", "against", "largest difference", "same top token", "same with a drafter"]
    rows = [row for name in parser.parse_args().parts for row in parts[name]()]
    print(format_table([header, *rows]))


if __name__ == "__main__":
    main()
