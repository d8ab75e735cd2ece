"""Attention to the keys and values in the target's own cache."""

from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx

from specdec.errors import SpecdecError
from specdec.kernels import AttentionSpec, Layout, Span
from specdec.target import Cache, Target


class TargetAttention:
    """Reads the last layer of the target that has a cache of this kind, sliding or not."""

    def __init__(self, target: Target, sliding: bool) -> None:
        specs: Sequence[AttentionSpec] = getattr(target.network, "cache_specs", ())
        fitting = [i for i, spec in enumerate(specs) if bool(spec.window) == sliding]
        if not fitting:
            raise SpecdecError(
                f"{target.name} has no {'sliding' if sliding else 'full'} layer that a drafter can "
                "read. Use a Gemma target that has no experts."
            )
        self._kernels, self._index, self.spec = target.kernels, fitting[-1], specs[fitting[-1]]

    def ask_with(self, **queries: object) -> None:
        """Sets the fields of `spec` that are the reader's own, such as `heads` and `rope`."""
        spec = replace(self.spec, shared=True, key_norm=None, **queries)  # type: ignore[arg-type]
        self._attend = self._kernels.attention(spec)

    def __call__(self, queries: mx.array, layout: Layout, caches: Sequence[Cache]) -> mx.array:
        return self._attend(queries, layout, [cache.layers[self._index] for cache in caches])

    @staticmethod
    def layout(target: Target, caches: Sequence[Cache], ahead: int) -> Layout:
        """One query a cache. It sees what the last token saw, from `ahead` positions later."""
        ends = (cache.length - 1 for cache in caches)
        return target.kernels.layout([Span(end, [-1], 1, [[end + ahead] * 3]) for end in ends])
