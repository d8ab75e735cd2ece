"""A token whose activations overflow ends its own sequence if it is kept, and else does nothing."""

import mlx.core as mx
import numpy as np
import pytest
from scipy import special, stats
from support.architectures import GENERIC, QWEN3_5_TEXT, TUNED
from support.doubles import FunctionDrafter, decode, drain
from support.tiny import LLAMA, oracle_greedy, oracle_logits, write_checkpoint

import specdec
from drafters import MixDrafter, ModelDrafter, NgramDrafter, RecyclingDrafter
from specdec import Draft, Drafter, Engine, FixedGate, Request, Sampling, SpecdecError

pytestmark = pytest.mark.slow_on_stock

PROMPT, COUNT = [5, 9, 2, 7, 11], 6
SMALL = {"hidden_size": 16, "intermediate_size": 16}
TWO_LAYERS = {"num_hidden_layers": 2}
MODELS = {
    "window": (TUNED["sliding llama"], {}),
    "4-bit cache": (LLAMA, {"kv_bits": 4}),
    "recurrent": (TUNED["qwen3_5"] | {"text_config": QWEN3_5_TEXT | SMALL | TWO_LAYERS}, {}),
    "generic": (GENERIC["olmo2"], {}),
    "generic, with mlx-lm's attention": (GENERIC["llama4"], {}),
}


def spoil(folder, token):
    file = str(folder / "model.safetensors")
    mx.eval(weights := mx.load(file))
    next(w for name, w in weights.items() if "embed_tokens" in name)[token] = mx.nan
    mx.save_safetensors(file, weights)
    return folder


class Scripted(Drafter):
    """Follows an answer for a token, then offers `bad`: in a tree, beside the right one too."""

    def __init__(self, answer, bad):
        self.answer, self.bad = answer, bad

    def propose(self, context, width):
        right = self.answer[len(context.tokens) - context.prompt_length :][:1]
        return Draft([*right, self.bad, 1])

    def propose_trees(self, states, depths, beams):
        chains = map(self.propose, states, depths)
        return [
            Draft([self.bad, *c.tokens], parents=[-1, -1, 1, 2][: len(c.tokens) + 1])
            for c in chains
        ]


def run(target, drafter=None, gate=None, prompts=(PROMPT,), accept="match", **options):
    engine = Engine(target, drafter, gate or FixedGate(3), accept=accept)
    for prompt in prompts:
        engine.add(Request(prompt, COUNT, **{"end_tokens": [], **options}))
    return [chunk for _, chunk in sorted(drain(engine).items())]


@pytest.mark.parametrize("name", MODELS)
def test_only_a_kept_row_ends_a_sequence(tmp_path, path, name):
    config, options = MODELS[name]

    def load(folder):
        return specdec.load_target(folder, weights="f32", kernels=path, threads=1, **options)

    folder = write_checkpoint(tmp_path, config | SMALL)
    sound = load(folder)
    answer = decode(sound, PROMPT, max_tokens=COUNT).tokens
    place = next(i for i in range(2, COUNT - 1) if answer[i] not in PROMPT + answer[:i])
    bad = answer[place]
    others = ([first, 3] for first in range(12, 64) if first != bad)
    other, wanted = next(
        (p, a) for p in others if bad not in (a := decode(sound, p, max_tokens=COUNT).tokens)
    )
    target = load(spoil(folder, bad))

    for gate in (None, FixedGate(3), FixedGate(3, nodes=4)):
        drafter = gate and Scripted(wanted, bad)  # so `bad` is drafted for both, in every round
        ended, beside = run(target, drafter, gate, [PROMPT, other], logprobs=0)
        assert (ended.result.tokens, ended.result.finish_reason) == (answer[: place + 1], "error")
        assert f"not numbers for token {place + 2} " in str(ended.error)
        assert (beside.result.tokens, beside.error) == (wanted, None)
        for result in ended.result, beside.result:
            assert len(result.logprobs) == len(result.tokens)
            assert np.isfinite([entry.logprob for entry in result.logprobs]).all()


@pytest.fixture(scope="module")
def spoilt(tmp_path_factory, llama, path):
    """A target, its greedy answer when it was sound, and the token of that answer that is NaN."""
    answer = oracle_greedy(llama, PROMPT, COUNT)
    assert answer[3] not in PROMPT + answer[:3]
    folder = spoil(write_checkpoint(tmp_path_factory.mktemp("spoilt")), answer[3])
    return specdec.load_target(folder, weights="f32", kernels=path, threads=1), answer, answer[3]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"logits_processors": [lambda tokens, logits: logits]},
        {"constraint": specdec.Grammar(regex=".*"), "end_tokens": [0]},
        {"accept": "ratio", "sampling": Sampling(1.0, top_k=1)},
        {"accept": "block", "sampling": Sampling(1.0, top_k=1)},
        {"accept": "typical", "sampling": Sampling(1.0, top_k=1)},
    ],
    ids=["match", "processor", "grammar", "ratio", "block", "typical"],
)
def test_an_accepted_draft_ends_where_plain_decoding_does(spoilt, options):
    target, answer, _ = spoilt
    right = FunctionDrafter(lambda context, width: answer[len(context.tokens) - len(PROMPT) :])
    for drafter in None, right:
        (last,) = run(target, drafter, FixedGate(5), **options)
        assert (last.result.tokens, last.result.finish_reason) == (answer[:4], "error")
        assert "not numbers for token 5 " in str(last.error)


