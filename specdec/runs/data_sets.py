"""The rows of a data set on the hub or in a folder, through `datasets`."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError, first_line
from specdec.runs.prompt_rows import Columns, Row, check_count, limited


def data_set_rows(
    name: str, subset: str | None, split: str | None, columns: Columns
) -> Iterator[Row]:
    data = _open(name, subset, split)
    check_count(len(data), name)
    rows = enumerate(data.select_columns(columns.worth_reading(data.column_names)), start=1)
    return limited(((row, f"{name}, row {number}") for number, row in rows), name)


def _open(name: str, subset: str | None, split: str | None) -> Any:
    import datasets  # which takes a second, and most runs read a file

    logging.getLogger("datasets").setLevel(logging.CRITICAL)
    folder = Path(name)
    try:
        if (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file():
            data = datasets.load_from_disk(name)
        else:
            data = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # it lets its HTTP client's and its readers' errors through
        fix = "its files" if folder.is_dir() else "the name and the network"
        raise SpecdecError(
            f"Cannot load the data set {name} ({first_line(error)}). "
            f"Check {fix}, data.subset and data.split, or give a copy of its file as data.path."
        ) from error
    if not isinstance(data, dict):
        return data
    if split in data or (split is None and len(data) == 1):
        return data[split or next(iter(data))]
    raise SpecdecError(f"{name} has the splits {', '.join(data)}. Choose one with data.split.")
