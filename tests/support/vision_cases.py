"""Tiny random vision models in the published layouts, with mlx-vlm as their oracle."""

import json

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from PIL import Image
from support.architectures import QWEN3, QWEN3_5_TEXT
from support.tiny import LETTERS, LLAMA, write_tokenizer
from tokenizers import Tokenizer

SPECIAL = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
SPECIAL += ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
IDS = {token: 1 + len(LETTERS) + i for i, token in enumerate(SPECIAL)}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}MARKER{% endif %}"
    "{% endfor %} {% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
QWEN_MARKER = (
    "<|vision_start|><|{{ 'image' if part.type == 'image' else 'video' }}_pad|><|vision_end|>"
)
SIZE = {"vocab_size": 96}
QWEN = SIZE | {
    "image_token_id": IDS["<|image_pad|>"],
    "video_token_id": IDS["<|video_pad|>"],
    "vision_start_token_id": IDS["<|vision_start|>"],
    "vision_end_token_id": IDS["<|vision_end|>"],
    "tie_word_embeddings": False,
}
PATCHES = {"patch_size": 4, "temporal_patch_size": 2}
TOWER = PATCHES | {"depth": 2, "num_heads": 2, "spatial_merge_size": 2, "in_channels": 3}
NEWER_TOWER = TOWER | {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64}
QWEN2 = QWEN | LLAMA | SIZE | {"rope_theta": 100.0}
QWEN2["rope_scaling"] = {"type": "mrope", "mrope_section": [2, 3, 3]}
INTERLEAVED = {"rope_type": "default", "mrope_interleaved": True}
CONFIGS = {
    "idefics3": SIZE
    | {
        "image_token_id": IDS["<image>"],
        "scale_factor": 2,
        "text_config": LLAMA | SIZE | {"rope_theta": 1e4},
        "vision_config": {
            "model_type": "idefics3",
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 4,
        },
    },
    "qwen2_vl": QWEN2 | {"vision_config": TOWER | {"embed_dim": 32, "hidden_size": 64}},
    "qwen2_5_vl": QWEN2
    | {"vision_config": NEWER_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}},
    "qwen3_vl": QWEN
    | {
        "text_config": QWEN3
        | SIZE
        | {"model_type": "qwen3_vl_text", "rope_theta": 100.0}
        | {"rope_scaling": INTERLEAVED | {"mrope_section": [6, 5, 5]}},
        "vision_config": NEWER_TOWER
        | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    },
    "qwen3_5": QWEN
    | {
        "text_config": QWEN3_5_TEXT
        | SIZE
        | {
            "rope_parameters": INTERLEAVED
            | {"rope_theta": 100.0, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
        },
        "vision_config": NEWER_TOWER
        | {"num_position_embeddings": 16, "deepstack_visual_indexes": []},
    },
}


def random_image(seed, size=(40, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def write_vision_checkpoint(folder, name):
    from mlx_vlm import utils

    config = CONFIGS[name] | {"model_type": name}
    config["vision_config"] = {"model_type": name} | config["vision_config"]
    (folder / "config.json").write_text(json.dumps(config))
    module, _ = utils.get_model_and_args(config)
    given = json.loads(json.dumps({"text_config": {}} | config))
    sizes = utils.update_module_configs(
        module.ModelConfig.from_dict(given), module, given, ["text", "vision"]
    )
    rng, tensors = np.random.default_rng(0), {}
    for key, x in tree_flatten(module.Model(sizes).parameters()):
        centre = 0 if x.ndim > 1 or key.endswith("bias") else -2 if key.endswith("A_log") else 1
        spread = 1.5 * np.prod(x.shape[1:]) ** -0.5 if x.ndim > 1 else 0.2
        tensors[key] = mx.array(rng.normal(centre, spread, x.shape), mx.float32)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "mlx"})

    is_qwen = name != "idefics3"
    write_tokenizer(
        folder, chat_template=TEMPLATE.replace("MARKER", QWEN_MARKER if is_qwen else "<image>")
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    if is_qwen:
        images = PATCHES | {"merge_size": 2, "min_pixels": 64, "max_pixels": 4096}
        (folder / "video_preprocessor_config.json").write_text(json.dumps(images))
    else:
        images = {"image_processor_type": "Idefics3ImageProcessor", "do_image_splitting": False}
        images |= {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 16}))
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return folder


def oracle(folder, text, steps, **pictures):
    """The prompt's ids, its logits, and a greedy answer, each from a whole pass in mlx-vlm."""
    from mlx_vlm import utils

    model = utils.load_model(folder)
    processor = utils.load_processor(folder, False, trust_remote_code=False)
    inputs = dict(processor(text=[text], add_special_tokens=False, **pictures))
    ids = np.asarray(inputs.pop("input_ids"))[0].tolist()
    rest = {k: mx.array(v) for k, v in inputs.items() if isinstance(v, np.ndarray | mx.array)}
    rest.pop("attention_mask")
    answer = []
    for _ in range(steps):
        tokens = mx.array([ids + answer])
        found = {
            k: v
            for k, v in model.get_input_embeddings(tokens, **rest).to_dict().items()
            if v is not None
        }
        logits = model.language_model(tokens, **found).logits[0]
        answer.append(int(logits[-1].argmax()))
    return ids, logits[: len(ids)], answer
