"""The folder that one job writes: whose it is, who may write it now, and how far the job got."""

import logging
import os
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError
from specdec.store.checksums import (
    CHECKSUMS,
    changed_files,
    checksums_of,
    read_checksums,
    write_checksums,
)
from specdec.store.files import check_is_folder, locking
from specdec.store.formats import FileFormat
from specdec.store.kinds import INPUTS, JobKind
from specdec.store.turns import taking_turn

log = logging.getLogger(__name__)

LOCK = ".lock"
INPUTS_FORMAT = FileFormat(1)


class JobFolder(ABC):
    """Write to it only inside `hold`, which locks it and refuses another job's folder.

    A job's fingerprint has two parts, which each kind of job reads from its own records.
    Its *options* say which job it is: a folder with others is refused. Its *inputs* are what those
    options named at the time, such as prompts and weights: work on others is stale.
    """

    kind: JobKind

    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        self.path, self.options = path, options

    @abstractmethod
    def saved_options(self) -> Mapping[str, Any] | None:
        """None if no job of this kind has begun here."""

    def saved_inputs(self) -> Mapping[str, Any] | None:
        """The recorded inputs: empty if the job recorded none, and None if they are unreadable."""
        with suppress(SpecdecError):
            return INPUTS_FORMAT.read(self.path / INPUTS) if (self.path / INPUTS).exists() else {}
        return None

    def save_inputs(self, inputs: Mapping[str, Any]) -> None:
        INPUTS_FORMAT.write(self.path / INPUTS, inputs)

    def check_results(self) -> None:  # noqa: B027
        """For a job with no checksums: raises SpecdecError unless its results can be read."""

    @property
    def first_file(self) -> Path:
        return self.path / self.kind.files[0]

    @property
    def is_finished(self) -> bool:
        return (self.path / self.kind.files[-1]).exists()

    def has_inputs(self, inputs: Mapping[str, Any]) -> bool:
        """Whether the job ran on these inputs. An input that it did not record counts as equal."""
        saved = self.saved_inputs()
        return saved is not None and all(saved.get(k, v) == v for k, v in inputs.items())

    def is_current(self, inputs: Mapping[str, Any]) -> bool:
        """Whether the job has finished on these inputs, and its results are as it left them."""
        if not (self.is_finished and self.has_inputs(inputs)):
            return False
        try:
            if not (self.path / CHECKSUMS).exists():
                self.check_results()
            elif changed := changed_files(self.path, read_checksums(self.path / CHECKSUMS)):
                raise SpecdecError(f"{changed[0]} is missing, or has changed.")
        except SpecdecError as error:
            log.info("The finished job in %s cannot be used: %s", self.path, error)
            return False
        return True

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._check_owner()  # before the lock too, so that a refusal writes nothing
        with ExitStack() as stack:
            for new in reversed([p for p in (self.path, *self.path.parents) if not p.exists()]):
                new.mkdir(exist_ok=True)
                stack.callback(_remove_if_empty, new)
            if os.access(self.path, os.W_OK):  # finished work may be read-only
                self._lock(stack)
                self._check_owner()
            yield

    def set_aside(self) -> None:
        """Moves the job's files to earlier-1, earlier-2, ..., to make room for a new attempt."""
        # In this order, a crash here never leaves what looks like a whole job, or another's files.
        self._move_aside(list(self._matching(*self._job_files)), "Starting again.")

    def finish(self) -> None:
        """After the job's last file: lists its results, and removes what only a resume needs."""
        if self.kind.results:
            results = filter(Path.is_file, self._matching(*self.kind.results))
            write_checksums(self.path / CHECKSUMS, checksums_of(self.path, results))
        scratch = self._matching(*(f".{name}.*" for name in self._job_files))
        for file in {*self._matching(*self.kind.temporary), *filter(_ends_in_pid, scratch)}:
            file.unlink()

    @property
    def _job_files(self) -> tuple[str, ...]:
        """The job's files, last written first. The one that marks the folder as ours ends it."""
        first, *rest = self.kind.files
        listing = [CHECKSUMS] if self.kind.results else []
        return (*self.kind.temporary, *reversed(rest), *listing, first)

    def _move_aside(self, files: Iterable[Path], cause: str) -> None:
        spare = next(p for n in count(1) if not (p := self.path / f"earlier-{n}").exists())
        log.info("%s The earlier files move to %s.", cause, spare)
        for file in files:
            place = spare / file.relative_to(self.path)
            place.parent.mkdir(parents=True, exist_ok=True)
            file.rename(place)

    def _lock(self, stack: ExitStack) -> None:
        lock = self.path / LOCK
        if not stack.enter_context(locking(lock)):
            if not self.kind.waits:
                raise self._refusal(f"Another job is writing to {self.path}")
            log.info("Waiting for another job, which is writing to %s.", self.path)
            stack.enter_context(locking(lock, waits=True))
        stack.callback(lock.unlink, missing_ok=True)

    def _check_owner(self) -> None:
        check_is_folder(self.path, self.kind.option)
        if any(self._matching(*self.kind.foreign_markers)):
            raise self._refusal(f"{self.path} holds another kind of job, not {self.kind.holds}")
        # A running job claims its folder first, so its files are listed before its claim is read.
        patterns = ("[!.]*",) if self.kind.starts_empty else self._job_files
        taken = min(self._matching(*patterns), default=None)
        if (saved := self.saved_options()) is None:
            if taken:
                raise self._refusal(f"{self.path} holds other files, such as {taken.name}")
        elif difference := next(_differences(saved, self.options), None):
            raise SpecdecError(
                f"{self.path} holds {self.kind.holds} with other options: {difference}. "
                f"Use the same options, or choose another {self.kind.option}."
            )

    def _matching(self, *patterns: str) -> Iterator[Path]:
        return (file for pattern in patterns for file in self.path.glob(pattern))

    def _refusal(self, cause: str) -> SpecdecError:
        return SpecdecError(f"{cause}. Choose another {self.kind.option}.")


@contextmanager
def hold(*folders: JobFolder, threads: int | None = None) -> Iterator[None]:
    """Locks the folders, and then takes a turn at the cores, unless their kind needs none.

    In this order, a folder's refusal never waits. `threads` is as `taking_turn` has it.
    """
    with ExitStack() as stack:
        for folder in folders:
            stack.enter_context(folder._locked())
        if all(folder.kind.takes_turn for folder in folders):
            stack.enter_context(taking_turn(threads))
        yield


def _differences(saved: Mapping[str, Any], ours: Mapping[str, Any], at: str = "") -> Iterator[str]:
    for name in {**ours, **saved}:
        there, here = saved.get(name), ours.get(name)
        if isinstance(there, Mapping) and isinstance(here, Mapping):
            yield from _differences(there, here, f"{at}{name}.")
        elif there != here:
            yield f"{at}{name}={reprlib.repr(there)} there, and {reprlib.repr(here)} here"


def _ends_in_pid(file: Path) -> bool:
    return file.suffix[1:].isdigit()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
