"""Runs chains and trees through an exported graph, by its mask and positions."""

from collections.abc import Sequence
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np

from specdec.checkpoints.checkpoint import GRAPH, Checkpoint, check_whole
from specdec.errors import SpecdecError
from specdec.kernels import Kernels, LayerCache, Matrix
from specdec.kernels.stock.layout import StockSpan
from specdec.store.checksums import check_unchanged
from specdec.store.formats import FileFormat
from specdec.target.graphs import find_runtime
from specdec.target.network import Packed, Result, Share, Tap, by_sequence, feed

FORMAT = FileFormat(1)  # this versions the config's section
TABLES = "model.safetensors"  # the embedding, and the head unless they are tied
HIDDEN = -1e30  # the mask's value for a slot that a row must not see


class GraphCache:
    """A graph can only append slots, or cut them off its end. So a tree's rejected rows that lie
    before a kept one stay, and are masked from then on."""

    state, is_trimmable = (), True

    def __init__(self, network: "GraphNetwork") -> None:
        self._network = network
        self.held: Any = None  # the graph's state
        self.inputs: list[np.ndarray] = []  # each slot's embedding
        self.slots: list[int] = []  # the committed tokens are in these

    @property
    def end(self) -> int:
        """The slot of the first pending row."""
        return self.slots[-1] + 1 if self.slots else 0

    @property
    def nbytes(self) -> int:
        return self.end * self._network.slot_bytes

    def keep(self, committed: int, path: list[int]) -> None:
        end = self.end
        self.slots += [end + row for row in path]

    def fill(self, length: int) -> None:
        feed(self._network, mx.zeros((length, self._network.hidden_size)), [self])

    def fork(self, length: int) -> "GraphCache":
        """A runtime's state cannot be copied, so the tokens are run again."""
        forked = GraphCache(self._network)
        kept = np.array([self.inputs[slot] for slot in self.slots[:length]])
        feed(self._network, mx.array(kept), [forked])
        return forked


class GraphNetwork:
    tuned = packs = has_experts = False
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
        self.graph = find_runtime(about.get("runtime")).load(folder, kernels.threads)
        self.path = f"{about['runtime']} graph"
        self.vocab_size, self.hidden_size = table.shape
        self.embedding = self.head = kernels.projection([Matrix(table)])
        if "head" in tables:
            self.head = kernels.projection([Matrix(tables["head"])])
        self.nbytes = self.head.nbytes + sum(sizes.values())

    def new_caches(self) -> list[LayerCache]:
        return [GraphCache(self)]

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
        mask = np.full((span.rows, cache.end + len(span.parents)), HIDDEN, np.float32)
        mask[:, cache.slots] = 0
        mask[:, cache.end :][tree.ancestry()[-span.rows :]] = 0
        angles = tree.positions()[-span.rows :, None].astype(np.float32) * self._frequencies
        cos, sin = np.cos(angles) * self._rope_scale, np.sin(angles) * self._rope_scale
        inputs = np.array(x.astype(mx.float32))
        cache.inputs[mask.shape[1] - span.rows :] = inputs
        cache.held, y = self.graph.run(cache.held, inputs, mask, cos, sin)
        states: dict[Tap, mx.array] = {-1: x, "final": mx.array(y, x.dtype)}
        none = mx.zeros((0, self.vocab_size), x.dtype)
        logits = self.head(states["final"][-scored:]) if scored else none
        return logits, {tap: states[tap] for tap in taps}
