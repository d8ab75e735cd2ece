import json

import pandas as pd
import pytest
from scipy import stats
from support.dialects import speaker

import specdec
from specdec.analysis.metrics import scores
from specdec.analysis.statistics import share_interval
from specdec.chat.reading import answer_of
from specdec.prompts import read_prompts
from specdec.prompts.scoring import matches


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("1200", ["So 3 * 400 = $1,200.", "1200.00"], ["1200, or 4", "-1200", "none"]),
        ("9500", [r"So $\boxed{9{,}500}$", r"\boxed{9\,500}, of 3"], [r"\boxed{500}", "9 or 500"]),
        (
            "500",
            [r"\boxed{\$500}", "**Answer:** 500 eggs"],
            [r"\boxed{9{,}500}", "Not 500. It is 7."],
        ),
        (
            "18",
            ["It is $2 each, so she makes $18.", "She makes 9 * 2 = $18 in 3 days."],
            ["18 + 3 = 21"],
        ),
        (r"\frac{\sqrt{2}}{2}", [r"so $\boxed{\dfrac{1}{\sqrt 2}}$", r"\sqrt{2}/2"], ["2"]),
        ("x^2 + 1", ["It is $1+x^2$.", "x\N{SUPERSCRIPT TWO} + 1"], ["1", "$x^2$"]),
        (r"\text{Evelyn}", [r"\boxed{\text{Evelyn}}"], [r"\boxed{\text{Carla}}"]),
        ("0.5", [r"\boxed{\frac12}", "1/2"], ["5"]),
        ("George Harrison", ["It is George Harrison's song."], ["George Michael", "Harrison"]),
        ("no", ["No, though yes would be nice."], ["Yes, there is no doubt.", "Nothing"]),
        ("May 5, 1961", ["He flew on May 5, 1961."], ["May 15, 1961"]),
        ("U.S.", ["In the US."], ["Russia"]),
        ("北京", ["首都是北京。"], ["南京"]),
        (
            "C",
            [
                r"The final answer is: $\boxed{C}$",
                r"\boxed{\text{(C)}}",
                "I pick C.",
                "It is iron.",
            ],
            ["D"],
        ),
        ("B", ["A cat is soft. So option B is right."], [r"B is near. So $\boxed{C}$", "Iron"]),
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
    question = "Which, in 3 days?\nA. wood\nB. a kitten\nC. iron\nD. air"
    assert [text for text in right + wrong if matches(text, [reference], question)] == right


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
        (
            {"answer": r"\left( 3 , \frac{ \pi }{ 2 } \right )"},
            (r"\left( 3 , \frac{ \pi }{ 2 } \right )",),
        ),
        ({"question": None, "turns": ["Who?"], "reference": [["James Ray"]]}, ()),
    ],
)
def test_which_fields_are_answers(tmp_path, fields, references):
    (file := tmp_path / "p.jsonl").write_text(
        json.dumps({k: v for k, v in ({"question": "Why?"} | fields).items() if v is not None})
    )
    assert read_prompts(str(file))[0].references == references


def test_a_set_of_model_answers_is_not_scored_where_one_happens_to_be_short(tmp_path):
    answers = ["Good morning.", "A translation that goes on for rather more than eight words."]
    rows = [{"prompt": str(i), "reference": answer} for i, answer in enumerate(answers)]
    (file := tmp_path / "p.json").write_text(json.dumps(rows))
    assert [prompt.references for prompt in read_prompts(file)] == [(), ()]


@pytest.mark.parametrize(
    ("prompt", "text", "is_right"),
    [
        ("Q", "<think>The answer is 7. No.</think>It is 18.", True),
        ("Q", "<think>The answer is 18. No.</think>It is 7.", False),
        ("Q<think>", "The answer is 7. No.</think>It is 18.", True),
        ("Q<think>", "It may be 18", False),  # cut off before any answer
        ("Q", "It is 18.", True),
    ],
)
def test_the_answer_is_scored_and_not_the_reasoning(prompt, text, is_right):
    tokenizer = speaker("hermes").tokenizer
    answer = answer_of(tokenizer, tokenizer.encode(prompt), text, tokenizer.encode(text))
    assert matches(answer, ["18"]) == is_right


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
