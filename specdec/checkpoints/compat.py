"""Opens a model with mlx-lm, across the gaps between what transformers saves and what it reads."""

import copy
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import utils
from mlx_lm.models import gpt2, llama

from specdec.checkpoints.architecture import Architecture
from specdec.checkpoints.experts import unfuse_experts
from specdec.checkpoints.patch import patch_model
from specdec.errors import SpecdecError

Tensors = dict[str, mx.array]

HEAD = re.compile(r"(.*\.)?lm_head(\.coded)?\.weight")
EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|embeddings|embed_in)(\.coded)?\.weight")
# Fields that the tensors or the tokenizer decide, so that no default is needed.
NOT_FILLED = re.compile(r"_size$|_dim$|_rank$|^first_k_dense|^tie_word|token_id")
ALSO_FILLED = re.compile(r"softcapping$|multipliers$")  # their defaults are null, or lists
# mlx-lm's key for the period of the layers with full attention, in place of `layer_types`.
PERIODS = {
    **dict.fromkeys(("gemma3_text", "cohere2"), "sliding_window_pattern"),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), "full_attention_interval"),
}


def load_model(
    folder: Path,
    files: list[Path],
    tensors: Tensors,
    architecture: Architecture,
    expand: Callable[[Tensors], Tensors] = dict,
) -> tuple[nn.Module, dict[str, Any]]:
    """The model that the config describes, on `expand(tensors)`, and its `quantization` if any."""
    has_untied_head = _has_untied_head(tensors, architecture)
    config = _for_mlx_lm(architecture, has_untied_head)
    _check_nothing_is_dropped(tensors, architecture)
    if config.get("model_type") in ("minicpm", "minicpm3"):  # mlx-lm scales only an untied head
        config["tie_word_embeddings"] = False
        if not any(map(HEAD.fullmatch, tensors)):
            tensors |= {k.replace("model.embed_tokens", "lm_head"): w for k, w in tensors.items()}
    classes: Any = OUR_CLASSES.get(config.get("model_type")) or utils._get_classes(config)

    def make(args: Any) -> nn.Module:
        model = classes[0](args)
        sanitize = getattr(model, "sanitize", dict)
        # This replaces the method on this instance alone.
        model.sanitize = lambda _: unfuse_experts(model, sanitize(expand(dict(tensors))))
        return model

    # mlx-lm reads every model*.safetensors, and takes the folder's name for a pattern too. So it
    # is shown a folder with the configs and one file, whose tensors `make` replaces.
    with tempfile.TemporaryDirectory() as view:
        for name in ("config.json", "hf_quant_config.json"):
            Path(view, name).symlink_to(folder.absolute() / name)
        Path(view, "model.safetensors").symlink_to(files[0].absolute())
        model, loaded = utils.load_model(
            Path(view),
            lazy=True,
            model_config=config,
            get_model_classes=lambda config: (cast(Any, make), classes[1]),
        )
    del vars(model)["sanitize"]
    tensors.clear()  # a model's modules are freed one by one, so nothing else may hold them
    if has_untied_head and not any(path.endswith("lm_head") for path, _ in model.named_modules()):
        raise SpecdecError(
            f"{architecture.name} stores a head that is not its embedding, but mlx-lm always ties "
            "the two in this architecture. Remove lm_head from the weights if it is stale."
        )
    patch_model(model, architecture)
    return model, {key: loaded[key] for key in ("quantization",) if key in loaded}


class PrefixedGPT2(gpt2.Model):
    """transformers saves GPT-2's tensors under `transformer.`."""

    def sanitize(self, weights: dict[str, Any]) -> dict[str, Any]:
        unused = ("lm_head.weight", ".attn.masked_bias")  # a tied copy, and a constant
        used = {name: w for name, w in weights.items() if not name.endswith(unused)}
        return super().sanitize({name.removeprefix("transformer."): w for name, w in used.items()})


class Idefics3(nn.Module):
    """SmolVLM's Llama, under the names that transformers or mlx-vlm gives its tensors."""

    def __init__(self, args: llama.ModelArgs) -> None:
        super().__init__()
        self.language_model = llama.Model(args)

    @property
    def layers(self) -> list[nn.Module]:
        return self.language_model.layers

    def __call__(self, inputs: mx.array, cache: Any = None) -> mx.array:
        return self.language_model(inputs, cache)

    def sanitize(self, weights: Tensors) -> Tensors:
        body = r"^(model\.text_model|language_model(\.model)?)\.(?!lm_head)"
        renamed = {
            re.sub(body, "model.", k).removeprefix("language_model."): w for k, w in weights.items()
        }
        text = {k: w for k, w in renamed.items() if not re.search("vision_model|connector", k)}
        return {f"language_model.{k}": w for k, w in self.language_model.sanitize(text).items()}

    @staticmethod
    def from_dict(config: dict[str, Any]) -> llama.ModelArgs:
        return llama.ModelArgs.from_dict({"model_type": "llama"} | config["text_config"])


