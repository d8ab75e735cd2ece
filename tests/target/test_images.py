import base64
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support.doubles import decode
from support.vision_cases import CONFIGS, oracle, random_image, write_vision_checkpoint

import specdec
from drafters import ModelDrafter, NgramDrafter, SyntheticDrafter
from specdec import FixedGate, SpecdecError, load_target
from specdec.chat import images as chat_images
from specdec.prompts import read_prompts
from specdec.runs.manifest import prompt_hash

pytestmark = pytest.mark.slow_on_stock

CAT, DOG = random_image(0), random_image(1, (24, 32))


def as_bytes(image, format="PNG", **options):
    image.save(data := io.BytesIO(), format, **options)
    return data.getvalue()


def chat(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return [{"role": "user", "content": content}]


def image(source):
    return {"type": "image", "image": source}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: write_vision_checkpoint(tmp_path_factory.mktemp(name), name) for name in CONFIGS}


@pytest.fixture(scope="module")
def smol(folders):
    return load_target(folders["idefics3"], weights="f32")


def check_against_mlx_vlm(folder, path, messages, **pictures):
    target = load_target(folder, weights="f32", kernels=path)
    text = target.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    ids, logits, answer = oracle(folder, text, 8, **pictures)
    prompt = target.encode(messages)
    assert prompt == ids
    np.testing.assert_allclose(target.logits(prompt), logits, atol=3e-3)
    drafters = [None, SyntheticDrafter(0.6), ModelDrafter(target)]
    for drafter in drafters:
        assert (
            decode(target, prompt, drafter, gate=FixedGate(3, nodes=6), max_tokens=8).tokens
            == answer
        )


@pytest.mark.parametrize("name", CONFIGS)
def test_images_among_text_give_mlx_vlms_logits_and_tokens(folders, path, name):
    messages = chat("Is", image(CAT), "like", image(DOG), "or not")
    check_against_mlx_vlm(folders[name], path, messages, images=[CAT, DOG])


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", "qwen3_5"])
def test_a_videos_frames_do_too(folders, path, name):
    frames = [random_image(seed) for seed in range(4, 8)]
    messages, video = chat({"type": "video", "video": frames}, "What"), np.stack(frames)
    check_against_mlx_vlm(folders[name], path, messages, videos=[video.transpose(0, 3, 1, 2)])


@pytest.mark.parametrize("name", ["idefics3", "qwen2_vl"])
def test_a_quantised_target_has_a_tower_of_8_bits(folders, native_path, name):
    targets = (load_target(folders[name], weights=weights) for weights in ("f32", "q4"))
    exact, rounded = (target.encode(chat(image(CAT))).media.states for target in targets)
    assert 0 < np.abs(rounded - exact).max() < 0.1 * np.std(np.array(exact))


def test_chunks_batches_and_a_prefix_cache_never_mix_images_up(folders):
    target = load_target(folders["qwen3_vl"], weights="f32")
    pictures = [image(CAT)], [image(random_image(2))], [], [image(CAT)]
    prompts = [target.encode(chat("Look at", *own, "and tell")) for own in pictures]
    alone = [decode(target, prompt).tokens for prompt in prompts]
    assert prompts[0] == prompts[1] and alone[0] != alone[1]
    requests = [specdec.Request(prompt, 24, end_tokens=[]) for prompt in prompts]
    for options in ({"prefill_chunk": 64}, {"prefill_chunk": 7, "batch_size": 1}):
        prefixes = specdec.PrefixCache(target)
        results = specdec.Engine(target, prefix_cache=prefixes, **options).generate(requests)
        assert [result.tokens for result in results] == alone
    if target.exact:
        assert results[3].cached_tokens == len(prompts[3]) - 1


def test_every_way_to_give_an_image_gives_the_same(smol, tmp_path):
    CAT.save(file := tmp_path / "a cat.png")
    url = "data:image/png;base64," + base64.b64encode(file.read_bytes()).decode()
    expected = decode(smol, chat(image(CAT), "What"), logprobs=1)
    results = [
        decode(smol, "What", images=own, logprobs=1) for own in ([file], str(file), [as_bytes(CAT)])
    ]
    results.append(
        decode(smol, chat({"type": "image_url", "image_url": {"url": url}}, "What"), logprobs=1)
    )
    results.append(
        decode(smol, chat({"type": "image"}, "What"), NgramDrafter(), images=[CAT], logprobs=1)
    )
    for result in results:
        assert result.tokens == expected.tokens
        assert result.logprobs[0] == expected.logprobs[0]
    assert decode(smol, "What", images=[DOG]).tokens != expected.tokens


