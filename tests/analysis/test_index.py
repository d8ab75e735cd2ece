import json
from html.parser import HTMLParser

import pandas as pd
import pytest
from support.made_up_runs import write_run

import specdec
from specdec import write_report
from specdec.report.headroom import _imagined_ms

AWKWARD = '</pre><script>alert(1)</script><img src="x"> & {{ 7 * 7 }}\n"'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_text_stays_text(tmp_path):
    write_run(tmp_path / "r", [[1, 2]] * 2, categories=(AWKWARD, "b"), drafter=AWKWARD)
    file = tmp_path / "r/generations.jsonl"
    new, old = map(json.loads, file.read_text().splitlines())
    new["pieces"] = [["A", "plain"], [AWKWARD, "accepted"], ["!", "corrected", AWKWARD]]
    file.write_text(f"{json.dumps(new)}\n{json.dumps(old | {'text': 'an older answer'})}\n")
    ((_, _, drawn),) = write_report(tmp_path / "r", tmp_path)

    page = Page((tmp_path / "index.html").read_text())
    assert f"A{AWKWARD}!" in page.text and "an older answer" in page.text
    assert [own["data-proposed"] for _, own in page.tags if "data-proposed" in own] == [AWKWARD]
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    sources = [own["src"][:15] for _, own in page.tags if "src" in own]
    assert sources == ["data:image/png;"] * len(drawn) != []


def test_what_a_perfect_gate_a_free_drafter_and_free_rows_would_take():
    table = specdec.CostTable({}, {0: {1: 10, 5: 18}}, {"any": {0: {1: 1, 4: 4}}}, kind="written")
    rounds = {"round": [0, 1], "rows": 5, "accepted": [4, 1], "context": 9, "other_ms": 1.0}
    rounds |= {"draft_ms": [30.0, 4.0], "verify_ms": 36.0}  # twice the table's
    found = _imagined_ms(pd.DataFrame(rounds), table.prices("any"))
    assert found == pytest.approx([30 + 36 + 1 + 24 + 2, 72 + 2, 34 + 40 + 2])
