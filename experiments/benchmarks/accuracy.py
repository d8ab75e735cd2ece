"""How far our logits are from stock mlx-lm's in float32, and what makes the difference."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.utils import load_model

import specdec
from experiments.benchmarks.common import distance, make_parser
from specdec import read_prompts
from specdec.checkpoints.checkpoint import find_checkpoint
from specdec.report.tables import format_table


def reference_logits(name: str, texts: list[list[int]], bits: int | None = None) -> np.ndarray:
    """Stock mlx-lm, computing in float32 on the stored weights or on quantised ones."""
    model, _ = load_model(find_checkpoint(name).folder)
    if bits:
        nn.quantize(model, group_size=64, bits=bits)
    model.set_dtype(mx.float32)
    return np.vstack([model(mx.array([tokens]))[0] for tokens in texts])


def cells(reference: np.ndarray, logits: np.ndarray) -> list[str]:
    found = distance(reference, logits)
    return [f"{found['kl']:.2g}", f"{found['top_1']:.1%}"]


def main() -> None:
    args = make_parser(__doc__, "135M", "f32").parse_args()

    def load(weights: str) -> specdec.Target:
        return specdec.load_target(
            args.model, weights=weights, kernels=args.kernels, threads=args.threads
        )

    def ours(weights: str) -> np.ndarray:
        return np.vstack(list(map(load(weights).logits, texts)))

    # One built-in prompt of each kind, with the model's own answer.
    prompts = [c.turns[0] for c in read_prompts(limit=5)]
    writer = load(args.weights)
    answers = [specdec.generate(writer, prompt, max_tokens=48) for prompt in prompts]
    texts = [answer.prompt_tokens + answer.tokens for answer in answers]
    print(f"{args.model} on {writer.kernels.name}, {sum(map(len, texts))} positions\n")

    exact, q4_weights = reference_logits(args.model, texts), reference_logits(args.model, texts, 4)
    rows = [[f"specdec {w}", "mlx-lm f32", *cells(exact, ours(w))] for w in ("f32", "bf16", "q8")]
    q4 = ours("q4")
    rows += [
        ["specdec q4", "mlx-lm f32", *cells(exact, q4)],
        ["mlx-lm q4 (weights only)", "mlx-lm f32", *cells(exact, q4_weights)],
        ["specdec q4 (activations only)", "mlx-lm q4", *cells(q4_weights, q4)],
    ]
    print(format_table([["logits", "against", "mean KL", "same top token"], *rows], labels=2))


if __name__ == "__main__":
    main()
