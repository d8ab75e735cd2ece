"""The folder of `specdec report`, which may be shared with the user's own files."""

import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from specdec.store.checksums import changed_files, checksums_of, read_checksums, write_checksums
from specdec.store.job import JobFolder, hold
from specdec.store.kinds import REPORT

PAGES = ("report.md", "report.tex")


class ReportFolder(JobFolder):
    """A report replaces the last one whole, so no table or figure is left from other runs."""

    kind = REPORT

    def __init__(self, path: Path, figures: Collection[str]) -> None:
        super().__init__(path, {})
        self._figures = [f"{name}.{kind}" for name in figures for kind in ("pdf", "png")]

    def saved_options(self) -> Mapping[str, Any]:
        return {}

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """Yields an empty folder, whose files move into this one if the block succeeds."""
        with hold(self):
            draft = self.path / ".report.draft"
            shutil.rmtree(draft, ignore_errors=True)  # a killed job may have left one
            try:
                yield draft
                self._publish(draft)
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def _publish(self, draft: Path) -> None:
        new = checksums_of(draft, filter(Path.is_file, draft.rglob("*")))
        listing = self.first_file
        old = read_checksums(listing) if listing.exists() else self._unlisted(new)
        if taken := [name for name in new if name not in old and (self.path / name).exists()]:
            raise self._refusal(f"{self.path} holds other files, such as {taken[0]}")
        if edited := [file for file in changed_files(self.path, old) if file.exists()]:
            self._move_aside(edited, "Some of the last report's files may have been edited.")
        write_checksums(listing, old | new)  # first, so that a crash leaves none of them unowned
        for name in old.keys() - new.keys():
            (self.path / name).unlink(missing_ok=True)
        for name in new:
            (self.path / name).parent.mkdir(exist_ok=True)
            (draft / name).replace(self.path / name)
        write_checksums(listing, new)

    def _unlisted(self, new: Collection[str]) -> dict[str, str]:
        """The files of a report from release 0.1, which has no listing, recognised by name."""
        names = []
        for place in {Path(name).parent for name in new}:
            has = {file.name for file in (self.path / place).glob("*")}
            if has >= set(PAGES) and has & {"results.csv", "replays.csv"}:
                names += [name for name in new if Path(name).parent == place]
                names += [(place / name).as_posix() for name in self._figures]
        return dict.fromkeys(names, "")
