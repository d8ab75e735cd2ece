import io
import sys
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import pytest

from specdec import SpecdecError
from specdec.cli.arguments import split_arguments
from specdec.cli.terminal import guarded_output, visible
from specdec.engine import Engine


def test_only_tabs_and_line_ends_of_all_controls_get_through():
    shown = visible("".join(map(chr, range(0x3000))))
    assert {c for c in shown if unicodedata.category(c) == "Cc"} == {"\t", "\n"}
    assert visible("é\x1b[2J\r\n\u202e天") == "é\\x1b[2J\n\\u202e天"


def test_printing_works_in_any_encoding(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "latin-1"))
    with guarded_output():
        print("é天\x07", flush=True)
    assert stream.buffer.getvalue() == b"\xe9\\u5929\\x07\n"


def test_utf8_that_an_ascii_locale_could_not_decode():
    typed = "é天".encode().decode("ascii", "surrogateescape")
    arguments = split_arguments([f"prompt={typed}", f"stop={typed}"])
    assert (arguments.prompt, arguments.overrides) == ("é天", ["stop='é天'"])
    with pytest.raises(SpecdecError, match="Set LANG"):
        split_arguments([f"output_dir={typed}"])


def test_warnings_and_errors_spell_controls_out(cli):
    Path("a\x1b.csv").write_bytes("Почему небо голубое?".encode("cp1251"))
    warning, error = cli("run", "data.path=a\x1b.csv").err.splitlines()
    assert warning.startswith("a\\x1b.csv is not Unicode")
    assert error.startswith("specdec: a\\x1b.csv, line 1")


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "\\x1b[2J\n"), (False, "\x1b[2J\n")])
def test_an_answer_is_exact_in_a_pipe_and_harmless_on_a_terminal(
    cli, monkeypatch, is_terminal, shown
):
    def stream(engine, requests, original=Engine.stream):
        *_, last = original(engine, requests)
        yield SimpleNamespace(text="\x1b[2J", result=last.result)

    monkeypatch.setattr(Engine, "stream", stream)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert cli("generate", "prompt=hi", "drafter=none", "max_tokens=1").out == shown
