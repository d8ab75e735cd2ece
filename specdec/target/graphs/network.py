"""Runs chains and trees through an exported graph, by its mask and positions."""

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np

from specdec.checkpoints.checkpoint import GRAPH, Checkpoint, check_whole
from specdec.errors import SpecdecError
from specdec.kernels import Kernels, LayerCache, Matrix, Span
from specdec.kernels.stock.layout import StockSpan
from specdec.store.checksums import check_unchanged
from specdec.store.formats import FileFormat
from specdec.target.graphs import Graph, Inputs, find_runtime
from specdec.target.network import Packed, Result, Share, Tap, by_sequence, feed

FORMAT = FileFormat(1)  # this versions the config's section
TABLES = "model.safetensors"  # the embedding, and the head unless they are tied


class GraphCache:
    """Knows which of a graph's slots holds each token. Nothing in a slot is ever moved: a rejected
    row is masked, until another takes its slot."""

    state, is_trimmable = (), True

    def __init__(self, network: "GraphNetwork") -> None:
        self._network, self._capacity = network, network.graph.capacity
        self.held: Any = None  # the graph's state
        self.inputs: dict[int, np.ndarray] = {}  # each slot's embedding
        self.slots: list[int] = []  # the committed tokens are in these
        self.pending: list[int] = []
        self.overflowed = False  # whether a pending row did

    @property
    def end(self) -> int:
        """The slot after the last in use."""
        return max(self.slots + self.pending, default=-1) + 1

    @property
    def nbytes(self) -> int:
        return (self._capacity or self.end) * self._network.slot_bytes

    def place(self, span: Span) -> list[int]:
        """Finds slots for the span's new rows. A state that grows cannot use its gaps."""
        del self.pending[len(span.parents) - span.rows :]  # the rest were padding
        if self._capacity is None:
            free = np.arange(span.rows) + self.end
        else:
            free = np.setdiff1d(np.arange(self._capacity), self.slots + self.pending)
        if len(free) < span.rows:
            raise SpecdecError(
                f"This graph has {self._capacity:,} slots, too few for {span.committed:,} tokens "
                f"and {len(span.parents):,} rows. Draft fewer, or export a longer export.context."
            )
        self.pending += free[: span.rows].tolist()
        return self.pending[-span.rows :]

    def keep(self, committed: int, path: list[int]) -> None:
        self.slots += [self.pending[row] for row in path]
        drops_rows, self.pending = len(path) < len(self.pending), []
        if self.overflowed and drops_rows:  # no mask hides a NaN, and a write spreads it
            fresh = self.fork(len(self.slots))
            self.held, self.inputs, self.slots = fresh.held, fresh.inputs, fresh.slots
        self.overflowed = False

    def fill(self, length: int) -> None:
        hidden = self._network.hidden_size
        if self._capacity is None:
            feed(self._network, mx.zeros((length, hidden)), [self])
        else:  # such a state starts as zeros, and has one size and one cost at any length
            self.slots = list(range(min(length, self._capacity - 1)))
            self.inputs = dict.fromkeys(self.slots, np.zeros(hidden, np.float32))

    def fork(self, length: int) -> "GraphCache":
        """A runtime's state cannot be copied, so the tokens are run again."""
        forked = GraphCache(self._network)
        kept = np.array([self.inputs[slot] for slot in self.slots[:length]])
        feed(self._network, mx.array(kept), [forked])
        return forked


class GraphNetwork:
    tuned = exact = packs = has_experts = False
    takes_trees = takes_embeddings = True

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels) -> None:
        folder, self.kernels = checkpoint.folder, kernels
        about = FORMAT.parse(checkpoint.read_config()[GRAPH], folder / "config.json")
        check_unchanged(folder, "Export it again.")
        check_whole(folder / TABLES)
        tables: Any = mx.load(str(folder / TABLES))
        try:
            self.depth, self.slot_bytes = int(about["layers"]), int(about["slot_bytes"])
            self._frequencies = np.array(about["rope_frequencies"], np.float32)
            self._rope_scale, table = float(about["rope_scale"]), tables["embedding"]
            sizes = dict(about["file_bytes"])
        except (KeyError, TypeError, ValueError) as error:
            raise SpecdecError(f"The export in {folder} lacks {error}. Export it again.") from error
        for name, size in sizes.items():
            if not (file := folder / name).is_file() or file.stat().st_size != size:
                raise SpecdecError(f"{file} is missing or damaged. Export it again.")
        self.graph = find_runtime(about.get("runtime")).load(folder, about, kernels.threads)
        self.path = self.graph.name
        self.vocab_size, self.hidden_size = table.shape
        self.embedding = self.head = kernels.projection([Matrix(table)])
        if "head" in tables:
            self.head = kernels.projection([Matrix(tables["head"])])
        self.nbytes = self.head.nbytes + sum(sizes.values())

    def new_caches(self) -> list[LayerCache]:
        return [GraphCache(self)]

    def with_graph(self, graph: Graph) -> "GraphNetwork":
        other = copy.copy(self)
        other.graph, other.path = graph, graph.name
        return other

    def with_layers(self, kept: Sequence[int]) -> NoReturn:
        raise SpecdecError("An exported graph cannot leave layers out. Use the original model.")

    def __call__(self, batch: Packed) -> Result:
        if inner := set(batch.taps) - {-1, "final"}:
            raise SpecdecError(
                f"An exported graph has no tap {inner.pop()!r}. Use a drafter that needs none."
            )
        return by_sequence(self._run, batch)

    def _run(self, share: Share) -> Result:
        tokens, span, (cache,), scored, taps = share
        tree = StockSpan(span)
        x = tokens if tokens.ndim == 2 else self.embedding.lookup(tokens)
        slots = cache.place(span)
        sees = np.zeros((span.rows, cache.end), bool)
        sees[:, cache.slots] = True
        sees[:, cache.pending] = tree.ancestry()[-span.rows :]
        angles = tree.positions()[-span.rows :, None].astype(np.float32) * self._frequencies
        cos, sin = np.cos(angles) * self._rope_scale, np.sin(angles) * self._rope_scale
        rows = np.array(x.astype(mx.float32))
        cache.inputs |= zip(slots, rows, strict=True)
        cache.held, y = self.graph.run(cache.held, Inputs(rows, slots, sees, cos, sin))
        cache.overflowed |= not np.isfinite(y).all()
        states: dict[Tap, mx.array] = {-1: x, "final": mx.array(y, x.dtype)}
        none = mx.zeros((0, self.vocab_size), x.dtype)
        logits = self.head(states["final"][-scored:]) if scored else none
        return logits, {tap: states[tap] for tap in taps}
