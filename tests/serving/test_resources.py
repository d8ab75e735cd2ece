"""The server's memory and its disk."""

import errno
from types import SimpleNamespace

import pytest
from support.servers import serving

from specdec import SpecdecError
from specdec.report.traffic import traffic_tables
from specdec.serving import budgets, records
from specdec.store.kinds import REQUESTS, SERVED, SERVED_FORMAT

GB = 10**9


def chat_bytes(tokens):
    """Of Qwen3.8-27B: 16 layers of 4 heads of 256 in float16, and 48 recurrent states."""
    return tokens * 16 * 2 * 4 * 256 * 2 + 48 * 48 * 128 * 128 * 4


@pytest.mark.parametrize(("device", "keeps_prefix"), [(23 * GB, True), (19 * GB, False)])
def test_the_budgets_fit_beside_the_weights_and_hold_a_long_chat(monkeypatch, device, keeps_prefix):
    monkeypatch.setattr("mlx.core.device_info", lambda: {"total_memory": device})
    monkeypatch.setattr(budgets, "cache_size", lambda target: chat_bytes)
    target = SimpleNamespace(network=SimpleNamespace(nbytes=15 * GB), context_length=2**18)
    running, stored = budgets.default_budgets(target)
    assert chat_bytes(34_096) <= running <= device - 15 * GB - stored
    assert (chat_bytes(30_000) <= 7 / 8 * stored) == keeps_prefix


def test_a_full_disk_loses_records_and_no_answer(model, tmp_path, monkeypatch):
    def fill_disk(path, line):
        with path.open("ab") as file:
            file.write(b'{"request_id": ')
        raise OSError(errno.ENOSPC, "No space left on device")

    manifest = {"drafter": None, "synthetic": False, "lossy": False}
    SERVED_FORMAT.write(tmp_path / SERVED, manifest)
    with serving(model, observers=[records.Recorder(tmp_path / REQUESTS, None)]) as server:
        answers = [server.chat().choices]
        with monkeypatch.context() as patch:
            patch.setattr(records, "append_line", fill_disk)
            answers += [server.chat().choices for _ in range(3)]
        answers.append(server.chat().choices)
    assert answers == answers[:1] * 5
    table = traffic_tables(tmp_path)[0]
    assert table.rows[0][1] == "2" and "lacks 3 answers" in table.notes[-1]

    first, second = (tmp_path / REQUESTS).read_text().splitlines(keepends=True)
    (tmp_path / REQUESTS).write_text(first + second[:50])  # as while the server writes it
    assert traffic_tables(tmp_path)[0].rows[0][1] == "1"
    (tmp_path / REQUESTS).write_text(first + second.strip())
    assert traffic_tables(tmp_path)[0].rows[0][1] == "2"
    (tmp_path / REQUESTS).write_text(f"{first}\n{second}\n".replace("\n", "\r"))
    assert traffic_tables(tmp_path)[0].rows[0][1] == "2"
    for damaged in (first[:50], "{}", "7", "\0" * 9):
        (tmp_path / REQUESTS).write_text(f"{first}{damaged}\n{second}")
        with pytest.raises(SpecdecError, match=r"Line 2 of .*requests\.jsonl is damaged"):
            traffic_tables(tmp_path)
