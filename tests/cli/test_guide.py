"""The guide to writing a drafter prints the examples that tests/released runs."""

import re
from pathlib import Path

from released.home import EXAMPLES

GUIDE = (Path(__file__).parents[2] / "docs/your-own-drafter.md").read_text()


def test_every_example_in_the_guide_is_one_that_is_run():
    """An example that is new or changed since the release needs a test here that runs it."""
    programs = [EXAMPLES / f"{name}.py" for name in ("pairs", "your-own-drafter_2", "cell")]
    assert re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL) == [p.read_text() for p in programs]
    commands = (EXAMPLES / "your-own-drafter.sh").read_text().splitlines()
    assert re.findall(r"^specdec .*", GUIDE, re.MULTILINE) == commands
