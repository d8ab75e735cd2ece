"""The rows of a data set on the hub or in a folder, through `datasets`."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError, first_line
from specdec.prompts.rows import MAX_BYTES, Columns, Row, check_count, limited, without_padding

MAX_DOWNLOADED = MAX_BYTES  # a larger set is streamed
MAX_STREAMED = 4 * MAX_BYTES  # a larger split needs a range of rows
SLICE = re.compile(r"([\w.]+)(?:\[(\d*):(\d+)\])?")


def data_set_rows(
    name: str, subset: str | None, split: str | None, columns: Columns
) -> Iterator[Row]:
    try:
        data = _open(name, subset, split)
        if data.features is not None:  # a stream of JSON has none before it is read
            data = data.select_columns(columns.read_from(data.features.arrow_schema))
        rows = enumerate(map(without_padding, data), start=1)
        yield from limited(((row, f"{name}, row {number}") for number, row in rows), name)
    except SpecdecError:
        raise
    except Exception as error:  # it lets its HTTP client's and its readers' errors through
        fix = "its files" if Path(name).is_dir() else "the name and the network"
        raise SpecdecError(
            f"Cannot load the data set {name} ({first_line(error)}). "
            f"Check {fix}, data.subset and data.split, or give a copy of its file as data.path."
        ) from error


def _open(name: str, subset: str | None, split: str | None) -> Any:
    import datasets  # this takes a second, and most runs read a file

    logging.getLogger("datasets").setLevel(logging.CRITICAL)
    if any((Path(name) / file).is_file() for file in ("dataset_dict.json", "state.json")):
        data = datasets.load_from_disk(name)
    else:
        builder = datasets.load_dataset_builder(name, subset)  # lists the files, and fetches none
        files = builder.config.data_files or {}
        if _exceed(chain.from_iterable(files.values()), MAX_DOWNLOADED):
            return _stream(builder, name, split)
        data = datasets.load_dataset(name, subset, split=split)
    if isinstance(data, dict):
        data = data[_chosen_split(data, name, split)]
    check_count(len(data), name)
    return data


def _stream(builder: Any, name: str, split: str | None) -> Any:
    files = builder.config.data_files
    if not (parts := SLICE.fullmatch(split or _chosen_split(files, name, None))):
        raise SpecdecError(
            f"{name} is too large to download, and {split!r} cannot be streamed. "
            "Give a range of rows, as in data.split='train[:1000]'."
        )
    split, start, end = _chosen_split(files, name, parts[1]), int(parts[2] or 0), parts[3]
    if end is None:
        if _exceed(files[split], MAX_STREAMED):
            raise SpecdecError(
                f"The split {split} of {name} is over {MAX_STREAMED >> 20:,} MB. "
                f"Stream its first rows, as in data.split='{split}[:1000]'."
            )
        return builder.as_streaming_dataset(split)
    check_count(int(end), name)
    return builder.as_streaming_dataset(split).take(int(end)).skip(start)


def _chosen_split(splits: Mapping[str, Any], name: str, split: str | None) -> str:
    if split in splits or (split is None and len(splits) == 1):
        return str(split or next(iter(splits)))
    known = ", ".join(map(str, splits))
    raise SpecdecError(f"{name} has the splits {known}. Choose one with data.split.")


def _exceed(files: Iterable[str], max_bytes: int) -> bool:
    """Asks for no more sizes than it needs, since a set may have thousands of files."""
    from datasets.utils.file_utils import xgetsize

    return any(total > max_bytes for total in accumulate(map(xgetsize, files)))