def test_generate_raises_unless_the_token_is_the_last(spoilt):
    target, answer, bad = spoilt
    with pytest.raises(SpecdecError, match="not numbers for token 5 "):
        decode(target, PROMPT)
    assert decode(target, PROMPT, end_tokens=[bad]).finish_reason == "end_token"
    assert decode(target, PROMPT, max_tokens=4).tokens == answer[:4]


def test_the_prefix_cache_passes_on_nothing_from_a_failed_request(spoilt):
    target, answer, bad = spoilt
    prefixes = specdec.PrefixCache(target)
    for prompt in PROMPT, [*PROMPT, bad, 1]:
        with pytest.raises(SpecdecError, match="not numbers"):
            decode(target, prompt, prefix_cache=prefixes, n=2)
    again = decode(target, [*PROMPT, answer[0]], prefix_cache=prefixes, max_tokens=3)
    assert (again.tokens, again.cached_tokens) == (answer[1:4], len(PROMPT) * target.exact)


def test_a_drafted_token_that_overflows_biases_no_sample(tmp_path, path):
    folder = write_checkpoint(tmp_path, vocab_size=3, num_hidden_layers=1, **SMALL)
    sampling, count = Sampling(3.0), 200
    p = [special.softmax(oracle_logits(folder, [1, t])[-1].astype(float) / 3) for t in (0, 1)]
    target = specdec.load_target(spoil(folder, 2), weights="f32", kernels=path, threads=1)

    class Drawing(Drafter):
        """Draws 0 or 2. Were a draft of 2 dropped, 0 would be emitted too often."""

        def propose(self, context, width):
            logits = mx.array([[2, -mx.inf, 0]])
            return Draft(context.sampler.draw(logits, context.tokens), drawn=True)

    engine = Engine(target, Drawing(), FixedGate(1), accept="block", batch_size=64)
    for seed in range(count):
        engine.add(Request([1], 3, sampling, seed, end_tokens=[]))
    texts = [last.result.tokens for last in drain(engine).values()]
    assert all(2 not in text[:-1] and (len(text) == 3 or text[-1] == 2) for text in texts)
    pairs = [text[:2] for text in texts if text[0] != 2]
    seen = np.bincount([second for _, second in pairs], minlength=3)
    assert stats.chisquare(seen, sum(p[first] for first, _ in pairs)).pvalue > 1e-3


def test_a_drafters_nans_cost_only_acceptance(tmp_path, target, path):
    folder = spoil(write_checkpoint(tmp_path), slice(None))
    broken = specdec.load_target(folder, weights="f32", kernels=path, threads=1)
    drafter = ModelDrafter(broken)
    costs = specdec.CostTable.load("m4-pro")
    gates = [
        FixedGate(2, nodes=6, beam=2),
        specdec.CostGate(beam=2),
        specdec.ThresholdGate(),
        specdec.ReferenceGate(),
    ]
    cases = [(drafter, gate, "match") for gate in gates]
    cases += [(MixDrafter([drafter, NgramDrafter()]), gates[0], "match")]
    cases += [(drafter, FixedGate(2), rule) for rule in ("ratio", "block", "typical")]
    wanted = decode(target, [5], max_tokens=4).tokens
    for own, gate, rule in cases:
        sampling = {} if rule == "match" else {"temperature": 1.0, "top_k": 1}
        options = {"gate": gate, "costs": costs, "accept": rule, "max_tokens": 4, **sampling}
        assert decode(target, [5], own, **options).tokens == wanted


def test_a_drafter_may_learn_from_rejected_nans(spoilt):
    target, answer, bad = spoilt
    drafter = MixDrafter([FunctionDrafter(lambda *_: [bad]), RecyclingDrafter()])
    assert decode(target, PROMPT, drafter, max_tokens=3).tokens == answer[:3]


def test_values_too_large_for_the_cache_end_the_sequence(tmp_path, llama, native_path):
    file = str(write_checkpoint(tmp_path) / "model.safetensors")
    mx.eval(weights := mx.load(file))
    factors = {"v_proj": 2.0**20, "o_proj": 2.0**-20}
    scaled = {name: w * factors.get(name.split(".")[-2], 1) for name, w in weights.items()}
    mx.save_safetensors(file, scaled)
    for options in {"weights": "bf16"}, {"weights": "q4"}, {"weights": "f32", "kv_bits": 8}:
        with pytest.raises(SpecdecError, match="too large for the cache"):
            decode(specdec.load_target(tmp_path, threads=1, **options), PROMPT)
    advised = specdec.load_target(tmp_path, weights="f32", threads=1)
    assert decode(advised, PROMPT, max_tokens=4).tokens == oracle_greedy(llama, PROMPT, 4)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_processor_may_force_a_token_but_not_give_nan(target, temperature):
    def setting(columns, value):
        def processor(tokens, logits):
            logits[:, columns] = value
            return logits

        return {"logits_processors": [processor], "temperature": temperature, "max_tokens": 2}

    assert decode(target, PROMPT, **setting(7, mx.inf)).tokens == [7, 7]
    for columns, value in (7, mx.nan), (slice(None), -mx.inf):
        with pytest.raises(SpecdecError, match="processor gave NaN"):
            decode(target, PROMPT, **setting(columns, value))
