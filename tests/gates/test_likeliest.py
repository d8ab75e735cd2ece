"""EAGLE-2's and DDTree's trees, against each paper's own way of growing them."""

import heapq

import numpy as np
import pytest
from scipy.special import softmax
from support.doubles import decode
from support.drafter_files import load_case, write_target
from support.tiny import random_tokens

import specdec
from drafters import MixDrafter, ModelDrafter, NgramDrafter
from specdec import DDTreeGate, Eagle2Gate, SpecdecError
from specdec.learned import Head
from specdec.sampling.sampler import tree_paths

PROMPT = random_tokens(7)


def first_tree(target, drafter, gate, **options):
    """The first verified tree as a set of paths, and the text that it followed."""
    shown = []

    def keep(state, drafted, features):
        shown.append(set(tree_paths(features["token"], features["parent"])[1:]))
        return drafted

    gate.keep, options = keep, options | {"max_tokens": gate.width + 3}
    tokens = decode(target, PROMPT, drafter, gate=gate, **options).tokens
    assert tokens == decode(target, PROMPT, **options).tokens
    return shown[0], PROMPT + tokens[:1]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_eagle2_expands_the_best_of_each_depth_and_reranks(target, relative, temperature):
    small = specdec.load_target(relative, weights="f32")
    gate = Eagle2Gate(width=4, nodes=25, top_k=5)
    tree, text = first_tree(target, ModelDrafter(small), gate, temperature=temperature)
    values, expanded = {(): 1.0}, [()]
    for _ in range(4):
        layer = {}
        for path in expanded:
            q = softmax(np.array(small.logits([*text, *path])[-1]))
            layer |= {(*path, int(t)): values[path] * q[t] for t in np.argsort(-q)[:5]}
        values |= layer
        expanded = heapq.nlargest(5, layer, key=layer.get)
    assert tree == set(heapq.nlargest(26, values, key=values.get)) - {()}


def test_ddtree_is_what_its_heap_gives_from_one_dflash_pass(path, tmp_path, monkeypatch):
    target = specdec.load_target(write_target(tmp_path / "m"), weights="f32", kernels=path)
    slots, best = [], Head.best

    def spy(head, logits, *others):
        slots.append(softmax(np.array(logits[0], float)))
        return best(head, logits, *others)

    monkeypatch.setattr(Head, "best", spy)
    tree, _ = first_tree(target, load_case("dflash", tmp_path), DDTreeGate(width=3, nodes=40))
    ranked = [np.argsort(-q) for q in slots[:3]]

    def entry(ranks):
        return -np.prod([slots[i][ranked[i][rank]] for i, rank in enumerate(ranks)]), ranks

    heap, expected = [entry((0,))], set()
    while len(expected) < 40:
        _, ranks = heapq.heappop(heap)
        expected.add(tuple(int(ranked[i][rank]) for i, rank in enumerate(ranks)))
        heapq.heappush(heap, entry((*ranks[:-1], ranks[-1] + 1)))  # its next sibling
        if len(ranks) < 3:
            heapq.heappush(heap, entry((*ranks, 0)))  # and its best child
    assert tree == expected
    assert max(map(len, tree)) > 1 and sum(len(path) == 1 for path in tree) > 4


def test_a_mix_offers_its_usual_tree(target, relative):
    drafter = MixDrafter([NgramDrafter(), ModelDrafter(relative)])
    tree, _ = first_tree(target, drafter, DDTreeGate(width=2, nodes=12))
    assert len(tree) == 12


@pytest.mark.parametrize("sizes", [{"nodes": 0}, {"nodes": 256}, {"top_k": 2.5}])
def test_impossible_sizes_are_refused(sizes):
    with pytest.raises(SpecdecError, match=f"gate.{min(sizes)} must be"):
        Eagle2Gate(**sizes)


def test_they_are_refused_where_they_would_become_chains(target, relative):
    with pytest.raises(SpecdecError, match="needs trees, but accept=ratio"):
        decode(
            target, PROMPT, ModelDrafter(relative), gate=Eagle2Gate(), accept="ratio", temperature=1
        )
