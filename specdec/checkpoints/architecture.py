"""What a config.json means. transformers defines that, so its config classes read it."""

import copy
import dataclasses
import re
from collections.abc import Callable
from typing import Any

import transformers
from mlx_lm.utils import MODEL_REMAPPING

from specdec.errors import SpecdecError, first_line

GRAPH = "specdec_graph"  # the section of config.json that marks an exported graph
CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
NO_CONTEXT_LIMIT = 1 << 24
ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function")

# Fields that an implementation may leave unread. Any other is taken to change the maths.
MAY_GO_UNREAD = re.compile(
    # Only training, another head or a choice of kernels reads these.
    r"drop|init|loss|jitter|pretraining|rescale_prenorm|^time_step_(min|max|floor|scale)$"
    r"|^linear_(a_log|dt)_|token_id|^output_|^summary_|mtp|nextn|logits_to_keep|is_decoder"
    r"|use_cache|fp32|upcast|dtype|use_mamba|associative_scan|overlap"
    # These decide which tensors there are and their shapes, which loading checks.
    r"|bias$|_size$|_dim$|_rank$|_width$|expand$|^n(um)?_|^mlp_layer_types$|^moe_layers$"
    r"|^first_k_dense"
    # These are checked by their effect on the model.
    r"|^rope_parameters$|window|^layer_types$|^global_attn_every|^tie_word|^max_(position|seq)"
)


class Architecture:
    """The text model's settings, with transformers' defaults and in its newest spelling."""

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self.name, self.config = name, config
        try:
            self.written: dict[str, Any] = dict(config.get("text_config") or config)
            inner, outer = self.written.get("model_type"), config.get("model_type")
            self._class = _config_class(inner) or _config_class(outer)
            self.settings = self._resolve(self.written)
            self.context_length = self._context_length()
        except ImportError as error:
            cause = first_line(error.__cause__ or error)
            raise SpecdecError(f"transformers is broken ({cause}). Install it again.") from error
        except Exception as error:  # transformers' checks raise many kinds
            raise SpecdecError(
                f"The config.json of {name} is not valid ({first_line(error)}). Correct it."
            ) from error
        fields = dataclasses.fields(self._class) if self._class else ()
        common = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
        self.fields = [field.name for field in fields if field.name not in common]

    @property
    def kind(self) -> str | None:
        """transformers' name for the text model, if it knows the architecture."""
        return self._class and self._class.model_type

    @property
    def activation_key(self) -> str | None:
        return next((key for key in ACTIVATION_KEYS if key in self.fields), None)

    @property
    def aliases(self) -> dict[str, Any]:
        """Settings under their other names. transformers reads both, and saves only one."""
        names = getattr(self._class, "attribute_map", {})
        return {k: self.written[name] for k, name in names.items() if name in self.written}

    def default(self, field: str) -> Any:
        return getattr(self._class, field, None)

    def rope(self, layer_type: str | None) -> dict[str, Any]:
        """The RoPE settings of that type of layer, if it has any."""
        rope = self.settings.get("rope_parameters") or {}
        is_nested = any(isinstance(section, dict) for section in rope.values())
        return (rope.get(layer_type) or {}) if is_nested else rope

    def layer_type(self, layer: int) -> str | None:
        """Returns None if the config does not say."""
        if types := self.settings.get("layer_types"):
            return str(types[layer]) if layer < len(types) else None
        if "sliding_window" not in self.fields:
            return None
        return "sliding_attention" if self.settings["sliding_window"] else "full_attention"

    def unusual(self, is_read: Callable[[str], bool]) -> list[str]:
        """The fields that mlx-lm ignores, and that the config sets to other than their default."""
        unread = [
            field
            for field in self.fields
            if field in self.written and not is_read(field) and not MAY_GO_UNREAD.search(field)
        ]
        usual = self._resolve({k: v for k, v in self.written.items() if k not in unread})
        return [field for field in unread if self.settings.get(field) != usual.get(field)]

    def refusal(self, field: str, value: object = None) -> SpecdecError:
        value = self.settings.get(field) if value is None else value
        return SpecdecError(
            f"The config.json of {self.name} has {field}={repr(value)[:60]}, which specdec cannot "
            f"compute for {self.config.get('model_type')} models. Choose another model, or correct "
            "the field if it is a mistake."
        )

    def _resolve(self, written: dict[str, Any]) -> dict[str, Any]:
        given = copy.deepcopy(written)
        rope, scaling = given.get("rope_parameters") or {}, given.get("rope_scaling")
        if scaling and "rope_theta" in rope:
            # A block that was added to a newer config. transformers would lose the base.
            kept = {k: rope[k] for k in ("rope_theta", "partial_rotary_factor") if k in rope}
            given["rope_scaling"] = kept | scaling
        if self._class is None:
            rope = given.get("rope_scaling") or rope
            older = ("rope_theta", "original_max_position_embeddings")
            rope = {key: given[key] for key in older if key in given} | rope
            return given | {"rope_parameters": {"rope_type": rope.get("type", "default")} | rope}
        for key in ("model_type", "quantization_config", "auto_map"):
            given.pop(key, None)
        if not scaling:
            given.pop("rope_scaling", None)
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            return dict(vars(self._class(**given)))
        finally:
            transformers.logging.set_verbosity(verbosity)

    def _context_length(self) -> int:
        stated = [section.get(k) for k in CONTEXT_KEYS for section in (self.config, self.written)]
        held = self.config.get(GRAPH, {}).get("context")  # an export may hold fewer
        length = next(filter(None, [held, *stated]), NO_CONTEXT_LIMIT)
        if type(length) is not int or length < 1:
            raise ValueError(f"its context of {length!r} tokens is no whole number above 0")
        rope = {} if held else self.rope("full_attention")
        if rope.get("rope_type") == "dynamic":  # its frequencies change past this length
            return int(self.settings.get("max_position_embeddings") or length)
        if rope.get("rope_type") == "yarn":
            original = rope.get("original_max_position_embeddings", 0)
            return max(length, int(original * (rope.get("factor") or 1)))
        return length


def _config_class(model_type: str | None) -> Any:
    """Finds only transformers' own classes, so a checkpoint's code is never run."""
    for name in (model_type, MODEL_REMAPPING.get(model_type or "")):
        if name and name in transformers.CONFIG_MAPPING:
            found = transformers.CONFIG_MAPPING[name]
            return type(found().get_text_config()) if "text_config" in found.sub_configs else found
    return None
