"""A random checkpoint with the layout and size of mlx-bun's Qwen3.8-27B, and a random DFlash2 of
the published size: their peak memory, the cost of a pass, and whether drafting changes the output.

It writes 15 GB to FOLDER, unless that is there already. Linux only.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import mlx.core as mx
import numpy as np
from tokenizers import Tokenizer, models

import specdec
from drafters import DFlash2Drafter, MtpDrafter
from experiments.benchmarks.memory import peak_since_last_call
from specdec.costs.timers import VerifyTimer
from specdec.system.machine import describe_hardware
from specdec.system.memory import release_memory

Shapes = dict[str, tuple[int, ...]]

SIZES = {"hidden_size": 5120, "intermediate_size": 17408, "vocab_size": 248320}
TEXT: dict[str, Any] = SIZES | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 64,
    "full_attention_interval": 4,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262144,
    "mtp_num_hidden_layers": 1,
    "tie_word_embeddings": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
DFLASH2: dict[str, Any] = SIZES | {
    "architectures": ["DFlash2DraftModel"],
    "model_type": "qwen3",
    "num_hidden_layers": 5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e7,
    "layer_types": ["sliding_attention"] * 5,
    "sliding_window": 2048,
    "is_causal": False,
    "dflash_config": {
        "block_size": 8,
        "mask_token_id": 248070,
        "target_layer_ids": [5, 19, 33, 47, 61],
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    },
}
BODY = "model.language_model"


def layer_shapes(config: dict[str, Any], gated: bool = True, linear: bool = False) -> Shapes:
    hidden, wide, dim = (config[k] for k in ("hidden_size", "intermediate_size", "head_dim"))
    shapes: Shapes = {f"{name}_layernorm": (hidden,) for name in ("input", "post_attention")}
    shapes |= {f"mlp.{name}_proj": (wide, hidden) for name in ("gate", "up")}
    shapes["mlp.down_proj"] = hidden, wide
    if linear:
        heads, dim = config["linear_num_value_heads"], config["linear_value_head_dim"]
        mixed = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * dim
        outputs = {"qkv": mixed, "z": heads * dim, "a": heads, "b": heads}
        own: Shapes = {f"in_proj_{name}": (size, hidden) for name, size in outputs.items()}
        own |= {"out_proj": (hidden, heads * dim), "norm": (dim,), "conv1d": (mixed, 1, 4)}
        shapes |= {f"linear_attn.{name}": shape for name, shape in own.items()}
    else:
        queries, keys = dim * config["num_attention_heads"], dim * config["num_key_value_heads"]
        own = {"q_proj": (queries * (1 + gated), hidden), "o_proj": (hidden, queries)}
        own |= {"k_proj": (keys, hidden), "v_proj": (keys, hidden)}
        own |= {"q_norm": (dim,), "k_norm": (dim,)}
        shapes |= {f"self_attn.{name}": shape for name, shape in own.items()}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    return shapes | {f"linear_attn.{name}": (heads,) for name in ("A_log", "dt_bias") if linear}


def model_shapes(config: dict[str, Any]) -> Iterator[Shapes]:
    """A shard at a time, with the MTP head in the last."""
    hidden, table = config["hidden_size"], (config["vocab_size"], config["hidden_size"])
    yield {f"{BODY}.embed_tokens.weight": table, f"{BODY}.norm.weight": (hidden,)}
    yield {"lm_head.weight": table}
    for i in range(config["num_hidden_layers"]):
        shapes = layer_shapes(config, linear=bool((i + 1) % config["full_attention_interval"]))
        yield {f"{BODY}.layers.{i}.{name}": shape for name, shape in shapes.items()}
    head: Shapes = {f"layers.0.{name}": shape for name, shape in layer_shapes(config).items()}
    head["fc.weight"] = hidden, 2 * hidden
    norms = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    head |= {f"{name}.weight": (hidden,) for name in norms}
    yield {f"mtp.{name}": shape for name, shape in head.items()}


def dflash2_shapes(config: dict[str, Any]) -> Shapes:
    hidden, own = config["hidden_size"], config["dflash_config"]
    taps, rank = own["conv_kernel_size"], own["selector_rank"]
    layer = layer_shapes(config, gated=False)
    for name in ("attention_conv", "mlp_conv"):
        layer[f"{name}.base_kernel"] = 2, taps, hidden
        deltas = 2 * taps * hidden // own["conv_group_size"]
        layer[f"{name}.kernel_projection.weight"] = deltas, hidden
    shapes: Shapes = {"hidden_norm.weight": (hidden,), "norm.weight": (hidden,)}
    shapes["fc.weight"] = hidden, len(own["target_layer_ids"]) * hidden
    shapes["candidate_selector.hidden_projection.weight"] = rank, hidden
    for role in ("predecessor", "successor"):
        shapes[f"candidate_selector.{role}_codebook"] = config["vocab_size"], rank
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{i}.{name}": shape for name, shape in layer.items()}
    return shapes


def random_words(random: np.random.Generator, *shape: int) -> mx.array:
    return mx.array(random.integers(0, 2**32, shape, np.uint32))


def random_trellis(
    random: np.random.Generator, path: str, shape: tuple[int, ...], layer: int
) -> tuple[dict[str, mx.array], dict[str, Any]]:
    """The tensors and the config's entry. In 8 layers, each kind of matrix takes every width."""
    kind = ["gate_proj", "up_proj", "down_proj"].index(path.rpartition(".")[2])
    bits, axis = (3, 3, 4, 2, 3, 3, 4, 3)[(layer + kind) % 8], int(kind != 2)
    rows, columns = shape if axis else shape[::-1]
    stored = (columns // 512, rows, 48) if (bits, axis) == (3, 0) else (rows, columns * bits // 32)
    scales = mx.array(random.uniform(0.5, 1.5, rows) / shape[1] ** 0.5, mx.float16)
    entry = {"bits": bits, "group_size": 256, "mode": "trellis"}
    entry["trellis"] = {"L": 12, "code": "1mad", "axis": axis}
    return {f"{path}.weight": random_words(random, *stored), f"{path}.scales": scales}, entry


def random_affine(
    random: np.random.Generator, path: str, shape: tuple[int, ...], bits: int, dtype: mx.Dtype
) -> dict[str, mx.array]:
    """The codes are uniform, and the weights have no mean and a usual size."""
    outputs, inputs = shape
    scale = 2.0 ** round(np.log2(3.5 / inputs**0.5) - bits)
    scales = mx.full((outputs, inputs // 64), scale, dtype)
    words = random_words(random, outputs, inputs * bits // 32)
    arrays = {"weight": words, "scales": scales, "biases": scales * (0.5 - 2 ** (bits - 1))}
    return {f"{path}.{part}": array for part, array in arrays.items()}


def write_model(
    folder: Path, config: dict[str, Any], gain: list[float], dtype: mx.Dtype = mx.bfloat16
) -> None:
    folder.mkdir(parents=True)
    random, shards = np.random.default_rng(0), list(model_shapes(config))
    places: dict[str, str] = {}
    plan: dict[str, Any] = {"bits": 3, "group_size": 64, "mode": "affine"}
    for number, shapes in enumerate(shards, start=1):
        tensors, entries = {}, {}
        for name, shape in shapes.items():
            path = name.removesuffix(".weight")
            if len(shape) != 2:  # the stream's norms were folded away, so they hold a gain less 1
                is_folded = shape == (config["hidden_size"],)
                tensors[name] = mx.array(random.normal(0, 0.5 * (not is_folded), shape), dtype)
            elif path.startswith(BODY) and ".mlp." in path:
                coded, entries[path] = random_trellis(random, path, shape, number - 3)
                tensors |= coded
            else:
                is_wider = number <= 2 or (path.startswith(BODY) and random.random() < 0.5)
                tensors |= random_affine(random, path, shape, 3 + is_wider, dtype)
                entries |= {path: {"bits": 4, "group_size": 64}} if is_wider else {}
        for path, entry in entries.items():  # under mlx-lm's name too
            plan[path] = plan["language_model." + path.replace(BODY, "model")] = entry
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        mx.save_safetensors(str(folder / file), tensors, {"format": "mlx"})
        places |= dict.fromkeys(tensors, file)

    fold = {"seed": 42, "r1": True, "r2": False, "hiddenSize": len(gain), "final_gain": gain}
    whole = {"model_type": "qwen3_5", "text_config": config, "tie_word_embeddings": False}
    files = {
        "config.json": whole | {"quantization": plan, "quantization_config": plan},
        "model.safetensors.index.json": {"weight_map": places},
        "turboquant_fold.json": fold,
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    for name, data in files.items():
        (folder / name).write_text(json.dumps(data))
    Tokenizer(models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))


def write_dflash2(folder: Path, config: dict[str, Any], dtype: mx.Dtype = mx.bfloat16) -> None:
    folder.mkdir(parents=True)
    random, tensors = np.random.default_rng(1), {}
    for name, shape in dflash2_shapes(config).items():
        noise = mx.array(random.integers(-127, 128, shape, np.int8)).astype(dtype) / 127
        tensors[name] = noise * 2 / shape[1] ** 0.5 if len(shape) == 2 else 1 + noise / 4
        mx.eval(tensors[name])
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--max-tokens", type=int, default=6)
    parser.add_argument("--rows", type=int, nargs="*", default=[1, 2, 4, 8, 16])
    parser.add_argument("--dflash2-weights", default="q4")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    if not args.folder.exists():
        write_model(args.folder / "model", TEXT, [1.9375] * TEXT["hidden_size"])
        write_dflash2(args.folder / "dflash2", DFLASH2)
        release_memory()

    peak_since_last_call()
    started = perf_counter()
    target = specdec.load_target(args.folder / "model", threads=args.threads)
    print(f"{target.describe()}; {describe_hardware()}")
    print(f"Loaded in {perf_counter() - started:.0f} s. Peak: {peak_since_last_call():.0f} MB")
    print(f"A pass reads {target.network.nbytes / 1e6:.0f} MB", flush=True)
    timer = VerifyTimer(target)
    for rows in args.rows:
        print(f"{rows} rows: {1000 * min(timer(128, rows) for _ in range(2)):.0f} ms", flush=True)
    del timer

    def decode(drafter: specdec.Drafter | None) -> list[int]:
        options: dict[str, Any] = {"gate": specdec.FixedGate(3), "max_tokens": args.max_tokens}
        result = specdec.generate(target, [11, 22, 33, 44], drafter=drafter, **options)
        drafted, name = sum(r.drafted for r in result.rounds), drafter.name if drafter else "plain"
        peak = peak_since_last_call()
        print(f"{name}: {result.tokens}, {drafted} drafted. Peak: {peak:.0f} MB", flush=True)
        return list(result.tokens)

    plain = decode(None)
    for make in (MtpDrafter, lambda: DFlash2Drafter(args.folder / "dflash2", args.dflash2_weights)):
        if decode(make()) != plain:
            raise SystemExit("That output differs from plain decoding's.")
        release_memory()


if __name__ == "__main__":
    main()
