"""A loaded model, and its one pass over packed rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from numbers import Integral
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.chat.encoding import Prompt, encode_prompt
from specdec.chat.media import media_of
from specdec.chat.template import Variables
from specdec.errors import SpecdecError
from specdec.kernels import Kernels, claim_stream, release_buffers
from specdec.target.cache import Cache
from specdec.target.graphs import Graph
from specdec.target.network import (
    GPU_PREFILL_CHUNK,
    PREFILL_CHUNK,
    Network,
    Packed,
    Tap,
    slices,
)
from specdec.target.vision import Vision

MAX_PENDING = 2**15  # a cache holds this many pending rows, unless the context is longer


@dataclass(frozen=True)
class Rows:
    """One sequence's share of a pass: the `tokens` to run, after those in its `cache`."""

    cache: Cache
    tokens: Sequence[int] | mx.array  # an int32 array may be unevaluated
    logits: int | None = None  # how many of the last rows need logits; by default all
    # Each row's parent, as an index into the cache's pending rows, these included; -1 is the last
    # committed token. By default the rows form a chain after the last pending row.
    parents: Sequence[int] | None = None
    embeddings: mx.array | None = None  # (tokens, hidden), to feed in place of the tokens' own


@dataclass(frozen=True)
class Output:
    """The lazy results for one `Rows`."""

    logits: mx.array  # (rows asked for, vocabulary)
    taps: dict[Tap, mx.array]  # (rows, hidden) each


