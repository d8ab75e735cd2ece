"""Evaluates a package's functions in NumPy, to check their wiring where there is no Core ML.

Each operator is computed in float64, and rounded once to the type that the package gives it. So
float16's range and precision show, but not Core ML's own order of sums, and nothing of its speed.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
import scipy.special
from coremltools.converters.mil.frontend.milproto.load import load
from coremltools.converters.mil.mil import Function, Operation, Var, types

State = dict[str, np.ndarray]


def _linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return x @ weight.T + bias


def _matmul(x: np.ndarray, y: np.ndarray, transpose_x: bool, transpose_y: bool) -> np.ndarray:
    return (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)


def _reduction(reduce: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda x, axes, keep_dims: reduce(x, tuple(axes), keepdims=bool(keep_dims))


def _slices(begin: np.ndarray, end: np.ndarray) -> tuple[slice, ...]:
    return tuple(map(slice, begin, end))


def _slice_update(x: np.ndarray, update: np.ndarray, **bounds: np.ndarray) -> np.ndarray:
    x = x.copy()
    x[_slices(**bounds)] = update
    return x


def _lut_to_dense(indices: np.ndarray, lut: np.ndarray) -> np.ndarray:
    """(channels, inputs) codes, and (groups, 1, entries, 1) tables."""
    codes = indices.reshape(len(lut), -1)
    return np.take_along_axis(lut.reshape(len(lut), -1), codes, axis=1).reshape(indices.shape)


# These only move values, so they keep their types.
MOVES: dict[str, Callable[..., Any]] = {
    "concat": lambda values, axis: np.concatenate(values, axis),
    "constexpr_lut_to_dense": _lut_to_dense,
    "reshape": lambda x, shape: x.reshape(shape),
    "slice_by_index": lambda x, begin, end: x[_slices(begin, end)],
    "slice_update": _slice_update,
    "split": lambda x, num_splits, axis: np.split(x, num_splits, axis),
    "transpose": lambda x, perm: x.transpose(perm),
}
ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "abs": lambda x: np.abs(x),
    "add": lambda x, y: x + y,
    "clip": lambda x, alpha, beta: x.clip(alpha, beta),
    "constexpr_blockwise_shift_scale": lambda data, scale: data * scale,
    "linear": _linear,
    "matmul": _matmul,
    "mul": lambda x, y: x * y,
    "real_div": lambda x, y: x / y,
    "reduce_max": _reduction(np.max),
    "reduce_mean": _reduction(np.mean),
    "reduce_sum": _reduction(np.sum),
    "rsqrt": lambda x, epsilon: 1 / np.sqrt(x + epsilon),
    "silu": lambda x: x * scipy.special.expit(x),
    "softmax": lambda x, axis: scipy.special.softmax(x, int(axis)),
    "sub": lambda x, y: x - y,
}
# Parameters that coremltools fills in with these defaults. Any other value is refused.
DEFAULTS = {"interleave": False, "stride": 1}
DEFAULTS |= dict.fromkeys(("begin_mask", "end_mask", "squeeze_mask"), False)


def evaluate(op: Operation, value_of: Callable[[Var], Any]) -> list[np.ndarray]:
    """The outputs of an operator that has no state."""
    given: dict[str, Any] = {
        name: list(map(value_of, var)) if isinstance(var, list | tuple) else value_of(var)
        for name, var in op.inputs.items()
        if name not in DEFAULTS or np.any(var.val != DEFAULTS[name])
    }
    if op.op_type in MOVES:
        found = MOVES[op.op_type](**given)
        return found if isinstance(found, list) else [found]
    wide = {k: x.astype(np.float64) if x.dtype.kind == "f" else x for k, x in given.items()}
    return [_as_declared(ARITHMETIC[op.op_type](**wide), op.outputs[0])]


class EvaluatedFunction:
    """Has the methods of coremltools' `CompiledMLModel`."""

    def __init__(self, function: Function) -> None:
        self._inputs, self._outputs = function.inputs, function.outputs
        self._constants: dict[Var, Any] = {}
        self._steps: list[Operation] = []
        for op in function.operations:
            if op.op_type == "const":
                self._constants[op.outputs[0]] = op.outputs[0].val
            elif op.op_type.startswith("constexpr_"):
                (self._constants[op.outputs[0]],) = evaluate(op, self._constants.__getitem__)
            elif op.op_type in (*MOVES, *ARITHMETIC, "read_state", "coreml_update_state"):
                self._steps.append(op)
            else:
                raise ValueError(f"the evaluator has no operator {op.op_type}")
        self._last_reader = {var: op for op in self._steps for var in op.get_flattened_inputs()}

    def make_state(self) -> State:
        states = {k: var for k, var in self._inputs.items() if types.is_state(var.sym_type)}
        return {name: _as_declared(np.zeros(var.shape), var) for name, var in states.items()}

    @np.errstate(all="ignore")  # what overflows is infinite, as in Core ML
    def predict(self, data: dict[str, np.ndarray], state: State) -> dict[str, np.ndarray]:
        values = dict(self._constants)
        for name, var in self._inputs.items():
            if name not in state:
                values[var] = _as_declared(data[name], var)
        for op in self._steps:
            if op.op_type == "read_state":
                found = [state[op.input.name]]
            elif op.op_type == "coreml_update_state":
                state[op.state.name] = values[op.value]
                found = [state[op.state.name]]
            else:
                found = evaluate(op, values.__getitem__)
            values |= zip(op.outputs, found, strict=True)
            for var in op.get_flattened_inputs():  # or every layer's copy of a state would stay
                if self._last_reader[var] is op:
                    values.pop(var, None)
        return {var.name: values[var].astype(np.float32) for var in self._outputs}


def read_functions(package: Path) -> dict[str, Function]:
    """Reads the files themselves, since coremltools rewrites the manifest of a package it opens."""
    data = package / "Data/com.apple.CoreML"
    spec = ct.utils.load_spec(str(data / "model.mlmodel"))
    return load(spec, spec.specificationVersion, str(data / "weights")).functions


def load_functions(package: Path) -> dict[str, EvaluatedFunction]:
    return {name: EvaluatedFunction(function) for name, function in read_functions(package).items()}


def _as_declared(x: np.ndarray, var: Var) -> np.ndarray:
    if x.shape != var.shape:
        raise ValueError(f"{var.name} has the shape {x.shape}, not {var.shape}")
    return x.astype(types.nptype_from_builtin(var.dtype))
