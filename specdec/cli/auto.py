"""`drafter=auto`: the first of a target's listed drafters that fits it, or else a lookup."""

import logging
import re
import shlex
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from specdec.checkpoints.checkpoint import Checkpoint, find_checkpoint
from specdec.checkpoints.saved_model import Record
from specdec.checkpoints.weight_files import read_index
from specdec.cli.arguments import shipped, split_arguments
from specdec.cli.classes import check_named_classes, make
from specdec.cli.hints import option_word
from specdec.errors import SpecdecError
from specdec.options.config import compose_config
from specdec.speculation import Drafter, traits_of
from specdec.target import Target

log = logging.getLogger(__name__)

LOOKUP, OWN_HEAD = "drafter=ngram", "drafter=mtp"
SHAPE = ("hidden_size", "num_hidden_layers", "vocab_size")
# A list may come from someone's file, so its words reach nothing but the drafter.
CHOOSES_DRAFTER = re.compile(r"\+*(experiment|drafter(\.[\w.]+|@drafter\.[\w.]+)?)=[^$]*")
BASE_MODEL = re.compile(r"^base_model:[\s-]*(\S+)", re.MULTILINE)  # in a model card


def auto_drafter(target: Target) -> Drafter:
    """The drafter that `drafter=auto` takes for this target."""
    entries = listed_drafters(find_checkpoint(target.source))
    return first_fitting(entries, target.name, lambda: target)[1]


def listed_drafters(checkpoint: Checkpoint, given: Collection[str] = ()) -> list[str]:
    """The options that choose each drafter, best first: those `given`, or else those of the named
    target that the checkpoint is a copy of, or else its own MTP head. A lookup is always there."""
    entries = list(given) or named_original(checkpoint).get("drafters", [])
    if not entries and _has_mtp_head(checkpoint.folder):
        entries = [OWN_HEAD]
    for entry in entries:
        if not entry.split() or not all(map(CHOOSES_DRAFTER.fullmatch, entry.split())):
            raise SpecdecError(
                f"target.drafters has {entry[:60]!r}, which is no choice of a drafter. "
                "Write its options, as in 'drafter=mtp drafter.weights=q8'."
            )
    return list(dict.fromkeys([*entries, LOOKUP]))


def first_fitting(
    entries: list[str], path: str, load: Callable[[], Target]
) -> tuple[dict[str, Any], Drafter]:
    """Its config, and the drafter. The target is loaded only for one that must be tried on it."""
    for entry in entries:
        words = [option_word("target.path", path), *entry.split()]
        node = compose_config(split_arguments(words).overrides).drafter
        check_named_classes(node, [])
        drafter = make(node, Drafter)  # type: ignore[type-abstract]
        if traits_of(drafter).attaches:
            target = load()
            try:
                drafter.attach(target)
            except SpecdecError as error:
                log.warning("drafter=auto passes over %s. %s", entry, error)
                continue
        log.info("drafter=auto takes %s (%s).", drafter.name, shlex.join(entry.split()))
        return node, drafter
    raise AssertionError("a lookup fits every target")


def named_original(checkpoint: Checkpoint) -> dict[str, Any]:
    """The config of the named target that has its shape, unless its name is another model's.

    Models of one family may share a shape. A folder that names no source goes by its shape alone.
    """
    targets = dict(sorted(shipped("target").items()))
    if same := [target for target in targets.values() if target["path"] == checkpoint.name]:
        return same[0]
    architecture = checkpoint.read_architecture()
    written = architecture.settings | architecture.aliases
    shape, source = [written.get(key) for key in SHAPE], _source_name(checkpoint)
    for name, target in targets.items():
        names = name, Path(target["path"]).name
        is_named = source is None or any(_letters(n) in _letters(source) for n in names)
        if target.get("shape") == shape and is_named:
            return target
    return {}


def _source_name(checkpoint: Checkpoint) -> str | None:
    """Its hub name, or the one that `specdec quantize` or `mlx_lm.convert` left in its folder."""
    if checkpoint.commit:
        return checkpoint.name
    names = []
    with suppress(SpecdecError):
        names.append(Record.load(checkpoint.folder).source.get("model", ""))
    with suppress(OSError, ValueError):
        names += BASE_MODEL.findall((checkpoint.folder / "README.md").read_text("utf-8"))
    return next((name for name in names if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)), None)


def _letters(name: str) -> str:
    return re.sub(r"[-_]", "", name.lower())


def _has_mtp_head(folder: Path) -> bool:
    return any("mtp." in name for name in read_index(folder)) or any(folder.glob("*mtp*"))