@dataclass(eq=False)
class Target:
    """The model whose text is wanted. `load_target` makes one.

    It has the model's `tokenizer`, `context_length` and `end_tokens`. `weights` names its format,
    `kv_bits` is set if its cache is quantised, and `revision` is its commit on the hub, or a hash
    for a folder.
    """

    name: str
    source: str  # its name, with its commit if it is from the hub
    revision: str
    digest: str  # it covers every byte of the weights, adapter, configs, tokenizer and templates
    weights: str
    context_length: int
    end_tokens: frozenset[int]
    tokenizer: Any = field(repr=False)
    network: Network = field(repr=False)
    vision: Vision = field(repr=False)
    config: dict[str, Any] = field(default_factory=dict, repr=False)  # its config.json
    kv_bits: int | None = None
    rows: tuple[int, ...] = ()  # the only row counts that a pass may have
    expanded: bool = False  # stock MLX lacks the weights' format, so its costs are not the format's
    # The arguments of `load_target`. A copy that `replace` has changed has none.
    options: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def kernels(self) -> Kernels:
        """The operators that it runs on, such as `softmax` and `top_k`."""
        return self.network.kernels

    @property
    def vocab_size(self) -> int:
        """Rows of the embedding, which may be padded past the tokenizer's."""
        return self.network.vocab_size

    @property
    def hidden_size(self) -> int:
        """The size of each hidden state."""
        return self.network.hidden_size

    @property
    def depth(self) -> int:
        """Its number of layers."""
        return self.network.depth

    @property
    def exact(self) -> bool:
        """Whether a row's logits are bit-identical whatever shares its pass."""
        return self.kernels.exact and self.network.exact

    @property
    def takes_trees(self) -> bool:
        """Whether one pass can verify a tree, and not only a chain."""
        kernels = self.kernels
        # Our Metal attention has no quantised cache, and stock MLX's is not exact on a tree.
        is_inexact = kernels.exact and not kernels.native and self.kv_bits is not None
        return self.network.takes_trees and kernels.takes_trees and not is_inexact

    @property
    def prefill_chunk(self) -> int:
        """The most rows of a prompt in one pass. The exact mode takes them singly in any case."""
        is_wide = mx.default_device() == mx.gpu and not self.kernels.exact
        return GPU_PREFILL_CHUNK if is_wide else PREFILL_CHUNK

    @property
    def graph(self) -> Graph | None:
        """What runs its layers, if it is an export."""
        return getattr(self.network, "graph", None)

    @property
    def is_timed(self) -> bool:
        """Whether its speed means anything. An evaluator's does not."""
        return self.graph is None or self.graph.is_timed

    def check_timed(self) -> None:
        if not self.is_timed:
            raise SpecdecError(
                f"{self.name} runs here on an evaluator, which gives no timings. Time it on a Mac "
                "with macOS 15 or later, or use `specdec generate` or `specdec check`."
            )

    def describe(self) -> str:
        kernels = self.kernels
        where = f"{kernels.name} kernels, {kernels.threads} threads"
        if not kernels.native:
            where = "stock MLX" if kernels.name == "stock" else f"{kernels.name} kernels"
        path = "" if self.network.tuned else f", {self.network.path}"
        expanded = " (expanded, so not at that format's cost)" if self.expanded else ""
        cache = f", {self.kv_bits}-bit cache" if self.kv_bits else ""
        rows = f", passes of {' or '.join(map(str, self.rows))} rows" if self.rows else ""
        return f"{self.name}, {self.weights} weights{expanded}{cache}{rows}, {where}{path}"

    def encode(self, prompt: Prompt, template_kwargs: Variables | None = None) -> list[int]:
        """Applies the chat template, and runs the vision tower on any images. Refuses a prompt
        that is empty or fills the context."""
        tokens = encode_prompt(
            self.tokenizer,
            self.vision.encode,
            prompt,
            template_kwargs,
            context_length=self.context_length,
        )
        self._check_ids(tokens)
        if media := media_of(tokens):
            self.vision.look(media)
        return tokens

    def embed(self, tokens: Sequence[int] | np.ndarray | mx.array) -> mx.array:
        """(tokens, hidden): rows of the embedding table, unscaled."""
        claim_stream()
        if not isinstance(tokens, mx.array) and len(tokens):
            self._check_ids(tokens)
        return self.network.embedding.lookup(mx.asarray(tokens).astype(mx.int32))

    def with_layers(self, layers: Iterable[int]) -> "Target":
        """The model with only these layers, numbered again from 0. It shares their weights."""
        kept = list(layers) if isinstance(layers, Iterable) else []
        whole = all(isinstance(i, Integral) and not isinstance(i, bool) for i in kept)
        if not (kept and whole and all(a < b for a, b in pairwise([-1, *kept, self.depth]))):
            raise SpecdecError(
                f"Cannot keep the layers {kept or layers!r} of {self.name}. "
                f"List one or more from 0 to {self.depth - 1}, in rising order."
            )
        kept = list(map(int, kept))
        suffix = f"[{_as_ranges(kept)}]"
        network = self.network.with_layers(kept)
        return replace(
            self,
            name=self.name + suffix,
            revision=self.revision + suffix,
            digest=self.digest + suffix,
            network=network,
        )

    def new_cache(self) -> Cache:
        """An empty cache, for one sequence."""
        claim_stream()
        return Cache(self.network.new_caches())

    def forward(self, batch: Sequence[Rows], taps: Sequence[Tap] = ()) -> list[Output]:
        """Runs all the rows together, and leaves them pending in their caches."""
        claim_stream()
        self.check_taps(taps)
        max_pending = max(MAX_PENDING, self.context_length)
        if any(rows.cache.pending + len(rows.tokens) > max_pending for rows in batch):
            raise SpecdecError(
                f"A cache holds at most {max_pending:,} pending rows. Give it fewer."
            )
        if len({id(rows.cache) for rows in batch}) != len(batch):
            raise ValueError("A cache can appear only once in a pass.")
        spans = [rows.cache.span(len(rows.tokens), rows.parents) for rows in batch]
        scored = [len(rows.tokens) if rows.logits is None else rows.logits for rows in batch]
        for span, count in zip(spans, scored, strict=True):
            if not span.rows or not 0 <= count <= span.rows:
                raise ValueError(f"Cannot give logits for {count} of {span.rows} rows.")
            if not (self.takes_trees or span.is_chain):
                raise SpecdecError(f"{self.name} verifies chains only. Leave `parents` out.")
        for rows in batch:
            shape = len(rows.tokens), self.hidden_size
            if rows.embeddings is not None and rows.embeddings.shape != shape:
                raise ValueError(f"These rows need embeddings of shape {shape}.")

        layers = [rows.cache.layers for rows in batch]
        logits, states = self.network(Packed(self._pack(batch), spans, layers, scored, taps))
        for rows, span in zip(batch, spans, strict=True):
            rows.cache.extend(span)
        if len(batch) == 1:
            return [Output(logits, states)]
        parts = zip(slices(scored), slices(span.rows for span in spans), strict=True)
        return [
            Output(logits[scored_rows], {tap: state[all_rows] for tap, state in states.items()})
            for scored_rows, all_rows in parts
        ]

    def prefill(
        self,
        cache: Cache,
        tokens: Sequence[int] | mx.array,
        taps: Sequence[Tap] = (),
        logits: int = 0,
    ) -> Output:
        """Feeds and commits any number of tokens, a chunk at a time, and does not wait for them.

        Returns the logits of the last `logits` rows, and the taps of all.
        """
        if cache.pending:
            raise ValueError("A cache with pending rows cannot prefill. Commit or roll back first.")
        if not 0 <= logits <= len(tokens):
            raise ValueError(f"Cannot give logits for {logits} of {len(tokens)} rows.")
        if not len(tokens):
            self.check_taps(taps)
            no_rows = mx.zeros((0, self.hidden_size))
            return Output(mx.zeros((0, self.vocab_size)), dict.fromkeys(taps, no_rows))
        if not isinstance(tokens, mx.array):
            self._check_ids(tokens)  # all of them, before the cache takes any

        cache.media = cache.media or media_of(tokens)
        outputs, first_scored = [], len(tokens) - logits
        for start in range(0, len(tokens), self.prefill_chunk):
            chunk = tokens[start : start + self.prefill_chunk]
            scored = max(0, start + len(chunk) - max(start, first_scored))
            (output,) = self.forward([Rows(cache, chunk, scored)], taps)
            cache.commit()
            # MLX queues only so much work, so a chunk's activations are freed as the next runs.
            mx.async_eval(cache.state, output.logits, output.taps)
            outputs.append(output)
            release_buffers(self.kernels)
        return Output(
            mx.concatenate([output.logits for output in outputs]),
            {tap: mx.concatenate([output.taps[tap] for output in outputs]) for tap in taps},
        )

    def logits(self, tokens: Sequence[int], last: int | None = None) -> mx.array:
        """(rows, vocabulary) in float32, from an empty cache: of every row, or the `last` ones."""
        if not 0 < len(tokens) <= self.context_length:
            raise SpecdecError(
                f"Give from 1 to {self.context_length:,} tokens, not {len(tokens):,}."
            )
        rows = len(tokens) if last is None else min(last, len(tokens))
        logits = self.prefill(self.new_cache(), tokens, logits=rows).logits.astype(mx.float32)
        mx.eval(logits)
        return logits

    def check_taps(self, taps: Sequence[Tap]) -> None:
        for tap in taps:
            if tap != "final" and tap not in range(-1, self.network.depth):
                raise SpecdecError(
                    f"{self.name} has no tap {tap!r}. "
                    f"Use a layer from 0 to {self.network.depth - 1}, -1, or 'final'."
                )

    def _pack(self, batch: Sequence[Rows]) -> mx.array:
        arrays = []
        for rows in batch:
            if isinstance(rows.tokens, mx.array):
                arrays.append(rows.tokens.astype(mx.int32))
            else:
                self._check_ids(rows.tokens)
                arrays.append(mx.array(list(map(int, rows.tokens)), mx.int32))
        if any(rows.embeddings is not None or _has_images(rows) for rows in batch):
            if not self.network.takes_embeddings:
                raise SpecdecError(f"{self.name} takes only tokens, and no embeddings or images.")
            arrays = list(map(self._embeddings, batch, arrays))
            widest = max(x.shape[1] for x in arrays)
            arrays = [
                x if x.shape[1] == widest else mx.pad(x, [(0, 0), (0, widest - x.shape[1])])
                for x in arrays
            ]
        return arrays[0] if len(arrays) == 1 else mx.concatenate(arrays)

    def _embeddings(self, rows: Rows, ids: mx.array) -> mx.array:
        x = self.embed(ids) if rows.embeddings is None else rows.embeddings
        cache = rows.cache
        if cache.media is None or not _has_images(rows):
            return x
        return cache.media.insert(x, cache.length + cache.pending)

    def _check_ids(self, tokens: Sequence[int] | np.ndarray) -> None:
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.vocab_size:
                raise SpecdecError(
                    f"Token id {token} is not in {self.name}. Use 0 to {self.vocab_size - 1}."
                )


def _has_images(rows: Rows) -> bool:
    if (media := rows.cache.media) is None:
        return False
    overlap = media.overlaps(rows.cache.length + rows.cache.pending, len(rows.tokens))
    return overlap.start < overlap.stop


def _as_ranges(numbers: Sequence[int]) -> str:
    """[0, 1, 2, 5] gives "0-2,5"."""
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
