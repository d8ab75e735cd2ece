"""Looks after what Hydra and its launchers leave in a sweep's folder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from specdec.store.files import keep_out_of_git, write_bytes, write_text
from specdec.store.home import without_home


@contextmanager
def keeping_sweep_record(default: str) -> Iterator[Callable[[str | None], str]]:
    """Yields the resolver of the sweep's folder, which Hydra calls before it writes there.

    Hydra rewrites multirun.yaml before any job can refuse a folder that holds another sweep.
    """
    earlier: dict[Path, bytes | None] = {}

    def resolve(given: str | None) -> str:
        record = Path(given or default, "multirun.yaml")
        earlier.setdefault(record, record.read_bytes() if record.is_file() else None)
        return given or default

    succeeded = False
    try:
        yield resolve
        succeeded = True
    finally:
        for record, before in earlier.items():
            with suppress(OSError, yaml.YAMLError):  # a full disk has been reported already
                if (logs := record.with_name(".submitit")).is_dir():
                    keep_out_of_git(logs)
                if before is not None and not succeeded:
                    write_bytes(record, before)
                else:
                    write_text(record, _without_places(record.read_bytes()))


def _without_places(record: bytes) -> str:
    config = yaml.safe_load(record) or {}
    for name in ("cwd", "config_sources"):
        config.get("hydra", {}).get("runtime", {}).pop(name, None)
    return without_home(yaml.safe_dump(config, sort_keys=False, allow_unicode=True, width=1 << 30))
