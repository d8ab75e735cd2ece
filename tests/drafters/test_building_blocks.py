"""What specdec.learned gives a drafter: layers, their cache, and the draft builders."""

import ast
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from scipy import special
from support.doubles import decode
from support.drafter_files import load_case
from support.tiny import LLAMA, oracle_logits, random_tokens

import drafters
import specdec
from specdec import DraftContext, Rows, learned
from specdec.learned.loading import StoredWeights
from specdec.learned.stored import read_stored
from specdec.sampling import Draws, Sampler, Sampling
from specdec.weights import Converter

TEXT = random_tokens(9)


class TinyLlama(learned.CachedModel):
    """The tiny Llama again, from the public parts. `wrap` hides its MLPs in other callables."""

    def __init__(self, weights, wrap):
        spec, self.kernels = learned.LayerSpec.read(weights, weights.config), weights.kernels
        self.layers = [
            learned.Layer(
                self.kernels,
                learned.SelfAttention(weights, name, spec),
                wrap(learned.Mlp(weights, name, spec, LLAMA["intermediate_size"])),
            )
            for name in ("model.layers.0", "model.layers.1")
        ]
        self._embed, self._norm = weights.target.embed, spec.norm(weights, "model.norm")
        self.head = weights.head()
        weights.skip("")

    def run(self, tokens, layout, caches):
        x = self._embed(tokens)
        for layer, own in zip(self.layers, caches, strict=True):
            x = layer.run(x, layout, own)
        return self.head(self.kernels.rms_norm(x, self._norm))


def unfused(mlp):
    return lambda x, residual: mlp(x, residual)


class OwnDrafter(specdec.LearnedDrafter, learned.BuildsDrafts):
    def build(self, weights):
        return TinyLlama(weights, unfused)

    def start(self, context):
        return learned.DraftState(context, self.model.new_cache())

    def build_drafts(self, states, builders):
        model = self.model
        for state, builder in zip(states, builders, strict=True):
            cache = state.cache
            unseen = mx.array(state.context.tokens[cache.length : -1], mx.int32)
            model.prefill([cache], [[unseen]], lambda x, *where: model.run(*x, *where))
            while not builder.depth or builder.goes_on():
                tips = builder.tips
                where = model.add_rows([cache], [len(tips)], [builder.parents])
                logits = model.run(tips, *where)
                if not builder.depth:
                    cache.commit()
                builder.add(model.head, logits)
            cache.rollback()


def load_model(folder, target, wrap):
    stored = read_stored(folder, (), "")
    return TinyLlama(StoredWeights(stored, target, Converter("f32"), target.kernels), wrap)


def start(drafter, target, **options):
    """A state whose anchor is the last token of TEXT."""
    drafter.attach(target)
    sampler = Sampler(target.kernels, Sampling(), Draws(0, ""))
    state = drafter.start(DraftContext(TEXT, len(TEXT) - 1, sampler, **options))
    (output,) = target.forward([Rows(target.new_cache(), TEXT[:-1])], drafter.taps)
    drafter.commit(state, TEXT[:-1], output.taps)
    return state


def propose(drafter, state, tree):
    return drafter.propose_trees([state], [3], [2])[0] if tree else drafter.propose(state, 3)