def test_a_photo_is_upright_and_a_transparent_image_is_on_white():
    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    assert chat_images.Image.of(as_bytes(CAT, "JPEG", exif=exif)).open()[0].size == (24, 40)
    clear, deep = Image.new("RGBA", (2, 2)), Image.new("I;16", (2, 2), 257 * 100)
    assert [
        chat_images.Image.of(as_bytes(x)).open()[0].getpixel((0, 0)) for x in (clear, deep)
    ] == [
        (255,) * 3,
        (100,) * 3,
    ]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (as_bytes(CAT)[:300], "damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "no image"),
        (as_bytes(Image.new("1", (9000, 9000))), "over 50,000,000 pixels"),
        (as_bytes(Image.new("1", (20000, 10000))), "over 50,000,000 pixels"),
        ("absent.png", "no image file"),
        ("https://example.com/cat.png", "never fetched"),
        ("data:image/png;base64,a", "data URL is damaged"),
        (7, "must be a file's path"),
        ([CAT] * 65, "over 64 images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_gets_one_line(smol, given, cause):
    with pytest.raises(SpecdecError, match=cause) as error:
        decode(smol, "What", images=given)
    assert "\n" not in str(error.value)


def test_a_model_that_would_not_see_them_refuses(target, smol):
    with pytest.raises(SpecdecError, match="takes no images"):
        decode(target, "What", images=[CAT])
    with pytest.raises(SpecdecError, match="takes no videos"):
        smol.encode(chat({"type": "video", "video": [CAT, CAT]}))


def test_prompt_files_find_images_beside_them(smol, tmp_path):
    CAT.save(tmp_path / "cat.png")
    rows = [
        {"prompt": "What", "image": "cat.png"},
        {"messages": chat(image("cat.png"), "What")},
        {"messages": chat({"type": "image"}, "What"), "images": ["cat.png"]},
        {"conversations": [{"from": "human", "value": "<image>\nWhat"}], "image": "cat.png"},
    ]
    (file := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "prompts.csv").write_text("prompt,image\nWhat,cat.png\n")
    found = read_prompts(file) + read_prompts(tmp_path / "prompts.csv")
    expected, before = decode(smol, "What", images=[CAT]).tokens, prompt_hash(found)
    assert [decode(smol, own.prompt()).tokens for own in found] == [expected] * 5
    DOG.save(tmp_path / "cat.png")
    assert prompt_hash(read_prompts(file) + read_prompts(tmp_path / "prompts.csv")) != before


def test_the_commands(cli, smol, tmp_path):
    CAT.save(tmp_path / "my cat, 1.png")
    words = [f"target.path={smol.name}", "target.weights=f32", "max_tokens=9", "drafter=ngram"]
    done = cli("generate", *words, "prompt=What", "image=my cat, 1.png", "output_dir=a")
    assert done.out == specdec.generate(smol, "What", images=[CAT], max_tokens=9).text + "\n"
    (tmp_path / "p.jsonl").write_text(
        json.dumps({"turns": ["What", "Why"], "image": "my cat, 1.png"})
    )
    for command in ("run", "trace"):
        assert cli(command, *words, "data.path=p.jsonl", f"output_dir={command}").status == 0
    assert specdec.load_runs("run").runs.identical.item() == 1
    assert "prompts of text" in cli("train", *words[:2], "drafter=mtp", "data.path=p.jsonl").err


@pytest.mark.parametrize("name", ["idefics3", "qwen2_vl"])
def test_a_chat_keeps_its_prefix_across_a_new_image_but_not_a_changed_one(folders, name):
    target = load_target(folders[name], weights="f32")
    prefixes, text, other = specdec.PrefixCache(target), "look " * 55, random_image(2)
    decode(target, chat(image(CAT), text), prefix_cache=prefixes, max_tokens=1)
    for first, is_reused in ((CAT, True), (other, False)):
        prompt = target.encode(chat(image(first), text, image(DOG)))
        warm = decode(target, prompt, prefix_cache=prefixes, max_tokens=4)
        assert (warm.cached_tokens >= 256) == is_reused
        assert warm.tokens == decode(target, prompt, max_tokens=4).tokens


def test_images_that_fill_the_context_are_refused_before_all_are_read(smol):
    with pytest.raises(SpecdecError, match="32 tokens of images or more"):
        replace(smol, context_length=20).encode(chat(image(CAT), image(DOG), image(b"damaged")))
