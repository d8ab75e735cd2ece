"""What the rows of public data sets mean."""

import hashlib
import json

import datasets
import pandas as pd
import pytest

from specdec import SpecdecError
from specdec.prompts import read_prompts
from specdec.runs.manifest import prompt_hash

FUNCTION = {"name": "f", "parameters": {}}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}


def chat(*texts):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return [{"role": roles[text[0]], "content": text[2:]} for text in texts]


def shared(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


def request(url, **body):
    return {"custom_id": "job", "method": "POST", "url": f"/v1/{url}", "body": body}


def read(tmp_path, *rows, **options):
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read_prompts(tmp_path / "p.jsonl", **options)


CALLED = [*chat("u:Q"), {"role": "assistant", "content": "", "tool_calls": [CALL]}, *chat("t:R")]
USES_TOOL = shared(
    ("human", "Q"), ("function_call", json.dumps(CALL["function"])), ("observation", "R")
)
MEANINGS = [
    (
        {"instruction": "Q", "input": "I", "system": "S", "history": [["H", "A"]]},
        chat("s:S", "u:H", "a:A", "u:Q\n\nI"),
    ),
    ({"instruction": "Q", "context": "C", "system": "", "history": []}, "Q\n\nC"),
    ({"input": "Q", "context": "C", "answers": ["A"]}, "C\n\nQ"),
    ({"prompt": "Read C. Q", "context": "C"}, "Read C. Q"),
    ({"question": "Q", "context": "C", "choice_A": "x", "choice_B": "y"}, "C\n\nQ\n\nA. x\nB. y"),
    ({"question": "Q", "options": {"A": "x", "B": "y"}}, "Q\n\nA. x\nB. y"),
    ({"conversations": shared(("human", "Q"), ("bing", "A")), "system": "S"}, chat("s:S", "u:Q")),
    (
        {"conversations": [*USES_TOOL, *shared(("gpt", "A"))], "tools": json.dumps([FUNCTION])},
        {"messages": CALLED, "tools": [{"type": "function", "function": FUNCTION}]},
    ),
    ({"messages": [CALLED[0], CALLED[1] | {"content": None}, CALLED[2]]}, CALLED),
    ({"messages": chat("u:Q", "a:A"), "continue_final_message": True}, chat("u:Q", "a:A")),
    (request("chat/completions", messages=chat("u:Q", "a:A")), chat("u:Q", "a:A")),
    (request("responses", input="Q", instructions="S"), chat("s:S", "u:Q")),
    (request("completions", prompt="Q"), {"messages": chat("u:Q"), "chat_template": False}),
]


@pytest.mark.parametrize(("row", "prompt"), MEANINGS)
def test_a_row_gives_the_prompt_that_its_authors_meant(tmp_path, row, prompt):
    assert read(tmp_path, row)[0].prompt() == prompt


def test_tables_give_the_same_prompts_and_name_what_they_leave(tmp_path, caplog):
    rows = [
        {"prompt": "Q", "history": [["H", "A"]], "tools": [{"name": "f"}], "reply": "R", "n": 1},
        {"prompt": "P", "history": [], "tools": [{"name": "g", "about": "G"}], "reply": "", "n": 2},
    ]
    expected = read(tmp_path, *rows)
    pd.DataFrame(rows).to_parquet(tmp_path / "p.parquet")
    pd.DataFrame(rows).to_csv(tmp_path / "p.csv", index=False)
    assert read_prompts(tmp_path / "p.parquet") == read_prompts(tmp_path / "p.csv") == expected
    assert caplog.text.count("Not in the prompts: 'reply'.") == 3
    caplog.clear()
    bare = read(tmp_path, *rows, ignore=["Reply", "history", "tools"])
    assert ([c.prompt() for c in bare], caplog.text) == (["Q", "P"], "")


def test_a_template_places_fields_and_leaves_other_braces(tmp_path):
    row = {"input": "", "context": "C {prompt}", "tests": ["a", "b"], "answer": "A"}
    (found,) = read(tmp_path, row, template="{row.context}: {row.tests} \\boxed{answer}")
    assert found.prompt() == "C {prompt}: a\nb \\boxed{answer}"
    with pytest.raises(SpecdecError, match="no field 'contest'"):
        read(tmp_path, row, template="{row.contest}")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"conversations": []}, "empty prompt"),
        ({"conversations": shared(("gpt", "A"))}, "no message from the user"),
        ({"turns": ["FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE USING"]}, "placeholder"),
        ({"input": "", "context": "C"}, "asks nothing"),
        ({"prompt": "Q", "images": ["a.png"]}, "no image file"),
        ({"prompt": "Q", "history": "long"}, "pairs"),
        ({"prompt": "Q", "tools": "hammer"}, "no JSON object"),
        (request("embeddings", input="Q"), "writes no text"),
    ],
)
def test_unusable_rows_are_counted_and_can_be_skipped(tmp_path, caplog, row, cause):
    rows, counted = [{"prompt": "a"}, row, row], r"2 of 3 rows \(line 2, line 3\)"
    with pytest.raises(SpecdecError, match=f"{cause}.*data.skip_unusable=true .*{counted}"):
        read(tmp_path, *rows)
    assert [c.prompt() for c in read(tmp_path, *rows, skip_unusable=True)] == ["a"]
    assert "2 of 3 rows" in caplog.text


def test_the_hash_has_all_that_is_in_a_prompt_and_keeps_its_released_form(tmp_path):
    plain = {"id": 1, "messages": chat("u:Q", "a:", "t:R", "u:P")}
    released = [["1", "", ["P"], ["user", "Q"], ["assistant", ""], ["tool", "R"]]]
    digest = hashlib.sha256(json.dumps(released).encode()).hexdigest()
    assert prompt_hash(read(tmp_path, plain)) == digest
    changes = [{}, {"tools": [FUNCTION]}, {"messages": [*CALLED, *chat("u:P")]}]
    changes += [{"chat_template_kwargs": {"a": value}} for value in (1, 2)]
    assert len({prompt_hash(read(tmp_path, plain | change)) for change in changes}) == 5


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_large_data_set_is_streamed_or_refused_but_never_fetched(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.delattr(datasets.DatasetBuilder, "download_and_prepare")
    (repo := tmp_path / "repo").mkdir()
    for split, count in (("train", 2000), ("test", 2)):
        rows = datasets.Dataset.from_dict({"prompt": [f"p{i}" for i in range(count)]})
        (rows.to_json if kind == "jsonl" else rows.to_parquet)(repo / f"{split}.{kind}")
    for limit in ("MAX_DOWNLOADED", "MAX_STREAMED"):
        monkeypatch.setattr(f"specdec.prompts.data_sets.{limit}", 4000)
    for split, expected in [("train[1:3]", ["p1", "p2"]), ("test", ["p0", "p1"])]:
        assert [c.prompt() for c in read_prompts(name=str(repo), split=split)] == expected
    for split, cause in [("train", "Stream its first"), ("train[:5%]", "range"), (None, "splits")]:
        with pytest.raises(SpecdecError, match=cause):
            read_prompts(name=str(repo), split=split)
