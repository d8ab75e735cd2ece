"""Hashes the code and weights of drafters, gates and rules, to detect that one has changed."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from specdec.speculation.protocols import Stateful
from specdec.store.sources import code_digest, short_hash
from specdec.target import Target


def code_of(*parts: object) -> str:
    """A hash of their source, and of that of the drafters and gates inside them."""
    return code_digest(type(part) for part in _within(parts) if not isinstance(part, Target))


def weights_of(*parts: object) -> str | None:
    """A hash of every model and checkpoint that they hold, once they are attached."""
    digests = {
        part.digest if isinstance(part, Target) else getattr(part, "checkpoint_digest", None)
        for part in _within(parts)
    }
    found = sorted(filter(None, digests))
    return short_hash(found) if found else None


def _within(parts: tuple[object, ...]) -> Iterator[object]:
    seen: set[int] = set()
    waiting = [part for part in parts if part is not None]
    while waiting:
        part = waiting.pop()
        if id(part) not in seen:
            seen.add(id(part))
            yield part
            if not isinstance(part, Target):
                for value in getattr(part, "__dict__", {}).values():
                    waiting += _parts_in(value)


def _parts_in(value: object) -> list[object]:
    """The drafters, gates and targets in an attribute. It stops at the first item of another
    kind, since what a drafter has learned can be large."""
    if isinstance(value, dict):
        items: Iterable[object] = value.values()
    else:
        items = value if isinstance(value, list | tuple) else [value]
    return list(takewhile(lambda item: isinstance(item, Stateful | Target), items))
