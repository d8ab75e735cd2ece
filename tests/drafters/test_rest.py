"""Retrieval from a corpus."""

import json
from collections import Counter

import numpy as np
import pytest
from support.doubles import decode

from drafters import RestDrafter
from specdec import DraftContext, FixedGate, SpecdecError, check_drafter


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def encode(target, text):
    return target.tokenizer.encode(text, add_special_tokens=False)


def scan(texts, tokens, depth):
    """How often each continuation follows the longest suffix that any does."""
    for n in range(min(16, len(tokens)), 1, -1):
        counts = Counter(
            tuple(text[end : end + length])
            for text in texts
            for end in range(n, len(text))
            for length in range(1, min(depth, len(text) - end) + 1)
            if text[end - n : end] == tokens[-n:]
        )
        if counts:
            return counts
    return Counter()


def paths_of(tree):
    paths = {-1: ()}
    for node, (token, parent) in enumerate(zip(tree.tokens, tree.parents or (), strict=True)):
        paths[node] = (*paths[parent], token)
    return list(paths.values())[1:]


@pytest.mark.parametrize("seed", range(8))
def test_its_tree_has_the_heaviest_nodes_that_a_scan_finds(target, tmp_path, seed):
    rng, nodes, depth = np.random.default_rng(seed), [1, 7, 64, 255][seed % 4], 1 + seed
    texts = ["".join(rng.choice(list("aabc"), rng.integers(1, 60))) for _ in range(30)]
    corpus = write(tmp_path / "corpus.jsonl", [{"prompt": text} for text in texts])
    (drafter := RestDrafter(corpus, nodes=nodes, depth=depth)).attach(target)
    encoded = [encode(target, text) for text in texts]
    for query in ["a", "zz", "zab", "zaac", "cbcbab", texts[0], texts[1][:20], texts[-1]]:
        state = DraftContext(encode(target, query), 0, None)
        counts = scan(encoded, state.tokens, depth)
        paths = paths_of(*drafter.propose_trees([state], [depth], [1]))
        assert [counts[path] for path in paths] == sorted(counts.values(), reverse=True)[:nodes]
        assert len(set(paths)) == len(paths)
        chain = tuple(drafter.propose(state, 3).tokens)
        assert chain[:1] == (paths[0] if paths else ())
        assert chain in [(), *paths]


def test_a_very_common_suffix_is_sampled_evenly(target, tmp_path, monkeypatch):
    monkeypatch.setattr("drafters.rest.MAX_MATCHES", 20)
    rows = [{"prompt": "ab" + letter} for letter in "x" * 100 + "y" * 300]
    (drafter := RestDrafter(write(tmp_path / "corpus.jsonl", rows))).attach(target)
    (tree,) = drafter.propose_trees([DraftContext(encode(target, "ab"), 0, None)], [4], [1])
    assert tree.tokens == encode(target, "yx")
    assert tree.features["confidence"] == pytest.approx([15 / 21, 5 / 21])


@pytest.mark.slow_on_stock
def test_it_conforms_and_drafts_the_targets_earlier_answers(target, tmp_path):
    prompts = ["Count to ten", "What is a cat"]
    answers = [decode(target, prompt) for prompt in prompts]
    rows = [{"prompt": "unread", "text": answer.text} for answer in answers]
    drafter = RestDrafter(write(tmp_path / "corpus.jsonl", rows), {"column": "text"})
    check_drafter(drafter, target, prompts)
    result = decode(target, prompts[0], drafter, gate=FixedGate(4, nodes=8))
    assert result.tokens == answers[0].tokens
    assert len(result.rounds) < 12


def test_every_message_of_a_chat_is_in_the_corpus(target, tmp_path):
    said = {"system": "ssA", "user": "uuB", "assistant": "aaC"}
    chat = [{"role": role, "content": text} for role, text in [*said.items(), ("user", "qqD")]]
    corpus = write(tmp_path / "corpus.jsonl", [{"messages": chat}, {"turns": ["ttE", "vvF"]}])
    (drafter := RestDrafter(corpus)).attach(target)
    for text in [*said.values(), "qqD", "ttE", "vvF"]:
        *tokens, last = encode(target, text)
        assert drafter.propose(DraftContext(tokens, 0, None), 4).tokens == [last]


@pytest.mark.slow
def test_a_runs_manifest_tells_one_corpus_from_another(cli, tmp_path):
    words = ["drafter=rest", "drafter.corpus=my, corpus.jsonl", "gate=fixed", "data.limit=1"]
    words.append("drafter.data.template={prompt}, {row.reply}")
    digests = []
    for text in ("abc", "abd"):
        write(tmp_path / "my, corpus.jsonl", [{"prompt": "Hi", "reply": text}])
        assert cli("run", *words, f"output_dir={text}").status == 0
        digests.append(json.loads((tmp_path / text / "manifest.json").read_text())["data_digest"])
    assert digests[0] != digests[1]


def test_bad_options_are_refused_by_name(tmp_path):
    corpus = write(tmp_path / "corpus.jsonl", [{"prompt": "abc"}])
    for options, message in [
        ({}, r"Set drafter\.corpus"),
        ({"corpus": tmp_path / "absent.jsonl"}, r"absent\.jsonl"),
        ({"corpus": corpus, "nodes": 0}, "from 1 to 255"),
        ({"corpus": corpus, "data": {"column": "answer"}}, r"'answer'.*drafter\.data\.NAME"),
    ]:
        with pytest.raises(SpecdecError, match=message):
            RestDrafter(**options)
