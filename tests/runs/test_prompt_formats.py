import gzip
import json

import datasets
import numpy as np
import pandas as pd
import pytest

from specdec import SpecdecError
from specdec.runs import Conversation, read_prompts

TEXTS = ['Café, “naïve” "100%"; a\tb', "Two\nlines", "007"]
EXPECTED = [Conversation(str(i), "chat", (text,)) for i, text in enumerate(TEXTS)]
FRAME = pd.DataFrame({"id": range(3), "prompt": TEXTS, "category": "chat"})


def read(tmp_path, name, data, **options):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_prompts(tmp_path / name, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("name", "delimiter"), [("p.csv", ","), ("p.CSV", ";"), ("p.tsv", "\t")])
@pytest.mark.parametrize("title", ["", "My prompts, 2026\n\n", "Prompt\n", "sep=;\n"])
def test_spreadsheets_as_people_save_them(tmp_path, name, delimiter, encoding, title):
    text = FRAME.rename(columns={"prompt": " PROMPT"}).to_csv(sep=delimiter, index=False)
    text = (title + text + f"{delimiter * 2}\n\n").replace("\n", "\r\n")
    assert read(tmp_path, name, text.encode(encoding)) == EXPECTED


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("p.parquet", FRAME.to_parquet()),
        ("p.json", FRAME.to_json(orient="records", indent=2)),
        ("p.json", json.dumps({"data": FRAME.to_dict("records")}, indent=2)),
        ("p.jsonl.gz", gzip.compress(FRAME.to_json(orient="records", lines=True).encode())),
        ("p.txt", FRAME.to_json(orient="records", lines=True)),
        ("p.txt", ("Title\n" + FRAME.to_csv(sep="\t", index=False)).encode("utf-16")),
        ("p.csv", FRAME.to_csv() + FRAME[:0].to_csv()),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_every_format_gives_the_same_prompts(tmp_path, name, data):
    assert read(tmp_path, name, data) == EXPECTED


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("p.txt", "\ufeff[INST] a, b\r\n\r\nMore\r\n"),
        ("p.csv", "Question\n[INST] a, b\nMore\n"),
        ("p.json", '["[INST] a, b", "More"]'),
    ],
)
def test_bare_prompts_keep_their_commas_and_brackets(tmp_path, name, data):
    assert [c.turns for c in read(tmp_path, name, data)] == [("[INST] a, b",), ("More",)]


def test_messages_become_a_history_and_the_last_user_turn(tmp_path):
    chat = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Why?")]
    messages = [{"role": role, "content": text} for role, text in chat]
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    shared = [{"from": names[role], "value": text} for role, text in [*chat, ("assistant", "So.")]]
    for name, data in [
        ("a.jsonl", json.dumps({"messages": messages})),
        ("b.jsonl", json.dumps({"conversations": shared})),
        ("c.csv", pd.DataFrame({"messages": [messages]}).to_csv()),
        ("e.csv", pd.DataFrame({"prompt": [np.array(messages)]}).to_csv()),
        ("d.parquet", pd.DataFrame({"prompt": [messages]}).to_parquet()),
    ]:
        (conversation,) = read(tmp_path, name, data)
        assert conversation.messages() == messages


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("id,prompt\n1,a\n2,b, c\n", "line 3 has 3 cells"),
        ('id,prompt\n1,"a\nb"\n2,"c\n3,d\n', "line 4 has a quote"),
        ("id,prompt\n1,\n", "line 2 has an empty prompt"),
        ("prompt,Prompt\na,b\n", "line 1 has two columns 'prompt'"),
        ("question,instruction\na,b\n", "line 2 needs either .* data.column"),
        ("\nWhy?,Because\n", "line 2: no header"),
        ("id,type,content\n1,code,a\n2,question,b\n3,code,c\n", "line 1: no header"),
        ("turns\n['a' b]\n", "line 2 has a list in 'turns'"),
        ("PK\x03\x04rest", "not plain text"),
    ],
)
def test_an_ambiguous_spreadsheet_gets_its_line_and_cause(tmp_path, data, cause):
    with pytest.raises(SpecdecError, match=cause):
        read(tmp_path, "p.csv", data)


def test_turns_as_numpy_prints_them(tmp_path):
    turns = ("it's 'a' 'b'", 'say "c" {d} ' * 9)
    (conversation,) = read(tmp_path, "p.csv", pd.DataFrame({"turns": [np.array(turns)]}).to_csv())
    assert conversation.turns == turns


def test_a_chosen_column_wins(tmp_path):
    (conversation,) = read(tmp_path, "p.csv", "prompt,Ask me\na,b\n", column="ask me")
    assert conversation.turns == ("b",)


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("p.txt", lambda: "a\n" * 1_000_001, "over 1,000,000 rows"),
        ("p.parquet", lambda: pd.DataFrame({"prompt": ["a"] * 1_000_001}).to_parquet(), "rows"),
        ("p.txt", lambda: "a" * (17 << 20), "line 1 has over 16,777,216 characters"),
        ("p.jsonl.gz", lambda: gzip.compress(bytes(1 << 20)) * 300, "over 256 MB"),
        ("p.parquet", lambda: FRAME.to_parquet()[:-9], "not whole Parquet"),
    ],
)
def test_limits(tmp_path, name, make, cause):
    with pytest.raises(SpecdecError, match=cause):
        read(tmp_path, name, make())


def test_data_sets_by_split_and_column(tmp_path, monkeypatch):
    """A folder laid out as a hub repository takes the same way through `datasets`."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (repo := tmp_path / "repo").mkdir()
    FRAME.rename(columns={"prompt": "ask"}).to_parquet(repo / "test.parquet")
    FRAME.rename(columns={"prompt": "ask"})[:1].to_parquet(repo / "train.parquet")
    assert read_prompts(name=str(repo), split="test", column="ask") == EXPECTED
    assert read_prompts(repo, split="test[:2]", column="ask") == EXPECTED[:2]
    with pytest.raises(SpecdecError, match="splits train, test"):
        read_prompts(repo)
    with pytest.raises(SpecdecError, match="but has 'id', 'ask'"):
        read_prompts(repo, split="test")
    with pytest.raises(SpecdecError, match=r"Cannot load the data set no/such .* data.path"):
        read_prompts(name="no/such")

    datasets.DatasetDict(test=datasets.Dataset.from_pandas(FRAME)).save_to_disk(tmp_path / "saved")
    assert read_prompts(tmp_path / "saved") == EXPECTED
