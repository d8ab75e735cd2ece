"""Rebuilds a model of mlx-lm or mlx-vlm for the native kernels.

At its first call, each module's code is run on symbols. If that works, as it does for most whole
layers, the module is one native program from then on. If not, it runs as it is, and its children
are tried in turn.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import cache as caches
from mlx_lm.models import deepseek_v2
from mlx_lm.models.base import create_causal_mask

from specdec.checkpoints.patch import ROPE_MODULES, override
from specdec.checkpoints.rotary import LongRotary, Rotary, read_rope
from specdec.errors import first_line
from specdec.kernels import Attention, Span
from specdec.kernels.native import NativeKernels
from specdec.target.generic import symbols
from specdec.target.generic.modules import Linear
from specdec.target.generic.operators import substitutes
from specdec.target.generic.paged import PagedCache
from specdec.target.generic.scope import Scope
from specdec.target.generic.symbols import ROWS, Mask, Trace, require

log = logging.getLogger(__name__)

# Those that `read_rope` describes.
ROPES = {*ROPE_MODULES, Rotary} - {deepseek_v2.DeepseekV2YarnRotaryEmbedding}
Run = Callable[[Sequence[Any]], mx.array | None]  # None: the arguments do not suit the program


class Programs:
    def __init__(self, kernels: NativeKernels, half_cache: bool) -> None:
        self._kernels, self._half_cache = kernels, half_cache
        self._eager, self._symbolic = Scope(substitutes(kernels)), Scope(symbols.SUBSTITUTES)
        self._offered: list[Any] = []
        self._masks: list[tuple[mx.array, Mask]] = []

    def rebuild(self, module: nn.Module) -> nn.Module:
        """A copy on the same weights. Its matrices must be our stand-ins already."""
        made = self._eager.copy(module, self.rebuild)
        as_written = type(made).__call__

        def first_call(own: nn.Module, *args: Any, **kwargs: Any) -> Any:
            try:
                run = self._trace(module, args, kwargs)
            except Exception as error:  # another library's code, on objects that it does not expect
                log.debug("%s is no program: %s", type(module).__name__, first_line(error))
                override(own, __call__=as_written)
            else:
                override(own, __call__=_call_with(run, as_written))
            return own(*args, **kwargs)

        override(made, __call__=first_call)
        return made

    def offer(self, layer_caches: Sequence[Any]) -> None:
        """Give it the empty caches of the first pass. Each that a program takes for its attention
        becomes a `PagedCache`, as it must be in all later passes."""
        self._offered = [cache for cache in layer_caches if _is_pageable(cache)]
        for cache in self._offered:
            cache.make_mask = partial(self._make_mask, getattr(cache, "max_size", 0))

    def _make_mask(
        self, size: int, rows: int, window_size: int | None = None, **_: Any
    ) -> mx.array:
        """Always an array, by which to know the window when a layer is given it."""
        window = window_size or size
        self._masks.append((create_causal_mask(rows, window_size=window or None), Mask(window)))
        return self._masks[-1][0]

    def _trace(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Run:
        values = [*args, *kwargs.values()]
        at = [i for i, x in enumerate(values) if _width(x)]
        (leading,) = {values[i].shape[:-1] for i in at}
        trace = Trace(self._kernels, [_width(values[i]) for i in at], self._half_cache)
        rows = np.arange(ROWS).reshape(*[1] * (len(leading) - 1), ROWS, 1)
        cache_at = [i for i, x in enumerate(values) if any(x is c for c in self._offered)]
        require(len(cache_at) <= 1, "it has several caches")
        size = max((getattr(values[i], "max_size", 0) for i in cache_at), default=0)
        cache = symbols.Cache()

        def stand_in(i: int, x: Any) -> Any:
            if i in at:
                return trace.symbol(at.index(i), rows.repeat(_width(x), axis=-1))
            if i in cache_at or x is None:
                return None if x is None else cache
            masks = [mask for array, mask in self._masks if array is x]
            require(masks and (not size or masks[0].window == size), "it has other arguments")
            return masks[0]

        given = [stand_in(*entry) for entry in enumerate(values)]
        named = dict(zip(kwargs, given[len(args) :], strict=True))
        result = self._on_symbols(module)(*given[: len(args)], **named)
        require(result.shape[:-1] == rows.shape[:-1] and (result.rows == rows).all(), "moves rows")
        trace.finish(result)
        require(cache.is_written == trace.is_causal, "it does not read its cache")
        if not cache.is_written:
            return self._without_cache(trace, at, list(map(_kind, values)))
        assert trace.attention is not None
        self._offered.remove(values[cache_at[0]])
        PagedCache.replace(values[cache_at[0]], self._kernels, trace.attention)
        return lambda values: values[cache_at[0]].run(trace.program, [values[i] for i in at])

    def _on_symbols(self, module: nn.Module) -> Any:
        if type(module) is Linear and not module.before:
            return partial(symbols.project, module.projection, module.outputs)
        if type(module) in ROPES:
            return partial(symbols.rotate, read_rope(module))
        if isinstance(module, Linear | LongRotary):  # what these do depends on the pass
            return None
        return self._symbolic.copy(module, self._on_symbols)

    def _without_cache(self, trace: Trace, at: list[int], kinds: list[Any]) -> Run:
        program, attention = trace.program, trace.attention

        def run(values: Sequence[Any]) -> mx.array | None:
            if list(map(_kind, values)) != kinds:
                return None
            inputs = [values[i] for i in at]
            return self._by_image(program, attention, inputs) if attention else program(inputs)

        return run

    def _by_image(self, program: Any, attention: Attention, inputs: list[mx.array]) -> mx.array:
        """Each input is (..., patches, width). Images go in turn, so only one cache is alive."""
        self._kernels.lower(inputs)
        *leading, patches, _ = inputs[0].shape
        layout, found = self._kernels.layout([Span.chain(0, patches)]), []
        for image in zip(*(x.reshape(-1, *x.shape[-2:]) for x in inputs), strict=True):
            found.append(program(image, layout, attention.new_cache()))
            mx.eval(found[-1])
        return mx.stack(found).reshape(*leading, patches, -1)


def _call_with(run: Run, as_written: Callable[..., Any]) -> Callable[..., Any]:
    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = run([*args, *kwargs.values()])
        return as_written(module, *args, **kwargs) if result is None else result

    return call


def _width(x: Any) -> int:
    """The last axis of an array of rows. 0 for anything else."""
    is_rows = isinstance(x, mx.array) and x.dtype == mx.float32 and x.ndim > 1 and x.size
    return x.shape[-1] if is_rows else 0


def _kind(x: Any) -> Any:
    return _width(x) or type(x)


def _is_pageable(cache: Any) -> bool:
    plain = isinstance(cache, caches.KVCache | caches.RotatingKVCache)
    return plain and not getattr(cache, "keep", 0)
