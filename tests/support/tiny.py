"""Tiny random checkpoints, in the layout of published ones, and stock mlx-lm as their oracle."""

import json

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm import utils as mlx_lm_utils
from mlx_lm.models import gpt2
from mlx_lm.models.cache import make_prompt_cache
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
LETTERS = "Ġ:abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ012345678"  # Ġ is the space

LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "vocab_size": 64,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}


def write_tokenizer(folder, letters=LETTERS, chat_template=CHAT_TEMPLATE):
    """A token a character, after the end token. `letters=None` gives all 256 bytes."""
    letters = letters or sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(["</s>", *letters])}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | {"chat_template": chat_template})
    )


def random_weights(config, seed):
    """Every tensor is random, norm gains too: a default of ones would hide a missing norm."""
    model_class, args_class = mlx_lm_utils._get_classes(config)
    model = model_class(args_class.from_dict(json.loads(json.dumps(config))))
    rng, weights = np.random.default_rng(seed), {}
    for name, value in tree_flatten(model.parameters()):
        if not mx.issubdtype(value.dtype, mx.floating):
            weights[name] = value
        elif value.ndim > 1:
            inputs = value.shape[-1] if value.shape[-1] > 1 else value.shape[-2]
            weights[name] = mx.array(rng.normal(0, 1.5 / inputs**0.5, value.shape), mx.float32)
        else:
            centre = 0 if name.endswith("bias") else -2 if name.endswith("A_log") else 1
            weights[name] = mx.array(rng.normal(centre, 0.2, value.shape), mx.float32)
    return weights


def as_published(model_type, weights):
    """From mlx-lm's names and conventions to those of the files on the hub."""
    if model_type == "gpt2":
        return {
            name.replace("model.", "transformer."): mx.contiguous(w.T) if ".c_" in name else w
            for name, w in weights.items()
        }
    if model_type not in ("qwen3_5", "gemma4"):
        return weights
    extra = {"qwen3_5": ["model.visual.merger.weight", "mtp.fc.weight"]}
    published = dict.fromkeys(extra.get(model_type, ["model.vision_tower.weight"]), mx.ones(3))
    for name, w in weights.items():
        if model_type == "qwen3_5" and "conv1d" in name:
            w = mx.contiguous(w.swapaxes(1, 2))
        elif model_type == "qwen3_5" and "norm" in name and "linear_attn" not in name:
            w = w - 1
        name = name.replace("language_model.model.", "model.language_model.")
        published[
            name.replace("language_model.lm_head", "lm_head") if model_type == "qwen3_5" else name
        ] = w
    return published


def write_checkpoint(folder, base=LLAMA, *, seed=0, noise=0.0, dtype=mx.float32, **changes):
    """`noise` gives a relative of the model with that seed, which agrees with it now and then."""
    folder.mkdir(parents=True, exist_ok=True)
    config = base | changes
    weights = random_weights(config, seed)
    if noise:
        other = random_weights(config, seed + 1)
        weights = {name: (1 - noise) * w + noise * other[name] for name, w in weights.items()}
    floats = {k: w.astype(dtype) for k, w in weights.items() if w.dtype == mx.float32}
    mx.save_safetensors(
        str(folder / "model.safetensors"), as_published(config["model_type"], weights | floats)
    )
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def oracle_model(folder):
    if json.loads((folder / "config.json").read_text())["model_type"] != "gpt2":
        return mlx_lm_utils.load_model(folder)[0]
    model = gpt2.Model(gpt2.ModelArgs.from_dict(mlx_lm_utils.load_config(folder)))
    weights = mx.load(str(folder / "model.safetensors"))
    weights = {name.removeprefix("transformer."): w for name, w in weights.items()}
    return model.load_weights(list(model.sanitize(weights).items()))


def oracle_logits(folder, tokens):
    return logits_on_cpu(oracle_model(folder), tokens)


def logits_on_cpu(model, tokens):
    """On a GPU, an oracle would share any fault of MLX's kernels there."""
    with mx.stream(mx.cpu):
        return np.array(model(mx.array([tokens]))[0].astype(mx.float32))


def oracle_greedy(folder, prompt, count):
    """Stock mlx-lm, a token at a time, with no end token."""
    model = oracle_model(folder)
    cache, tokens, feed = make_prompt_cache(model), [], list(prompt)
    for _ in range(count):
        feed = [model(mx.array([feed]), cache=cache)[0, -1].argmax().item()]
        tokens += feed
    return tokens


def random_tokens(count, seed=0, vocab_size=64):
    return np.random.default_rng(seed).integers(1, vocab_size, count).tolist()
