"""Reads the configs of z-lab, SpecForge, speculators and DeepSpec into one form."""

from dataclasses import dataclass

from drafters.published import check_kind, read_windows
from specdec.learned import LayerSpec, Settings, Weights

# Any other key of `dflash_config` could change the maths in a way that would pass unnoticed.
KNOWN_KEYS = {
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers", "causal"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
    *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
    *("projector_type", "markov_rank", "markov_head_type", "num_anchors", "sample_from_anchor"),
    *("enable_confidence_head", "confidence_head_with_markov", "confidence_head_alpha"),
    *("attention_mode", "shift_label"),
}
MUST_BE_OFF = {"attention_sink_bias", "use_swa"}


@dataclass(frozen=True)
class BlockConfig:
    settings: Settings
    layers: list[LayerSpec]
    taps: list[int]
    block_size: int  # with the anchor
    mask_token: int
    # The slot that gives the first draft token. Slot j predicts its own position if this is 1, and
    # the next one if it is 0.
    first_slot: int

    @property
    def is_causal(self) -> bool:
        """If so, a block that is cut short gives the same first slots."""
        return not any(spec.attention.bidirectional for spec in self.layers)

    @classmethod
    def read(cls, weights: Weights, kind: str) -> "BlockConfig":
        config = weights.config.within("dflash_config", "transformer_layer_config")
        check_kind(config, kind)
        config.choice("projector_type", ["dspark"], "dspark")
        config.choice("attention_mode", ["gqa"], "gqa")
        for key, value in config.get("dflash_config", {}).items():
            if key not in KNOWN_KEYS and (value if key in MUST_BE_OFF else value is not None):
                raise config.error(f"has the unknown setting {key!r}", "It cannot be loaded yet.")
        if "Gemma4DSparkModel" in str(config.get("architectures")):
            raise config.error("has Gemma layers", "Only drafters with Qwen3's can be loaded.")

        windows, target = read_windows(config), weights.target
        size = config.integer("block_size", 16, low=2, high=256)
        if any(0 < window < size for window in windows):
            raise config.error("has a sliding window that is shorter than its block")
        if config.get("speculators_model_type"):
            taps = [i - 1 for i in config.items("aux_hidden_state_layer_ids", int)]
            sliding_looks_ahead = config.flag("sliding_window_non_causal", kind == "dflash2")
            ahead = [sliding_looks_ahead or not window for window in windows]
        else:
            taps = config.items("target_layer_ids", int, default_taps(target.depth, len(windows)))
            ahead = [not config.flag("is_causal", config.flag("causal", w > 0)) for w in windows]
        shifted = config.flag("sample_from_anchor", kind == "dspark")
        if config.flag("shift_label", shifted) != shifted:
            raise config.error("has a shift_label that its kind lacks", "It cannot be loaded yet.")
        # RoPE turns the whole head, even where the config inherits a target's partial one.
        spec = LayerSpec.read(weights, config, head_norms=True, rotated=None)
        return cls(
            config,
            list(map(spec.with_window, windows, ahead)),
            taps,
            size,
            config.integer("mask_token_id", low=0, high=target.vocab_size - 1),
            first_slot=0 if shifted else 1,
        )


def default_taps(depth: int, count: int) -> list[int]:
    if count == 1:
        return [depth // 2]
    return [round(1 + i * (depth - 4) / (count - 1)) for i in range(count)]
