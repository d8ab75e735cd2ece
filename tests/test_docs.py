"""The docs' examples work as they are printed. tests/released runs those of 0.1.0."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from released.releases import SMALL, TARGET, V0_1
from support.tiny import write_checkpoint, write_tokenizer

ROOT = Path(__file__).parents[1]
FROZEN = "\n".join(file.read_text() for file in V0_1.examples.glob("*.*"))
# What each page's examples must print on a tiny random model.
PAGES = {
    "python": [r"Logprobs\(token=", r"^4 samples", r"a:I choose the$", r"Deep lookup +\d"],
    "engine": [r"^0 cancelled", r"^1 (max_tokens|end_token)", r"^[1-9]\d+ of \d+ tokens were"],
    "grammars": [r'^\{"animal": ".*", "legs": [024]\}$', r"^\d{4}\n(.*\n)*\d{4}$"],
    "your-own-drafter": [
        r"^[1-9]\d* tokens have a successor",
        r"RecycleDrafter .* 3/3",
        r"^The widest pass had [2-5] rows",
        r"^The gate kept up to [1-5] nodes",
        r"^OneLayerDrafter is trained",
    ],
    "tutorial": [r"^\d+ tokens in \d+ rounds", r"EchoDrafter .* 18/18", "Arms that took turns"],
    "hardware": [r"^Acceptance: measured, on SmolLM2-360M", r"^The drafter's time: estimated"],
    "gates": [r"TopThree is lossy"],
}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples(page, cli, tmp_path, capsys, monkeypatch):
    for name in (SMALL, TARGET):  # a folder is taken before a hub model of its name
        write_tokenizer(write_checkpoint(tmp_path / name, vocab_size=257), letters=None)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    text, printed = (ROOT / f"docs/{page}.md").read_text(), ""
    Path("prompts.jsonl").write_text("".join(f'{{"prompt": "Count to {n}."}}\n' for n in range(8)))
    names = {}
    exec(f"import specdec; target = specdec.load_target({TARGET!r})", names)
    for saved_as, kind, code in re.findall(
        r"(?:`(\w+\.(?:py|yaml))`\.\n\n)?```(\w+)\n(.*?)```", text, re.S
    ):
        if code in FROZEN and not saved_as:
            continue
        if saved_as:
            Path(saved_as).write_text(code)
        elif kind == "python":
            exec(code, names)
            printed += capsys.readouterr().out
        else:
            for line in code.replace("\\\n", "").splitlines():
                words = shlex.split(line.replace("drafter=mtp", "drafter=ngram"))[1:]  # none ships
                done = cli(*words, "max_tokens=16", defaults=False)
                assert done.status == 0, done.err
                printed += done.out
    assert [want for want in PAGES[page] if not re.search(want, printed, re.M)] == [], printed


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("experiments/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / name if name else page
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings]
            if not file.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
