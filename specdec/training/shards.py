"""A target's answers and hidden states on disk, in shards that are read a sequence at a time."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import safetensors
import safetensors.numpy

from specdec.errors import SpecdecError, first_line
from specdec.learned.batch import Example
from specdec.store.checksums import CHECKSUMS, checksums_of, read_checksums, write_checksums
from specdec.store.files import write_bytes
from specdec.store.formats import FileFormat
from specdec.store.job import JobFolder
from specdec.store.kinds import ANSWERS
from specdec.target import Tap
from specdec.text.loops import length_before_loop

log = logging.getLogger(__name__)

FORMAT = FileFormat(1)


class Shard:
    """A folder with tokens.safetensors and a file for each tap. Each file is whole or absent."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def exists(self) -> bool:
        return (self.folder / "tokens.safetensors").is_file()

    def missing(self, taps: Iterable[Tap]) -> list[Tap]:
        return [tap for tap in taps if not self._tap_file(tap).is_file()]

    def write(self, examples: Sequence[Example]) -> None:
        for stale in self.folder.glob("tap_*.safetensors"):  # their answers may have differed
            stale.unlink()
        self.write_taps(examples)
        arrays = {
            "tokens": np.concatenate([e.tokens for e in examples]).astype(np.int32),
            "lengths": np.array([len(e.tokens) for e in examples], np.int32),
            "prompt_lengths": np.array([e.prompt_length for e in examples], np.int32),
        }
        categories = json.dumps([e.category for e in examples])
        data = safetensors.numpy.save(arrays, {"categories": categories})
        write_bytes(self.folder / "tokens.safetensors", data)

    def write_taps(self, examples: Sequence[Example]) -> None:
        for tap in examples[0].taps:
            # bfloat16, since a few activations of most models are beyond float16's range.
            rows = mx.concatenate([e.taps[tap].astype(mx.bfloat16) for e in examples])
            data = safetensors.numpy.save({"bfloat16": np.asarray(rows.view(mx.uint16))})
            write_bytes(self._tap_file(tap), data)

    def read(self) -> list[Example]:
        """Its examples, without their taps."""
        with self._open(self.folder / "tokens.safetensors") as file:
            ends = np.cumsum(file.get_tensor("lengths"))
            tokens = np.split(file.get_tensor("tokens"), ends[:-1])
            prompt_lengths = file.get_tensor("prompt_lengths").tolist()
            categories = json.loads(file.metadata()["categories"])
        return [
            Example(sequence.tolist(), length, {}, category)
            for sequence, length, category in zip(tokens, prompt_lengths, categories, strict=True)
        ]

    def read_tap(self, tap: Tap, first: int, rows: int) -> mx.array:
        with self._open(self._tap_file(tap)) as file:
            bits = file.get_slice("bfloat16")[first : first + rows]
        return mx.array((bits.astype(np.uint32) << 16).view(np.float32))

    def _tap_file(self, tap: Tap) -> Path:
        return self.folder / f"tap_{tap}.safetensors"

    def _open(self, path: Path) -> Any:
        try:
            return safetensors.safe_open(path, framework="numpy")
        except (safetensors.SafetensorError, OSError) as error:
            raise SpecdecError(
                f"{path} is damaged ({first_line(error)}). Delete it, and it will be made again."
            ) from error


class StoredAnswers(Sequence[Example]):
    """The examples of some shards. Tokens are held in memory, and taps are read when asked for."""

    def __init__(self, shards: Iterable[Shard], taps: Sequence[Tap]) -> None:
        self.taps = taps  # those that an example is read with
        self._places: list[tuple[Shard, int, Example]] = []  # with its first row in the shard
        for shard in shards:
            examples = shard.read()
            firsts = accumulate((len(e.tokens) - 1 for e in examples), initial=0)
            self._places += [(shard, first, e) for first, e in zip(firsts, examples, strict=False)]

    @property
    def without_taps(self) -> list[Example]:
        return [example for _, _, example in self._places]

    def cut_loops(self) -> None:
        """Ends each answer that loops where it first repeats itself."""
        for i, (shard, first, e) in enumerate(self._places):
            end = e.prompt_length + length_before_loop(e.tokens[e.prompt_length :])
            self._places[i] = shard, first, replace(e, tokens=e.tokens[:end])

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]
        shard, first, e = self._places[index]
        taps = {tap: shard.read_tap(tap, first, len(e.tokens) - 1) for tap in self.taps}
        return Example(e.tokens, e.prompt_length, taps, e.category)


class AnswersFolder(JobFolder):
    """Its options say what the answers come from. Trainings that share it take turns."""

    kind = ANSWERS

    def saved_options(self) -> dict[str, Any] | None:
        if not self.first_file.is_file():
            return None
        return with_digest(
            FORMAT.read(self.first_file, "Choose another train.answers."), self.options
        )

    @property
    def written(self) -> int:
        """The shards up to the last one that has been written."""
        files = self.path.glob("[0-9]" * 5 + "/tokens.safetensors")
        return max((int(file.parent.name) + 1 for file in files), default=0)

    def shards(self, count: int) -> list[Shard]:
        """Some may exist already."""
        return [Shard(self.path / f"{number:05}") for number in range(count)]

    def prepare(self) -> None:
        """Removes each file that has changed, or that a crash left unlisted, to be made again."""
        listing, files = self.path / CHECKSUMS, sorted(self.path.glob("[0-9]*/[!.]*.safetensors"))
        if not self.first_file.is_file():
            FORMAT.write(self.first_file, self.options)
        if not files:
            write_checksums(listing, {})
        elif listing.exists():
            listed, actual = read_checksums(listing), checksums_of(self.path, files)
            for name, _ in sorted(actual.items() - listed.items()):
                log.info("%s is damaged or unfinished, so it is made again.", self.path / name)
                (self.path / name).unlink()

    def record(self, shard: Shard) -> None:
        """Updates a shard's checksums after a write. Answers from release 0.1 have none."""
        if (listing := self.path / CHECKSUMS).exists():
            written = checksums_of(self.path, shard.folder.glob("[!.]*.safetensors"))
            write_checksums(listing, read_checksums(listing) | written)


def with_digest(saved: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in `model_digest`, which answers from release 0.1 lack, so that they still match."""
    return {"model_digest": ours["model_digest"], **saved}
