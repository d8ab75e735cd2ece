"""index.html: what it says, and how it behaves in a real browser."""

# ruff: noqa: RUF001

import json
import re
import shutil
from html.parser import HTMLParser
from unittest.mock import patch

import numpy as np
import pytest
from support.made_up_runs import write_run

from specdec import write_report

AWKWARD = '</noscript></div><script>alert(1)</script><img src="x"> & {{ 7 * 7 }}\n"'
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
FLAGS += ["--disable-background-networking", "--disable-component-update"]
PIECES = [
    ["Sure", "plain"],
    [",", "accepted"],
    [" Paris", "corrected", " Lyon is"],
    ["\n", "corrected", "."],
    ["", "corrected", "\ufffd"],
    ["😀", "accepted"],
    ["\u200d", "corrected", AWKWARD],
    [AWKWARD, "accepted"],
    [" end", "corrected"],  # as release 0.2 wrote the token after a tree's short branch
]
PROMPTS, WORST = 30, 17
SPREAD = np.random.default_rng(0).uniform(0.6, 1.6, PROMPTS)  # shared by the arms
SPREAD[WORST] = 2.5


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(file.read_text())
        self.words = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [given[attribute] for _, given in self.tags if attribute in given]


def write_arm(folder, name, speedup, noise=0.01, prompts=PROMPTS, config=(), **manifest):
    jitter = np.exp(noise * np.random.default_rng(list(name.encode())).normal(size=prompts))
    shares = SPREAD[:prompts] * jitter
    seconds = np.c_[shares / shares.mean() / speedup, np.ones(prompts)]
    config = {"name": name, **dict(config)}
    write_run(folder, seconds, config=config, job="j", created="2031-02-03T04:05:06", **manifest)


def add_text(folder):
    """Six tasks, a long id, the prompts and each token's kind."""
    file = folder / "generations.jsonl"
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    for i, line in enumerate(lines):
        line |= {"pieces": PIECES, "category": f"a task with a long name {i % 6}"}
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    asked = (
        {"prompt_id": f"p{i}", "turns": [f"Question {i}: {'x' * 200} {AWKWARD}"]}
        for i in range(len(lines))
    )
    text = "".join(json.dumps(line | {"opening": [], "images": 0}) + "\n" for line in asked)
    (folder / "prompt_texts.jsonl").write_text(text)


def report(folder, figures=(), **options):
    with patch("specdec.report.write.FIGURE_NAMES", figures):
        write_report(folder, folder / "report", **options)
    return Page(folder / "report/index.html")


def test_the_page_stands_alone_and_text_stays_text(tmp_path):
    write_arm(tmp_path / "r", AWKWARD, 1.5)
    add_text(tmp_path / "r")
    page = report(tmp_path, figures=["round_time"])
    assert "".join(text for text, *_ in PIECES) in page.text
    assert f"Question 3: {'x' * 200} {AWKWARD}" in page.text
    assert page.values("data-proposed") == [" Lyon is", ".", "\ufffd", AWKWARD] * PROMPTS
    corrected = [given for tag, given in page.tags if "corrected" in given.get("class", "")]
    assert sum("data-proposed" not in given for given in corrected) == PROMPTS  # in the keys
    assert [tag for tag, _ in page.tags if tag in ("script", "link")] == ["script"]
    assert [source[:15] for source in page.values("src")] == ["data:image/png;"]
    assert "2031-02-03" in page.text

    places, links = {f"#{id}" for id in page.values("id")}, set(page.values("href"))
    files = {file.name for file in (tmp_path / "report").iterdir()}
    assert links - places == files - {"index.html", "report.checksums.json"}


