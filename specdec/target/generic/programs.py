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
        inputs = [i for i, x in enumerate(values) if _width(x)]
        shapes = {values[i].shape[:-1] for i in inputs}
        require(len(shapes) == 1, "its inputs are not rows of one pass")
        rows = np.arange(ROWS).reshape(*[1] * (len(shapes.pop()) - 1), ROWS, 1)
        trace = Trace(self._kernels, [_width(values[i]) for i in inputs], self._half_cache)
        given = [
            trace.symbol(inputs.index(i), rows.repeat(_width(x), axis=-1))
            if i in inputs
            else self._stand_in(x)
            for i, x in enumerate(values)
        ]
        named = dict(zip(kwargs, given[len(args) :], strict=True))
        trace.finish(self._on_symbols(module)(*given[: len(args)], **named), rows)

        written = [i for i, x in enumerate(given) if isinstance(x, symbols.Cache) and x.is_written]
        require(len(written) == (trace.mask is not None), "it does not attend to its cache")
        if not (trace.attention and trace.mask):
            return self._without_cache(trace, values, inputs)
        (at,) = written
        require(getattr(values[at], "max_size", 0) in (0, trace.mask.window), "it has two windows")
        self._offered.remove(values[at])
        PagedCache.replace(values[at], self._kernels, trace.attention)
        return lambda values: values[at].run(trace.program, [values[i] for i in inputs])

    def _stand_in(self, x: Any) -> Mask | symbols.Cache | None:
        if any(x is cache for cache in self._offered):
            return symbols.Cache()
        mask = next((mask for array, mask in self._masks if array is x), None)
        require(mask or x is None, "it has an argument that is no input, mask or cache")
        return mask

    def _on_symbols(self, module: nn.Module) -> Any:
        if type(module) is Linear and not module.before:
            return partial(symbols.project, module.projection, module.outputs)
        if type(module) in ROPES:
            return partial(symbols.rotate, read_rope(module))
        if isinstance(module, Linear | LongRotary):  # what these do depends on the pass
            return None
        return self._symbolic.copy(module, self._on_symbols)

    def _without_cache(self, trace: Trace, first: Sequence[Any], at: list[int]) -> Run:
        """A module may be called again with other sizes, or with an argument that was None."""
        program, attention, count = trace.program, trace.attention, len(first)
        kinds = {i: _kind(x) for i, x in enumerate(first) if i in at or x is None}

        def run(values: Sequence[Any]) -> mx.array | None:
            if len(values) != count or any(_kind(values[i]) != kind for i, kind in kinds.items()):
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
