import json

import pandas as pd
import pytest
from scipy import stats

import specdec
from specdec.analysis.metrics import scores
from specdec.analysis.statistics import share_interval
from specdec.prompts import read_prompts
from specdec.prompts.references import matches


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("1200", ["So 3 * 400 = $1,200.", "1200.00"], ["1200, or 3", "-1200", "none"]),
        ("-3", ["x = -3", "x = \N{MINUS SIGN}3"], ["5-3"]),
        ("\N{MINUS SIGN}3", ["x = -3"], ["3"]),
        ("$1,200", ["It costs 1200 dollars."], ["1.2"]),
        ("15 %", ["So 15%."], ["150"]),
        ("2,5", ["So 2.5.", "Also 2,5 Liter."], ["25", "5"]),
        ("1/2", ["Answer: 1/2."], ["12"]),
        ("Zu\N{COMBINING DIAERESIS}rich", ["Zürich"], ["Zurich"]),
        ("B", ["B", "(B) a cat", "The answer is B.", "**B**"], ["A", "Because", "B or C"]),
        ("A", ["A. cat"], ["A cat"]),
        ("The Hague", ["hague.", "Answer: the Hague"], ["Not the Hague"]),
    ],
)
def test_exact_match(reference, right, wrong):
    assert [text for text in right + wrong if matches(text, [reference])] == right


@pytest.mark.parametrize(
    ("fields", "references"),
    [
        ({"answer": "It takes some work, and more words than a few.\n#### 18"}, ("18",)),
        ({"answer": 0}, ("0",)),
        (
            {"answers": {"text": ["Paris", "in Paris"], "answer_start": [3, 0]}},
            ("Paris", "in Paris"),
        ),
        ({"answerKey": "B", "choices": ["x", "y"]}, ("B",)),
        ({"answer": 1, "choices": ["x", "y"]}, ()),
        ({"answer": "A whole model answer, which no other text would ever equal."}, ()),
    ],
)
def test_which_fields_are_answers(tmp_path, fields, references):
    (file := tmp_path / "p.jsonl").write_text(json.dumps({"question": "Why?"} | fields))
    assert read_prompts(str(file))[0].references == references


def test_repeats_are_one_prompt_and_the_interval_is_the_exact_one():
    right = [True] * 3 + [False] * 7
    g = pd.DataFrame(
        {"prompt_id": [*range(10)] * 2, "correct": right * 2, "baseline_correct": True}
    )
    assert share_interval(scores(g).correct) == pytest.approx(
        list(stats.binomtest(3, 10).proportion_ci())
    )


def test_a_run_scores_both_arms(cli, llama, tmp_path):
    text = specdec.generate(specdec.load_target(llama), "abc", max_tokens=3).text
    rows = [{"prompt": "abc", "answer": text}, {"prompt": "de", "answer": "no"}, {"prompt": "f"}]
    (tmp_path / "p.json").write_text(json.dumps(rows))
    done = cli("run", "data.path=p.json", "max_tokens=3", "costs=m1-max", "output_dir=r")
    summary = json.loads((tmp_path / "r/summary.json").read_text())
    assert (summary["accuracy"], summary["baseline_accuracy"]) == (0.5, 0.5)
    assert "Exact match" in done.out
