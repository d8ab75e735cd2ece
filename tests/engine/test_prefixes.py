"""A prompt that starts from a stored cache gets the tokens of a cold start."""

import numpy as np
import pytest
from support.architectures import GENERIC, TUNED
from support.doubles import decode, spy_on_passes
from support.tiny import LLAMA, random_tokens, write_checkpoint

import specdec
from drafters import ModelDrafter, SyntheticDrafter
from specdec import PrefixCache, Rows, SpecdecError

pytestmark = pytest.mark.slow_on_stock

PROMPT = random_tokens(300)
KINDS = {
    "pages": (LLAMA, {}),
    "4-bit pages": (TUNED["qwen3"], {"kv_bits": 4}),
    "window and shared": (TUNED["gemma4"], {}),
    "recurrent": (TUNED["qwen3_5"], {}),
    "generic pages": (GENERIC["olmo2"], {}),
    "generic window": (GENERIC["cohere2"], {}),
    "generic recurrent": (GENERIC["lfm2"], {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_cache_kind_is_reused_and_changes_no_token(kind, path, tmp_path):
    config, options = KINDS[kind]
    folder = write_checkpoint(tmp_path, config)
    target = specdec.load_target(folder, weights="f32", kernels=path, **options)
    prefixes, sampled = PrefixCache(target), {"temperature": 1.0, "max_tokens": 8}
    first = decode(target, PROMPT, SyntheticDrafter(0.6), prefix_cache=prefixes, **sampled)
    prompts = {
        "next turn": [*PROMPT, *first.tokens, 1, 2],
        "the same": PROMPT,
        "edited": [*PROMPT[:280], 0, 0],
        "other": [0, *PROMPT],
    }
    reused = {}
    for name, prompt in prompts.items():
        warm = decode(target, prompt, prefix_cache=prefixes, **sampled)
        assert warm.tokens == decode(target, prompt, **sampled).tokens
        reused[name] = warm.cached_tokens
    if not target.exact:
        expected = [256, 256, 256, 0]
    else:
        expected = [307, 299, 280, 0] if "pages" in kind else [307, 256, 256, 0]
    assert (first.cached_tokens, list(reused.values())) == (0, expected)


def test_a_drafter_gets_the_stored_taps_and_an_entry_without_them_is_a_miss(target):
    class Listener(SyntheticDrafter):
        taps = (0,)

        def commit(self, state, tokens, taps):
            heard.append((list(tokens), taps[0]))

    prefixes, hits = PrefixCache(target), []
    decode(target, PROMPT, prefix_cache=prefixes, max_tokens=2)
    for prompt in (PROMPT, [*PROMPT, 7]):
        heard = []
        hits.append(
            decode(target, prompt, Listener(), prefix_cache=prefixes, max_tokens=3).cached_tokens
        )
        (fresh,) = target.forward([Rows(target.new_cache(), prompt)], [0])
        assert heard[0][0] == prompt
        np.testing.assert_allclose(heard[0][1], fresh.taps[0], atol=1e-4)
    assert hits[0] == 0 and hits[1] >= 256


def test_a_small_model_reuses_its_own_prefix_only_when_the_engine_does(
    target, relative, monkeypatch
):
    (drafter := ModelDrafter(relative)).attach(target)
    passes, longer = spy_on_passes(monkeypatch, drafter.model), [*PROMPT, 1, 2]
    rounds, rows = [], []
    for prefixes in (None, PrefixCache(target)):
        decode(target, PROMPT, drafter, prefix_cache=prefixes)
        passes.clear()
        result = decode(target, longer, drafter, prefix_cache=prefixes)
        rounds.append([(r.drafted, r.accepted) for r in result.rounds])
        rows.append(sum(map(sum, passes)))
    assert rounds[0] == rounds[1]
    assert rows[1] <= rows[0] - 256


def test_the_least_recently_used_goes_first(target):
    prompts, measure = [random_tokens(300, seed) for seed in range(3)], PrefixCache(target)
    decode(target, prompts[0], prefix_cache=measure, max_tokens=1)
    prefixes = PrefixCache(target, max_bytes=int(2.5 * measure.nbytes))
    for i in (0, 1, 0, 2):
        decode(target, prompts[i], prefix_cache=prefixes, max_tokens=1)
    assert [prefixes.fetch(prompt) is not None for prompt in prompts] == [True, False, True]
    assert prefixes.nbytes == 2 * measure.nbytes


def test_another_targets_prefixes_are_refused(target, relative):
    with pytest.raises(SpecdecError, match="another target"):
        decode(target, [1], prefix_cache=PrefixCache(specdec.load_target(relative)))


def reused(engine, prompt, **options):
    return engine.generate([specdec.Request(prompt, 1, **options)])[0].cached_tokens


def test_only_the_same_scope_reuses_a_text_and_only_in_whole_blocks(target):
    engine = specdec.Engine(target, prefix_cache=PrefixCache(target, block=128))
    reused(engine, PROMPT, prefix_scope="ann")
    guesses = [[*PROMPT[:length], 0] for length in (100, 101, 280, 281, 300)]
    assert [reused(engine, guess, prefix_scope="ann") for guess in guesses] == [0, 0, 256, 256, 256]
    assert [reused(engine, PROMPT, prefix_scope=scope) for scope in ("bob", "")] == [0, 0]


@pytest.mark.parametrize("kind", ["pages", "window and shared", "recurrent"])
@pytest.mark.parametrize("is_short_of", ["places", "bytes"])
def test_a_long_prompt_leaves_other_chats_in_the_cache(kind, is_short_of, tmp_path, monkeypatch):
    target = specdec.load_target(write_checkpoint(tmp_path, KINDS[kind][0]), weights="f32")
    chat, long, prefixes = random_tokens(256, 1), random_tokens(1000, 2), PrefixCache(target)
    engine = specdec.Engine(target, prefix_cache=prefixes, prefill_chunk=256)
    reused(engine, chat)
    if is_short_of == "places":
        monkeypatch.setattr("specdec.target.prefix.MAX_PREFIXES", 11)
    else:
        prefixes.max_bytes = 6 * prefixes.nbytes
    engine = specdec.Engine(target, prefix_cache=prefixes, prefill_chunk=32)
    reused(engine, long)
    assert reused(engine, [*chat, 1]) == 256
    assert reused(engine, [*long, 1]) >= 768