def test_the_drafters_import_only_public_names():
    public = {"specdec": specdec.__all__, "specdec.learned": learned.__all__}
    imported = set()
    for file in Path(drafters.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {(getattr(node, "module", a.name), a.name) for a in node.names}
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "specdec":
                imported.add(("specdec", node.attr))
    ours = {(module, name) for module, name in imported if module.startswith("specdec")}
    ours -= {("specdec", "specdec")}
    assert ours
    assert not {(module, name) for module, name in ours if name not in public.get(module, ())}


def test_a_layer_takes_any_feed_forward_and_fuses_the_usual_one(target, llama):
    models = [load_model(llama, target, wrap) for wrap in (lambda mlp: mlp, unfused)]
    found = [m.run(mx.array(TEXT), *m.add_rows([m.new_cache()], [len(TEXT)])) for m in models]
    np.testing.assert_allclose(found[0], oracle_logits(llama, TEXT), atol=2e-3)
    np.testing.assert_array_equal(*found)
    if target.kernels.native:
        for layer in (models[0].layers[0], target.network.layers[0]):
            assert isinstance(layer.run, target.kernels.module.Layer)


def test_prefill_packs_sequences_of_unlike_lengths(target, llama, monkeypatch):
    monkeypatch.setattr("specdec.learned.cached.PREFILL_CHUNK", 4)
    model, passes = load_model(llama, target, unfused), []
    texts = [random_tokens(length, seed=length) for length in (9, 0, 4, 5)]
    caches, inputs = [model.new_cache() for _ in texts], [[mx.array(t, mx.int32)] for t in texts]
    model.prefill(caches, inputs, lambda x, *where: passes.append(len(model.run(*x, *where))))
    assert passes == [12, 5, 1]
    found = model.run(mx.array([7] * 4), *model.add_rows(caches, [1] * 4))
    expected = [oracle_logits(llama, [*text, 7])[-1] for text in texts]
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_a_drafter_of_public_parts_gets_trees_and_batches(llama, native_path):
    target = specdec.load_target(llama, weights="f32", kernels=native_path)
    drafter = OwnDrafter(llama, "f32")
    specdec.check_drafter(drafter, target, [TEXT, TEXT[:3]])
    for gate in (specdec.FixedGate(3), specdec.FixedGate(3, nodes=8)):
        rounds = decode(target, TEXT, drafter, gate=gate, max_tokens=9).rounds
        assert [r.accepted for r in rounds] == [3, 3]
    assert rounds[0].rows == 9


@pytest.mark.parametrize("tree", [False, True])
def test_entropy_is_of_the_drafters_distribution_at_each_token(target, relative, tree):
    drafter, asked = drafters.ModelDrafter(relative, "f32"), []
    state = start(drafter, target, features=("entropy",), goes_on=lambda f: not asked.append(f))
    draft = propose(drafter, state, tree)
    tokens, paths = np.array(draft.tokens).tolist(), {-1: TEXT}
    for node, parent in enumerate(draft.parents or range(-1, 2)):
        paths[node] = [*paths[parent], tokens[node]]
    logits = [oracle_logits(relative, paths[node][:-1])[-1] for node in range(len(tokens))]
    expected = special.entr(special.softmax(logits, axis=1)).sum(axis=1)
    np.testing.assert_allclose(draft.features["entropy"], expected, atol=1e-3)

    main_path = [0, 4 if tree else 1]
    assert [sorted(features) for features in asked] == [["confidence", "entropy"]] * 2
    for depth, features in enumerate(asked, 1):
        np.testing.assert_allclose(features["entropy"], expected[main_path[:depth]], atol=1e-3)


@pytest.mark.parametrize("tree", [False, True])
@pytest.mark.parametrize("case", ["mtp-llama", "dflash2", "dspark-rnn"])
def test_entropy_is_computed_only_on_request(any_deep, tmp_path, monkeypatch, case, tree):
    drafter = load_case(case, tmp_path)
    asked = propose(drafter, start(drafter, any_deep, features=("entropy",)), tree)
    monkeypatch.setattr(any_deep.kernels, "entropy", None)
    plain = propose(drafter, start(drafter, any_deep), tree)
    assert list(plain.features) == ["confidence"]
    np.testing.assert_array_equal(asked.tokens, plain.tokens)
    np.testing.assert_array_equal(asked.features["confidence"], plain.features["confidence"])
    entropy = np.array(asked.features["entropy"])
    assert len(entropy) == len(plain.tokens)
    assert ((entropy > 0) & (entropy < np.log(64))).all()
