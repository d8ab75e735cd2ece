"""Reads the configs of z-lab, SpecForge, speculators and DeepSpec into one form."""

from dataclasses import dataclass

from drafters.published import check_kind, read_windows
from drafters.trained import settings_of
from specdec import Target
from specdec.learned import LayerSpec, Settings, Weights

# Any other key of `dflash_config` could change the maths in a way that would pass unnoticed.
KNOWN_KEYS = {
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers", "causal"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
    *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
    *("projector_type", "markov_rank", "markov_head_type", "num_anchors", "sample_from_anchor"),
    *("enable_confidence_head", "confidence_head_with_markov", "confidence_head_alpha"),
    *("attention_mode", "shift_label", "rope_is_neox_style", "is_neox_style"),
    *("emb_dim", "gru_hidden_dim", "pure_draft_prefix_len"),
}
MUST_BE_OFF = {"attention_sink_bias", "use_swa"}
VLLM_TAPS = "eagle_aux_hidden_state_layer_ids"  # the layers that the states enter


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
        config.choice("projector_type", ["dspark", "domino"], "dspark")
        config.choice("attention_mode", ["gqa"], "gqa")
        for key, value in config.get("dflash_config", {}).items():
            if key not in KNOWN_KEYS and (value if key in MUST_BE_OFF else value is not None):
                raise config.error(f"has the unknown setting {key!r}", "It cannot be loaded yet.")
        if "Gemma4DSparkModel" in str(config.get("architectures")):
            raise config.error("has Gemma layers", "Only drafters with Qwen3's can be loaded.")

        windows, target = read_windows(config), weights.target
        is_speculators = bool(config.get("speculators_model_type"))
        size = config.integer("block_size", 8 if is_speculators else 16, low=2, high=256)
        if any(0 < window < size for window in windows):
            raise config.error("has a sliding window that is shorter than its block")
        if is_speculators:
            taps = [i - 1 for i in config.items("aux_hidden_state_layer_ids", int)]
            sliding_looks_ahead = config.flag("sliding_window_non_causal", kind == "dflash2")
            ahead = [sliding_looks_ahead or not window for window in windows]
            config.require(is_causal=not any(ahead))  # only vLLM reads it
        else:
            entered = config.items(
                VLLM_TAPS, int, [i + 1 for i in default_taps(target.depth, len(windows))]
            )
            taps = config.items("target_layer_ids", int, [i - 1 for i in entered])
            causal = [config.flag("dflash_query_causal", w > 0) for w in windows]  # mlx-vlm's key
            ahead = [not config.flag("is_causal", config.flag("causal", c)) for c in causal]
        shifted = _samples_from_anchor(config, kind, size)
        # Other spellings of the same settings, which vLLM or SGLang would prefer.
        config.require(
            **{VLLM_TAPS: [tap + 1 for tap in taps]},
            dspark_bonus_anchor=not shifted,
            dspark_block_size=size,
            dspark_target_layer_ids=taps,
            dspark_noise_token_id=config.get("mask_token_id"),
            dspark_markov_rank=config.get("markov_rank", 256),
            dspark_markov_head_type=config.get("markov_head_type", "vanilla"),
        )
        if config.flag("shift_label", shifted) != shifted:
            raise config.error("has a shift_label that its kind lacks", "It cannot be loaded yet.")
        _check_partial_rope(config, target)
        spec = LayerSpec.read(weights, config, head_norms=True, rotated=None)
        return cls(
            config,
            list(map(spec.with_window, windows, ahead)),
            taps,
            size,
            config.integer("mask_token_id", low=0, high=target.vocab_size - 1),
            first_slot=0 if shifted else 1,
        )


def _samples_from_anchor(config: Settings, kind: str, size: int) -> bool:
    """Whether slot 0 drafts a token. An older speculators config lacks the key: if it lists
    `size - 1` speculative tokens, its slot 0 was never trained."""
    methods = config.within("speculators_config").items("proposal_methods", dict, [{}])
    usual = kind == "dspark" and methods[0].get("speculative_tokens") != size - 1
    usual = config.flag("shift_label") if kind == "domino" else usual
    return config.flag("sample_from_anchor", not config.flag("dspark_bonus_anchor", not usual))


def _check_partial_rope(config: Settings, target: Target) -> None:
    """z-lab's code rotates the whole head even if the config copies the target's
    `partial_rotary_factor`. vLLM and SGLang obey the factor, so any other value is ambiguous."""
    rope, inherited = config.rope_section(), settings_of(target).rope_section()
    share = rope.number("partial_rotary_factor", 1.0)
    if share not in (1, inherited.get("partial_rotary_factor")) and rope.get("rope_dim") is None:
        raise config.error(
            f"has partial_rotary_factor={share}, which engines read differently",
            "Give the dimensions that turn as rope_dim.",
        )


def default_taps(depth: int, count: int) -> list[int]:
    if count == 1:
        return [depth // 2]
    return [round(1 + i * (depth - 4) / (count - 1)) for i in range(count)]
