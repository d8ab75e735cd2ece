import json
from html.parser import HTMLParser

from support.made_up_runs import write_run

from specdec import write_report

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
