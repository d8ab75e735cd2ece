"""Decides which of a folder's files hold the model's weights, and reads them."""

import json
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import cast

import mlx.core as mx

from specdec.errors import SpecdecError, first_line

INDEX = "model.safetensors.index.json"
UNINDEXED = "model*.safetensors"
SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.safetensors")


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor, or nothing if the folder has no index."""
    if not (folder / INDEX).is_file():
        return {}
    try:
        places = dict(json.loads((folder / INDEX).read_bytes())["weight_map"].items())
        for file in map(PurePosixPath, set(places.values())):
            if file.is_absolute() or ".." in file.parts or file.suffix != ".safetensors":
                raise ValueError(f"it names {str(file)!r}, which is no safetensors file beside it")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise SpecdecError(
            f"{folder / INDEX} has no usable weight_map ({first_line(error)}). "
            "Download or copy it again."
        ) from error
    return places


def weight_files(folder: Path) -> list[Path]:
    """The files that the model needs, whether they are there or not.

    Converters often copy the source's index, so one that names only absent files does not count.
    """
    listed = sorted({folder / name for name in read_index(folder).values()})
    present = set(folder.glob(UNINDEXED))
    if not present or any(file.is_file() for file in listed):
        return listed
    shards = filter(None, (SHARD.fullmatch(file.name) for file in present))
    for stem, count in {shard.group(1, 3) for shard in shards}:
        names = [f"{stem}-{number:05d}-of-{count}.safetensors" for number in range(int(count) + 1)]
        if folder / names[0] not in present:  # else the shards count from 0
            present.update(folder / name for name in names[1:])
    return sorted(present)


def read_tensors(folder: Path, files: Sequence[Path]) -> dict[str, mx.array]:
    """Loads the tensors lazily. If two files hold the same name, the index decides."""
    places = read_index(folder)
    tensors, found_in = {}, dict[str, Path]()
    for file in files:
        for name, tensor in cast(dict[str, mx.array], mx.load(str(file))).items():
            if name in places and folder / places[name] in files:
                if folder / places[name] != file:
                    continue
            elif name in found_in:
                raise SpecdecError(
                    f"{found_in[name]} and {file.name} both hold {name}, and no index says which "
                    "counts. Move the stale file away."
                )
            tensors[name], found_in[name] = tensor, file
    return tensors