# A model and what reads its config, where mlx-lm has none that loads the published files.
OUR_CLASSES: dict[Any, tuple[type, type]] = {
    "gpt2": (PrefixedGPT2, gpt2.ModelArgs),
    **dict.fromkeys(("idefics3", "smolvlm"), (Idefics3, Idefics3)),
}


def _check_nothing_is_dropped(tensors: Tensors, architecture: Architecture) -> None:
    if architecture.kind != "ernie4_5_moe":
        return
    for name in tensors:
        if "e_score_correction_bias" in name and mx.any(tensors[name]):
            raise SpecdecError(
                f"mlx-lm would drop {name} of {architecture.name}, and so choose other experts. "
                "Choose another model."
            )


def _has_untied_head(tensors: Tensors, architecture: Architecture) -> bool:
    """As in transformers, a stored head that differs from the embedding is never tied to it."""
    heads = [tensor for name, tensor in tensors.items() if HEAD.fullmatch(name)]
    tables = [tensor for name, tensor in tensors.items() if EMBEDDING.fullmatch(name)]
    if not (heads and tables):
        return False
    if architecture.written.get("tie_word_embeddings") is False:
        return True
    return not any(mx.array_equal(heads[0], table) for table in tables)


def _for_mlx_lm(architecture: Architecture, has_untied_head: bool) -> dict[str, Any]:
    """The config with transformers' defaults, which are not always mlx-lm's, in older spellings."""
    settings, kind, config = architecture.settings, architecture.kind, architecture.config
    defaults = {
        field: settings.get(field)
        for field in architecture.fields
        if not NOT_FILLED.search(field)
        and (isinstance(settings.get(field), int | float | str) or ALSO_FILLED.search(field))
    }
    text = defaults | architecture.aliases | architecture.written | _older_rope_keys(architecture)
    if has_untied_head:
        text["tie_word_embeddings"] = False
    elif "tie_word_embeddings" in config:
        text.setdefault("tie_word_embeddings", config["tie_word_embeddings"])
    types = settings.get("layer_types") or []
    if kind in ("llama", "mistral"):
        text["layer_types"] = None  # mlx-lm needs a full layer, so `patch_model` sets the windows
    elif types and set(types) <= {"sliding_attention", "full_attention"}:
        text["layer_types"] = types
    if kind in PERIODS and types:
        text[PERIODS[kind]] = [*types, "full_attention"].index("full_attention") + 1
    if kind in ("gemma4_text", "gemma4_unified_text"):
        text = _global_heads(text) | text
    if kind == "gpt2":
        text["n_ctx"] = text["n_positions"]
    if not config.get("text_config"):
        return copy.deepcopy(text)
    outer = {key: text[key] for key in ("vocab_size", "tie_word_embeddings") if key in text}
    return copy.deepcopy(config | outer | {"text_config": text})


def _global_heads(config: dict[str, Any]) -> dict[str, Any]:
    """Gemma 4's full layers have heads of their own, which transformers lists layer by layer."""
    names = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    first: dict[str, Any] = next(iter((config.get("per_layer_config") or {}).values()), {})
    return {names[key]: value for key, value in first.items() if key in names}


def _older_rope_keys(architecture: Architecture) -> dict[str, Any]:
    """Most of mlx-lm's models would miss RoPE's settings under `rope_parameters`."""
    rope = architecture.rope("full_attention")
    if "rope_theta" not in rope:
        return {}
    written, every = architecture.written, architecture.settings["rope_parameters"]
    older = {"rope_theta": rope["rope_theta"], "rope_scaling": written.get("rope_scaling")}
    if rope["rope_type"] != "default":
        older["rope_scaling"] = rope | {"type": rope["rope_type"]}
    if every is not rope or architecture.kind is None:
        # With a section for each type of layer, or in an architecture that transformers lacks,
        # an older key may mean something else. So those that are written stay.
        older |= {key: written[key] for key in older if written.get(key) is not None}
    elif "partial_rotary_factor" in rope:
        older["partial_rotary_factor"] = older["rotary_pct"] = rope["partial_rotary_factor"]
    if architecture.kind == "gpt_neox":
        older["rotary_emb_base"] = rope["rope_theta"]
    return older | ({"rope_parameters": every} if architecture.kind else {})
