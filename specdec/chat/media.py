"""What a prompt's images put in place of their placeholder tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.chat.images import Image


@dataclass(eq=False)
class Media:
    text: str  # the whole chat, for the processor
    images: list[Image]
    rows: np.ndarray  # the placeholders' positions, rising
    row_counts: list[int]  # how many of those each image has
    # From the vision tower, once a target has encoded the prompt:
    seen_by: object = None
    states: mx.array | None = None  # a row for each placeholder, as `Network` takes embeddings
    positions: np.ndarray | None = None  # (prompt, 3), under mRoPE

    def overlaps(self, first: int, count: int) -> slice:
        """The slice of `rows` that falls within the `count` positions from `first`."""
        return slice(*np.searchsorted(self.rows, [first, first + count]).tolist())

    def insert(self, x: mx.array, first: int) -> mx.array:
        """Writes the images' states over their placeholders in `x`, which starts at `first`."""
        assert self.states is not None
        inside = self.overlaps(first, len(x))
        x = mx.pad(x, [(0, 0), (0, self.states.shape[1] - x.shape[1])])
        x[mx.array(self.rows[inside] - first)] = self.states[inside].astype(x.dtype)
        return x

    def rope_positions(self, positions: Iterable[int]) -> list[list[int]]:
        """An image spans fewer positions than it has tokens. The answer goes on from the prompt."""
        if (known := self.positions) is None:
            return []
        shift = int(known.max()) + 1 - len(known)
        return [known[p].tolist() if p < len(known) else [p + shift] * 3 for p in positions]


class MediaTokens(list[int]):
    """A prompt's ids with its `media`, which survives `tokens[:n]` and `tokens + more`."""

    def __init__(self, tokens: Iterable[int], media: Media | None = None) -> None:
        super().__init__(tokens)
        self.media = media

    def __add__(self, more: Any) -> Any:
        return MediaTokens([*self, *more], self.media)

    def __getitem__(self, index: Any) -> Any:
        items = super().__getitem__(index)
        is_start = isinstance(index, slice) and index.indices(len(self))[::2] == (0, 1)
        return MediaTokens(items, self.media) if is_start else items


def media_of(tokens: object) -> Media | None:
    return tokens.media if isinstance(tokens, MediaTokens) else None


def keyed(tokens: Sequence[int], media: Media | None) -> np.ndarray:
    """The ids as a prefix cache's key: each placeholder becomes a hash of its image."""
    keys = np.array(tokens, np.int64)
    if media:
        hashes = [-1 - int(image.digest[:15], 16) for image in media.images]
        inside = media.rows < len(keys)
        keys[media.rows[inside]] = np.repeat(hashes, media.row_counts)[inside]
    return keys
