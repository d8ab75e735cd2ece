"""Stand-ins for arrays, on which a module's own code writes the native program that computes it.

A symbol holds the address of each of its elements: a row, and a column of one of the program's
registers. To reshape or split it only moves addresses. Arithmetic adds a step to the program, if it
does the same to every row. Anything else raises.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models import gemma2

from specdec.kernels import Attention, AttentionSpec, Projection, Rope
from specdec.kernels.native import NativeKernels

ROWS = 3  # a trace has this many. An address is column * ROWS + row
NO_ROPE = Rope(())
MOVES = ("reshape", "transpose", "swapaxes", "moveaxis", "flatten", "squeeze", "split")


class Untraceable(Exception):
    pass


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Untraceable(reason)


class Unknown:
    """Something whose value differs from pass to pass, so that code cannot branch on it."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise Untraceable("it depends on a value")

    __bool__ = __eq__ = __iter__ = _refuse


OFFSET = Unknown()  # a cache's length, which only RoPE may use


class Trace:
    def __init__(self, kernels: NativeKernels, widths: Sequence[int], half_cache: bool) -> None:
        self.kernels, self.half_cache = kernels, half_cache
        self.program, self._inputs = kernels.program(widths), len(widths)
        self.attention: Attention | None = None
        self.mask: Mask | None = None  # that attention's, if it reads a cache
        self._starts = np.cumsum([0, *widths]).tolist()  # columns run on across the registers

    def symbol(self, register: int, rows: np.ndarray) -> "Symbol":
        """The register in the shape of `rows`, which has each element's row."""
        columns = self._starts[register] + np.arange(rows.size // ROWS)
        addresses = np.empty(rows.size, np.int32)
        addresses[_by_row(rows)] = columns * ROWS + np.arange(ROWS)[:, None]
        return Symbol(self, mx.array(addresses.reshape(rows.shape)))

    def register(self, x: "Symbol") -> int:
        """A register whose rows have their elements of x, in the order of x."""
        addresses = np.array(x.plain)
        require((x.rows == x.rows[..., :1]).all(), "the last axis spans rows")
        table = addresses.ravel()[_by_row(x.rows)]
        require((table == table[0] + np.arange(ROWS)[:, None]).all(), "the rows differ")
        columns = table[0] // ROWS
        sources = np.searchsorted(self._starts, columns, side="right") - 1
        firsts = np.flatnonzero(np.r_[True, (np.diff(columns) != 1) | (np.diff(sources) != 0)])
        counts = np.diff(np.r_[firsts, len(columns)])
        within = columns - np.take(self._starts, sources)
        runs = np.stack([sources[firsts], within[firsts], counts], axis=1).tolist()
        source = runs[0][0]
        if runs == [[source, 0, self._starts[source + 1] - self._starts[source]]]:
            return int(source)
        return self._added(self.program.gather(runs), len(columns))

    def constant(self, values: Any, rows: np.ndarray) -> int:
        table = np.broadcast_to(np.array(values, np.float32), rows.shape).ravel()[_by_row(rows)]
        require((table == table[0]).all(), "a constant depends on the row")
        return self._added(self.program.constant(table[0].tolist()), table.shape[1])

    def result(self, register: int, rows: np.ndarray) -> "Symbol":
        return self.symbol(self._added(register, rows.size // ROWS), rows)

    def finish(self, x: "Symbol", rows: np.ndarray) -> None:
        """Makes x the result. `rows` is (..., 1): where the inputs had their rows."""
        require(x.shape[:-1] == rows.shape[:-1] and (x.rows == rows).all(), "it moves its rows")
        last = len(self._starts) - 2
        require(last >= self._inputs and self.register(x) >= last, "its last step is no result")

    def _added(self, register: int, width: int) -> int:
        self._starts.append(self._starts[-1] + width)
        return register


def _by_row(rows: np.ndarray) -> np.ndarray:
    """(ROWS, width): the flat indices of each row's elements."""
    return np.argsort(rows, axis=None, kind="stable").reshape(ROWS, -1)


def move(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Applies a function that only rearranges elements."""
    leaves = dict(tree_flatten(list(args))).values()
    if not (symbols := [x for x in leaves if isinstance(x, Symbol)]):
        return function(*args, **kwargs)
    require(not any(isinstance(x, mx.array) for x in leaves), "a symbol is joined to an array")
    moved = function(*tree_map(lambda x: x.plain if isinstance(x, Symbol) else x, args), **kwargs)
    return tree_map(partial(Symbol, symbols[0].trace), moved)


def elementwise(operation: str, *operands: Any) -> Any:
    if not (symbols := [x for x in operands if isinstance(x, Symbol)]):
        return (getattr(mx, operation, None) or getattr(nn, operation))(*operands)
    shape = np.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands))
    trace, rows = symbols[0].trace, np.broadcast_to(symbols[0].rows, shape)
    require(all((x.rows == rows).all() for x in symbols), "it mixes rows")
    registers = [
        trace.register(move(mx.broadcast_to, x, shape))
        if isinstance(x, Symbol)
        else trace.constant(x, rows)
        for x in operands
    ]
    code = trace.kernels.module.Operation[operation]
    return trace.result(trace.program.elementwise(code, registers[0], registers[-1]), rows)


def _operator(operation: str, order: int = 1) -> Callable[["Symbol", Any], Any]:
    return lambda *operands: elementwise(operation, *operands[::order])


@dataclass(frozen=True, eq=False)
class Symbol(Unknown):
    trace: Trace
    addresses: mx.array
    rope: Rope = NO_ROPE  # that attention is to apply
    is_cached: bool = False  # it stands for all the keys or values so far

    dtype = mx.float32
    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", -1)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", -1)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.addresses.shape

    @property
    def ndim(self) -> int:
        return self.addresses.ndim

    @property
    def rows(self) -> np.ndarray:
        return np.array(self.addresses) % ROWS

    @property
    def plain(self) -> mx.array:
        require(self.rope is NO_ROPE and not self.is_cached, "only attention can read it")
        return self.addresses

    def astype(self, dtype: mx.Dtype) -> "Symbol":
        require(dtype == self.dtype, "programs compute in float32")
        return self

    def __getitem__(self, index: Any) -> Any:
        return move(mx.array.__getitem__, self, index)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in MOVES:
            raise AttributeError(name)
        return partial(move, getattr(mx.array, name), self)


@dataclass(frozen=True)
class Mask:
    """A causal mask."""

    window: int  # 0 is none


class Cache:
    offset, is_written = OFFSET, False

    def make_mask(self, rows: int, window_size: int | None = None, **_: Any) -> Mask:
        return Mask(window_size or 0)

    def update_and_fetch(self, keys: Symbol, values: Symbol) -> tuple[Symbol, Symbol]:
        require(not self.is_written, "the cache is written twice")
        self.is_written = True
        return replace(keys, is_cached=True), replace(values, is_cached=True)


def clip(x: Symbol, a_min: float | None, a_max: float | None) -> Symbol:
    x = x if a_min is None else elementwise("maximum", x, a_min)
    return x if a_max is None else elementwise("minimum", x, a_max)


def project(projection: Projection, outputs: int, x: Symbol) -> Symbol:
    rows = np.broadcast_to(x.rows[..., :1], (*x.shape[:-1], outputs))
    return x.trace.result(x.trace.program.project(projection, x.trace.register(x)), rows)


def rotate(rope: Rope, x: Symbol, offset: Any) -> Symbol:
    require(offset is OFFSET, "RoPE has other positions")
    return Symbol(x.trace, x.plain, rope)


def rms_norm(x: Symbol, weight: mx.array | None, eps: float, centred: bool = False) -> Symbol:
    gain = np.broadcast_to(np.array(1 if weight is None else weight, np.float32), x.shape[-1])
    register = x.trace.program.norm(x.trace.register(x), gain.tolist(), eps, centred)
    return x.trace.result(register, x.rows)


def layer_norm(x: Symbol, weight: mx.array | None, bias: mx.array | None, eps: float) -> Symbol:
    normed = rms_norm(x, weight, eps, centred=True)
    return normed if bias is None else normed + bias


def attend(
    q: Symbol,
    k: Symbol,
    v: Symbol,
    *,
    scale: float,
    mask: Any = None,
    sinks: mx.array | None = None,
    cap: float = 0.0,
) -> Symbol:
    """Each is (1, heads, rows, head size). With no cache and no mask, each row sees all."""
    trace, is_causal = q.trace, isinstance(mask, Mask)
    require(is_causal or mask is None, "its scores have other terms")
    require(k.is_cached == v.is_cached == is_causal, "its keys are not the cache's")
    require(q.rope == k.rope and v.rope is NO_ROPE, "queries and keys are rotated differently")
    joined = Symbol(trace, mx.concatenate([q.addresses, k.addresses, v.addresses], axis=1))
    require(k.shape == v.shape and (joined.rows == np.arange(ROWS)[:, None]).all(), "other axes")
    _, heads, _, head_dim = q.shape
    spec = AttentionSpec(
        heads,
        k.shape[1],
        head_dim,
        scale,
        q.rope,
        window=mask.window if is_causal else 0,
        half_cache=trace.half_cache,
        bidirectional=not is_causal,
    )
    trace.attention, trace.mask = trace.kernels.attention(spec, cap, sinks), mask
    return trace.result(trace.program.attend(trace.attention, trace.register(joined)), q.rows)


def capped_attention(module: nn.Module, x: Symbol, mask: Mask, cache: Cache) -> Symbol:
    """Gemma 2's, for which mlx-lm multiplies the scores out, since MLX's attention has no cap."""
    projections = module.q_proj, module.k_proj, module.v_proj
    q, k, v = (p(x).reshape(1, ROWS, -1, module.head_dim).swapaxes(1, 2) for p in projections)
    q, k = module.rope(q, cache.offset), module.rope(k, cache.offset)
    cap = module.attn_logit_softcapping
    y = attend(q, *cache.update_and_fetch(k, v), scale=module.scale, mask=mask, cap=cap)
    return module.o_proj(y.swapaxes(1, 2).flatten(2))


ARITHMETIC = ("add", "subtract", "multiply", "divide", "minimum", "maximum")
SUBSTITUTES = {
    **{
        getattr(mx, name): partial(move, getattr(mx, name))
        for name in (*MOVES, "unflatten", "expand_dims", "concatenate", "contiguous", "repeat")
    },
    **{
        getattr(mx, name): partial(elementwise, name)
        for name in (*ARITHMETIC, "sigmoid", "tanh", "erf")
    },
    **{getattr(nn, name): partial(elementwise, name) for name in ("silu", "gelu", "gelu_approx")},
    mx.square: lambda x: x * x,
    mx.clip: clip,
    mx.fast.rms_norm: rms_norm,
    mx.fast.layer_norm: layer_norm,
    mx.fast.scaled_dot_product_attention: attend,
    gemma2.Attention.__call__: capped_attention,
}
