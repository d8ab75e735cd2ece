"""The entry point: gives the help, or picks the command."""

import atexit
import difflib
import gc
import importlib.metadata
import sys

from specdec.cli.help import COMMANDS, command_help, overview


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if not words or "-h" in words or "--help" in words:
        print(command_help(words[0]) if words and words[0] in COMMANDS else overview())
        return 0
    if words == ["--version"]:
        print(importlib.metadata.version("specdec"))
        return 0
    if argv is None:  # the process is ours
        gc.disable()  # until `launch` has imported the command
        atexit.register(gc.freeze)  # or Python would collect once more as it ends
    from specdec.cli import launch  # it loads Hydra, which the help need not wait for

    if words[0] not in COMMANDS:
        close = difflib.get_close_matches(words[0], COMMANDS, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else f"Choose: {', '.join(COMMANDS)}."
        return launch.fail(f"Unknown command {words[0]!r}. {advice}")
    return launch.run_command(words[0], words[1:])
