import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import entropy
from support.tiny import oracle_logits

import specdec
from specdec.report.rejections import token_class


def test_rejections_are_explained_as_mlx_lm_would(cli, llama, relative):
    options = ["drafter=model", f"drafter.path={relative}", "drafter.weights=f32", "gate=fixed"]
    options += ["drafter.draft_vocab=48", "drafter.text_vocab=0", "max_tokens=60", "costs=m1-max"]
    assert cli("run", *options, "prompt=abc", "output_dir=r").status == 0
    line, found = (
        json.loads(Path("r/generations.jsonl").read_text()),
        pd.read_parquet("r/rejections.parquet"),
    )
    target = specdec.load_target(llama)
    prompt, answer = target.encode("abc"), line["tokens"]
    theirs, drafters = (
        oracle_logits(m, prompt + answer)[len(prompt) - 1 :] for m in (llama, relative)
    )
    ranked = np.argsort(-drafters[:, :48], axis=1)

    proposed = {at: piece[2] for at, piece in enumerate(line["pieces"]) if len(piece) == 3}
    assert list(found.position) == list(proposed)
    assert {True, False} == set(found.in_vocabulary) == set(found.second_choice)
    for r in found.itertuples():
        at, (first, second) = r.position, ranked[r.position, :2]
        assert proposed[at].startswith(target.tokenizer.decode([first]))
        assert (r.in_vocabulary, r.second_choice) == (answer[at] < 48, answer[at] == second)
        expected = theirs[at, answer[at]] - theirs[at, first], entropy(softmax(theirs[at]))
        assert (r.logit_gap, r.entropy) == pytest.approx(expected, abs=0.02)

    assert cli("report", "runs=r", defaults=False).status == 0
    (row,) = pd.read_csv("r/report/rejections.csv").to_dict("records")
    assert row["Outside the vocabulary"] == f"{1 - found.in_vocabulary.mean():.0%}"
    cells = pd.read_csv("r/report/rejections_by_position.csv").iloc[0, 1:]
    tried = sum(int(cell.partition("(")[2][:-1]) for cell in cells)
    assert tried == len(found) + pd.read_parquet("r/rounds.parquet").accepted.sum()


def test_explain_0_makes_no_pass(cli, monkeypatch):
    monkeypatch.setattr("specdec.runs.explaining.explain", pytest.fail)
    options = ["drafter=synthetic", "drafter.acceptance=0", "gate=fixed", "costs=m1-max"]
    assert cli("run", *options, "prompt=abc", "explain=0", "output_dir=r").status == 0
    assert not Path("r/rejections.parquet").exists()


def test_token_classes():
    texts = [" the", "The", "ing", "'s", " 12", ",", "\n\n", "", "<|im_end|>"]
    assert list(map(token_class, texts)) == [
        *["Word start"] * 2,
        *["Inside a word"] * 2,
        *("Number", "Punctuation", "Space", "Other", "Other"),
    ]
