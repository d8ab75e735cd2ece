import json
from collections import Counter

import pytest

from specdec import SpecdecError
from specdec.prompts import Conversation, read_prompts, select_prompts

CLEAN = (
    '{"id": 1, "category": "chat", "prompt": "Café, “naïve” 100%"}\n'
    '{"id": 2, "turns": ["One", "Two"]}\n'
)
EXPECTED = [
    Conversation("1", "chat", ("Café, “naïve” 100%",)),
    Conversation("2", "", ("One", "Two")),
]


def read(tmp_path, data):
    (tmp_path / "p.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_prompts(tmp_path / "p.jsonl")


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n  \n"),
        CLEAN.replace("\n", "\n\ufeff"),
        CLEAN.replace('"prompt"', '"Prompt"'),
        CLEAN.replace('"prompt"', '"question"'),
        CLEAN.replace('"prompt"', '"question": "unused", "prompt"'),
        json.dumps([json.loads(line) for line in CLEAN.splitlines()], indent=2).encode("utf-16"),
        CLEAN.replace(": 1,", ": 1.0,").replace('"chat"', '" chat "'),
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
    ],
    ids=lambda data: str(len(data)),
)
def test_files_as_people_save_them(tmp_path, data):
    assert read(tmp_path, data) == EXPECTED


def test_a_line_separator_inside_a_prompt_is_text(tmp_path):
    assert read(tmp_path, '{"prompt": "a\u2028b\x85c"}')[0].turns == ("a\u2028b\x85c",)


def test_an_instruction_is_joined_to_its_input(tmp_path):
    rows = '[{"instruction": "Sort", "input": "2 1"}, {"instruction": "Sing", "input": ""}]'
    assert [c.turns for c in read(tmp_path, rows)] == [("Sort\n\n2 1",), ("Sing",)]
    with pytest.raises(SpecdecError, match="item 1 has an empty prompt"):
        read(tmp_path, rows.replace("Sort", ""))


def test_ids_survive_reordering_and_stay_unique(tmp_path):
    a, b = (json.dumps({"prompt": text}) for text in "ab")
    forwards, backwards = (read(tmp_path, "\n".join(lines)) for lines in ([a, b, a], [b, a]))
    assert forwards[:2] == backwards[::-1]
    assert len({conversation.prompt_id for conversation in forwards}) == 3


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "is not JSON"),
        (b"[" * 100_000, "is nested over 100 levels"),
        (b'{"prompt": "a", "b": ' + b"[" * 101 + b"]" * 101 + b"}", "is nested over 100 levels"),
        (b'{"messages": [{"role": "system", "content": "a"}]}', "has no message from the user"),
        (b'{"messages": [{"role": "user"}]}', "has a message that is not text"),
        (b'["a"]', "is not an object"),
        (b'{"answer": "a"}', "needs either .* 'answer'"),
        (b'{"prompt": "a", "turns": ["b"]}', "needs either"),
        (b'{"prompt": null}', "has an empty prompt"),
        (b'{"prompt": 5}', "has a prompt that is not text"),
        (b'{"turns": ["a", " "]}', "has an empty prompt"),
        (b'{"prompt": "\\ud83d"}', "has half"),
        (b'{"prompt": "a", "prompt": "b"}', "is not JSON .it gives the key 'prompt' twice"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(SpecdecError, match=f"line 3 {cause}"):
        read(tmp_path, CLEAN.encode() + line)


def test_missing_empty_and_huge_files(tmp_path):
    with pytest.raises(SpecdecError, match="No such file"):
        read_prompts(tmp_path / "absent.jsonl")
    with pytest.raises(SpecdecError, match="no prompts"):
        read(tmp_path, "\n")
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(300 << 20)
    with pytest.raises(SpecdecError, match="over 256 MB"):
        read_prompts(tmp_path / "huge.jsonl")


def test_a_sample_gives_each_category_its_share():
    names = ["a"] * 60 + ["b"] * 30 + ["c"] * 10
    everything = [Conversation(str(i), name, ("x",)) for i, name in enumerate(names)]
    first, again, other = (select_prompts(everything, limit=10, seed=seed) for seed in (0, 0, 1))
    assert Counter(conversation.category for conversation in first) == {"a": 6, "b": 3, "c": 1}
    assert first == again != other
    assert select_prompts(everything, ["c", "b"]) == everything[60:]
    with pytest.raises(SpecdecError, match=r"'d'.*a, b, c"):
        select_prompts(everything, ["d"])


def test_the_built_in_prompts():
    categories = Counter(conversation.category for conversation in read_prompts())
    assert set(categories) == {"maths", "code", "chat", "summarising", "editing"}
    assert categories.total() == 24


def test_a_repeated_id_never_takes_anothers_name(tmp_path):
    rows = [json.dumps({"id": name, "prompt": "Hi"}) for name in ("a", "a", "a#2", "a#3", "a")]
    (file := tmp_path / "p.jsonl").write_text("\n".join(rows))
    ids = [conversation.prompt_id for conversation in read_prompts(file)]
    assert (ids[:2], len(set(ids))) == (["a", "a#2"], 5)