@pytest.mark.parametrize(
    ("arms", "expected"),
    [
        (
            {"Slow": (1.1,), "Best": (1.54,), "Next": (1.34,)},
            r"Best was fastest, at 1.54× .* lead is real. It ran 1.15× as fast as .*, Next \(",
        ),
        ({"Best": (1.5, 0.3), "Next": (1.45, 0.3)}, r"may be chance.* About \d+ prompts would"),
        ({"Best": (1.5,), "Next": (1.499,)}, "It is a tie, to within 5%"),
        ({"Best": (1.5,), "Next": (1.4,), "Wild": (1.39, 0.5)}, "real.* not clearly ahead of Wild"),
        ({"Best": (1.5, 0.01, 3)}, "not tested.* runner-up, plain decoding. An interval needs 4"),
        ({"Slow": (0.5,)}, "Plain decoding was fastest The lead is real. It ran 2.00× .*, Slow"),
    ],
)
def test_the_verdict(tmp_path, arms, expected):
    for name, given in arms.items():
        write_arm(tmp_path / name, name, *given)
    assert re.search(expected, report(tmp_path).words)


def test_only_like_is_ranked_with_like_and_always_against_plain(tmp_path):
    write_arm(tmp_path / "a", "Real", 1.2)
    write_arm(tmp_path / "b", "Made up", 3, synthetic=True)
    write_arm(tmp_path / "c", "Real", 2, config={"sampling": {"temperature": 1.0}})
    words = report(tmp_path, baseline="b").words
    assert "Real was fastest in 2 of 2 settings" in words
    assert re.findall(r"(\S+) was fastest, at (\S+)", words) == [
        ("Real", "1.20×"),
        ("Real", "2.00×"),
    ]


def test_old_records_say_what_they_lack(tmp_path):
    write_arm(tmp_path / "r", "Old", 1.5)
    page = report(tmp_path)
    assert "lack the prompts' text" in page.words and "are not coloured" in page.words
    file = tmp_path / "r/generations.jsonl"
    file.write_text(file.read_text().replace('"text": "x"', '"text": ""'))
    assert "only as token ids" in report(tmp_path).words


def test_a_large_run_keeps_its_slowest_and_fastest_prompts(tmp_path, monkeypatch):
    monkeypatch.setattr("specdec.report.answers.MAX_PROMPTS", 6)
    monkeypatch.setattr("specdec.report.answers.MAX_TOKENS", 2 * 21)
    write_arm(tmp_path / "r", "Only", 1.5, noise=0)
    add_text(tmp_path / "r")
    page, slowest_first = report(tmp_path), np.argsort(-SPREAD) + 1
    assert list(map(int, page.values("data-number"))) == [*slowest_first[:3], *slowest_first[-3:]]
    assert len(page.values("data-proposed")) == 2 * 4
    assert f"fastest 6 of {PROMPTS}" in page.words


