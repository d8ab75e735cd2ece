"""What drafters and gates learn across prompts: putting it back, and storing it with no pickle."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.errors import SpecdecError
from specdec.speculation.protocols import Stateful

COLLECTIONS = {"list": list, "tuple": tuple, "set": set}


@contextmanager
def restoring(*learners: Stateful | None) -> Iterator[None]:
    """Restores each learner's `state_dict` on exit, undoing what it learned in the block."""
    saved = [(each, copy.deepcopy(each.state_dict())) for each in learners if each is not None]
    try:
        yield
    finally:
        for learner, state in saved:
            learner.load_state_dict(state)


def pack_state(state: object) -> tuple[str, dict[str, np.ndarray]]:
    """As JSON, and the arrays that it names. JSON alone would turn a dict's keys into text."""
    arrays: dict[str, np.ndarray] = {}

    def pack(value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, mx.array):  # NumPy lacks bfloat16, so it is widened without loss
            held = value.astype(mx.float32) if value.dtype == mx.bfloat16 else value
            return {"mlx": [pack(np.asarray(held)), value.dtype == mx.bfloat16]}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            name = str(len(arrays))
            arrays[name] = np.array(value, order="C")
            return {"numpy": name}
        if isinstance(value, Mapping):
            return {"dict": [[pack(key), pack(item)] for key, item in value.items()]}
        for name, kind in COLLECTIONS.items():
            if isinstance(value, kind):
                return {name: list(map(pack, value))}
        raise SpecdecError(
            f"A state_dict holds a {type(value).__name__}, which cannot be saved. "
            "Use arrays, numbers and text, in dicts, lists and tuples."
        )

    return json.dumps(pack(state)), arrays


def unpack_state(text: str, arrays: Mapping[str, np.ndarray]) -> Any:
    def unpack(tagged: dict[str, Any]) -> Any:
        ((kind, value),) = tagged.items()
        if kind == "numpy":
            return np.array(arrays[value])
        if kind == "mlx":
            return mx.array(value[0], mx.bfloat16 if value[1] else None)
        return dict(value) if kind == "dict" else COLLECTIONS[kind](value)

    return json.loads(text, object_hook=unpack)
