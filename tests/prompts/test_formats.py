import gzip
import json

import datasets
import numpy as np
import pandas as pd
import pytest
import yaml

from specdec import SpecdecError
from specdec.prompts import Conversation, read_prompts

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
    given = encoding if encoding == "cp1252" else None  # four such letters are too few to tell by
    assert read(tmp_path, name, text.encode(encoding), encoding=given) == EXPECTED


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [
        ("cp1252", "Où est la bibliothèque, et à quelle heure ferme-t-elle ?"),
        ("cp1251", "Почему небо голубое?"),
        ("cp1253", "Γιατί είναι μπλε η θάλασσα;"),
        ("gb18030", "天空为什么是蓝色的"),
        ("cp932", "空が青い理由を、子供にも分かるように説明してください。"),
        ("cp949", "하늘은 왜 파란가요?"),
    ],
)
def test_a_code_page_is_detected_and_named(tmp_path, caplog, encoding, prompt):
    text = f'id,prompt\r\n1,"{prompt}"\r\n'
    assert read(tmp_path, "p.csv", text)[0].turns == (prompt,)
    assert read(tmp_path, "p.csv", "prompt\nBMW?")[0].turns == ("BMW?",)
    assert caplog.text == ""
    assert read(tmp_path, "p.csv", text.encode(encoding))[0].turns == (prompt,)
    assert f"read as {encoding}" in caplog.text


def test_utf8_with_a_stray_byte_is_never_read_in_silence(tmp_path, caplog):
    data = "prompt\nCafé\nIt".encode() + b"\x92s"
    assert read(tmp_path, "p.csv", data)[1].turns == ("It\u2019s",)
    assert "read as cp1252. If that is wrong, give data.encoding=" in caplog.text
    with pytest.raises(SpecdecError, match="line 3 is not utf-8"):
        read(tmp_path, "p.csv", data, encoding="utf-8")


def test_a_huge_yaml_file_is_refused_unparsed(tmp_path):
    with pytest.raises(SpecdecError, match=r"over 32 MB.*JSON Lines"):
        read(tmp_path, "p.yaml", "- " + "a" * (33 << 20))


def test_a_given_encoding_is_obeyed(tmp_path):
    data = "Hi\nZażółć gęślą jaźń".encode("cp1250")
    assert read(tmp_path, "p.txt", data, encoding="cp1250")[1].turns == ("Zażółć gęślą jaźń",)
    for encoding, cause in [("utf-8", "line 2 is not utf-8"), ("zip", "Unknown data.encoding")]:
        with pytest.raises(SpecdecError, match=cause):
            read(tmp_path, "p.txt", data, encoding=encoding)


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
        ("p.txt", FRAME.to_csv()),
        ("p.json", FRAME.to_json()),
        ("p.jsonl", json.dumps(FRAME.to_dict("list"))),
        ("p.yaml", yaml.safe_dump(FRAME.to_dict("records"))),
        ("p.yml", yaml.safe_dump({"prompts": FRAME.to_dict("records")})),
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
        ("p.txt", '[\n "[INST] a, b",\n "More"\n]'),
        ("p.json", '{"question": ["[INST] a, b", "More"], "answer": [1, 2]}'),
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
        ("prompt,category\na,b\n# c\n", "line 3 starts with #"),
        ("PK\x03\x04rest", "not plain text"),
    ],
)
def test_an_ambiguous_spreadsheet_gets_its_line_and_cause(tmp_path, data, cause):
    with pytest.raises(SpecdecError, match=cause):
        read(tmp_path, "p.csv", data)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("p.json", '{"prompt": ["a", "b"]}', "may be prompts or the turns of one"),
        ("p.json", '{"id": [1], "prompt": ["a", "b"]}', "may be prompts or the turns of one"),
        ("p.txt", "Prompt\nWhy?\n", "line 1 may be a header"),
        ("p.txt", "- prompt: a\n  category: b\n", "may be YAML"),
        ("p.txt", "{'prompt': 'a'}\n", "not JSON"),
        ("p.xml", "<prompt>a</prompt>", "not plain text"),
        ("p.yaml", "- prompt: a\n  prompt: b", "line 2 gives the key 'prompt' a second time"),
        ("p.yaml", "- {id: 010, prompt: a}", "base 8"),
    ],
)
def test_a_file_with_two_readings_is_refused(tmp_path, name, data, cause):
    with pytest.raises(SpecdecError, match=cause):
        read(tmp_path, name, data)


@pytest.mark.parametrize(
    ("name", "data", "turns"),
    [
        ("p.csv", 'prompt,category\n"a\n#b",c\n"#d"\n#e,f', [("a\n#b",), ("#d",), ("#e",)]),
        ("p.json", '{"turns": ["a", "b"], "reference": ["c", "d"]}', [("a", "b")]),
        ("p.json", '{"id": 1, "prompt": ["a", "b"]}', [("a", "b")]),
        ("p.jsonl", '{"prompt": ["a", "b"]}', [("a", "b")]),
        ("p.json", '{"turns": [["a", "b"], ["c"]], "id": [1, 2]}', [("a", "b"), ("c",)]),
        ("p.txt", "Question, then answer.\ntext", [("Question, then answer.",), ("text",)]),
    ],
)
def test_a_file_with_one_reading_is_not(tmp_path, name, data, turns):
    assert [c.turns for c in read(tmp_path, name, data)] == turns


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


def test_a_markdown_fence_round_a_table_is_no_prompt(tmp_path):
    table = 'prompt,category\n"Fix this:\n```\nx =\n```",code\nHello,chat\n'
    (file := tmp_path / "p.csv").write_text(f"```csv\n{table}```\n")
    assert [c.turns[0] for c in read_prompts(file)] == ["Fix this:\n```\nx =\n```", "Hello"]