def test_a_real_run_shows_its_prompts_and_confidences(cli, tmp_path):
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Why so?"}]
    (tmp_path / "p.jsonl").write_text(json.dumps({"messages": chat}))
    words = "data.path=p.jsonl", "drafter=synthetic", "gate=fixed", "costs=m1-max"
    assert cli("run", *words, "record_tokens=true", "output_dir=r").status == 0
    page = report(tmp_path / "r")
    assert "Be brief" in page.text and "Why so?" in page.text
    assert sum("entropy" in note for note in page.values("data-note")) == 12


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium")):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """Of a page with seven arms and six tasks."""
    folder = tmp_path_factory.mktemp("runs")
    speedups = {f"A drafter with a long name, number {i}": 1 + i / 20 for i in range(5)}
    for i, (name, speedup) in enumerate((speedups | {"Best": 1.54, "Next": 1.34}).items()):
        write_arm(folder / str(i), name, speedup)
        add_text(folder / str(i))
    report(folder, figures=["round_time"])
    return (folder / "report/index.html").as_uri()


def is_on_screen(element):
    """Whether all of it is in the window, with nothing over its middle."""
    return element.evaluate(
        """element => {
            const {left, top, right, bottom} = element.getBoundingClientRect();
            const hit = document.elementFromPoint((left + right) / 2, (top + bottom) / 2);
            return left >= 0 && top >= 0 && right <= innerWidth && bottom <= innerHeight
                && element.contains(hit);
        }"""
    )


@pytest.mark.slow
@pytest.mark.parametrize(("width", "height"), [(1280, 720), (390, 664)])
def test_in_a_browser(browser, address, width, height):
    is_phone, faults = width < 400, []
    size = {"width": width, "height": height}
    page = browser.new_page(viewport=size, has_touch=is_phone, offline=True)
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    page.on("request", lambda r: r.url.startswith((address, "data:")) or faults.append(r.url))
    page.goto(address)

    # The winner, its margin and the test of it are on the first screen.
    headline, finding = page.locator("h1"), page.locator(".finding").first
    assert headline.inner_text() == "Best was fastest, at 1.54× plain decoding"
    assert re.match("The lead is real. It ran 1.15× .* Next", finding.inner_text())
    assert is_on_screen(headline) and is_on_screen(finding)

    # One click opens the worst prompt, with every method's answer.
    page.get_by_role("link", name="the slowest").click()
    opened = page.locator("details[open]")
    assert is_on_screen(opened.locator("summary"))
    assert opened.locator(".asked").inner_text().startswith(f"Question {WORST}:")
    tops = [answer.bounding_box()["y"] for answer in opened.locator(".answers article").all()]
    assert len(tops) == 7 and (is_phone or tops[0] == tops[1] == tops[2])

    # Tab reaches a rejection, and the arrows reach any token.
    tip, focused = page.locator("#tip"), page.locator(":focus")
    for _ in range(5):
        page.keyboard.press("Tab")
        if focused.get_attribute("data-proposed"):
            break
    assert re.search(r"target chose .* Paris.*\n.*draft had .* Lyon is", tip.inner_text())
    above, below = sorted((focused.bounding_box(), tip.bounding_box()), key=lambda box: box["y"])
    assert above["y"] + above["height"] <= below["y"] and is_on_screen(focused)
    page.keyboard.press("ArrowLeft")
    assert focused.inner_text() == "," and "accepted" in tip.inner_text()

    # Every token has a width, and answers to a pointer or a finger.
    tokens = opened.locator(".text").first.locator("i").all()
    assert min(token.evaluate("t => t.getClientRects()[0].width") for token in tokens) > 4
    (tokens[4].tap if is_phone else tokens[4].hover)()
    assert re.search("the start of .*😀", tip.inner_text())
    (opened.locator("h3").first.tap if is_phone else opened.locator("h3").first.hover)()
    assert tip.is_hidden()

    # The prompts sort and filter.
    page.select_option("[name=order]", "fastest")
    page.click("#more")
    figures = [float(text[:-1]) for text in page.locator("summary .figure b").all_inner_texts()]
    assert len(figures) == PROMPTS and figures == sorted(figures, reverse=True)
    page.select_option("[name=method]", "Next")
    assert float(page.locator("summary .figure b").first.inner_text()[:-1]) < figures[0]
    page.fill("[name=find]", "question 21:")
    page.locator("details:visible summary").click()
    page.locator("details:visible .text i").first.wait_for()
    text = page.locator("details:visible .text").first.text_content()
    assert text == "".join(piece[0] for piece in PIECES)

    # With six tasks, a name and its overall result are in view together.
    page.fill("[name=find]", "")
    row = page.locator("#main ~ .scrolls").first.locator("tr", has_text="Best")
    row.evaluate("row => row.scrollIntoView({block: 'center', inline: 'start'})")
    name, overall = row.locator("td").nth(0), row.locator("td").nth(1)
    assert overall.inner_text().startswith("1.54") and is_on_screen(name) and is_on_screen(overall)
    row.locator("td").last.scroll_into_view_if_needed()
    assert is_on_screen(name)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert faults == []
