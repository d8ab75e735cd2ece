"""Drafts with a model of another tokenizer, through text (after SLEM, arXiv 2502.05202).

Its draft is a fixed guess with no distribution, so every rule stays lossless on it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from drafters.model.decoding import Decoder, ModelState
from specdec import Draft, DraftContext, Target
from specdec.learned import DraftBuilder, TreeBuilder, tree_builder

SEAM = 8  # tokens that are read again with new text, since it may merge with them
BROKEN = "\ufffd"  # ends the text of tokens that stop inside a character

Tokens = tuple[int, ...]


class Speller:
    """One model's tokenizer, on pieces of a longer text."""

    def __init__(self, model: Target) -> None:
        self._tokenizer, self._size = model.tokenizer, model.vocab_size
        self._names = model.tokenizer.get_vocab()
        marked, bare = (model.tokenizer.encode("a", add_special_tokens=x) for x in (True, False))
        self.start = marked[: marked.index(bare[0])]  # what the tokenizer puts before a text

    def read_prompt(self, writer: "Speller", prompt: Sequence[int]) -> list[int]:
        """Another's prompt, with this model's start token in place of the writer's."""
        # One that only a chat template writes may be a marker of turns, which both models know.
        if writer.start or writer._tokenizer.bos_token not in self._names:
            prompt = prompt[prompt[0] == writer._tokenizer.bos_token_id :]
        tokens = self.encode(self.renamed(writer, writer.decode(prompt)))
        return tokens if tokens[: len(self.start)] == self.start else self.start + tokens

    def renamed(self, writer: "Speller", text: str) -> str:
        """Another's text, with this model's end token in place of one that it lacks."""
        theirs, ours = writer._tokenizer.eos_token, self._tokenizer.eos_token
        return text.replace(theirs, ours) if theirs and ours and theirs not in self._names else text

    def encode(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return [token for token in tokens if token < self._size]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def text_after(self, before: Sequence[int], paths: Sequence[Sequence[int]]) -> list[str]:
        start = len(self.decode(tail := before[-SEAM:]))
        return [self.decode([*tail, *path])[start:] for path in paths]

    def tokens_after(self, before: Sequence[int], texts: Sequence[str]) -> list[Tokens]:
        """Empty for a text that would have changed the tokens before it."""
        old = self.encode(tail := self.decode(before[-SEAM:]))
        found = (self.encode(tail + text) for text in texts)
        return [tuple(new[len(old) :]) if new[: len(old)] == old else () for new in found]

    def extend(self, tokens: list[int], text: str) -> int:
        """Appends the text, and returns how many of the tokens stayed as they were."""
        tail = self.decode(tokens[-SEAM:])
        old, new = self.encode(tail), self.encode(tail + text)
        shared = sum(takewhile(bool, map(int.__eq__, old, new)))
        kept = len(tokens) - len(old) + shared
        if kept < 0 or tokens[kept:] != old[shared:]:  # the tail alone is split otherwise
            kept, new, shared = len(tokens), self.encode(text), 0
        tokens[kept:] = new[shared:]
        return kept


@dataclass
class TranslatedState:
    context: DraftContext  # in the target's tokens
    inner: ModelState
    tokens: list[int]  # the same text in the model's
    read: int  # how many of the target's tokens have been translated


class Translator:
    def __init__(self, target: Target, model: Target, decoder: Decoder) -> None:
        self._theirs, self._ours, self._decoder = Speller(target), Speller(model), decoder

    def start(self, context: DraftContext) -> TranslatedState:
        tokens = self._ours.read_prompt(self._theirs, context.tokens[: context.prompt_length])
        settled = max(0, len(tokens) - SEAM)
        inner = replace(
            context,
            tokens=tokens,
            prompt_length=settled,
            sampler=context.sampler.as_greedy(),
            reuses_prefixes=context.reuses_prefixes and settled > 0,
            choices=(),
        )
        return TranslatedState(context, self._decoder.start(inner), tokens, context.prompt_length)

    def build_drafts(self, states: Sequence[Any], builders: Sequence[DraftBuilder]) -> None:
        ready = [pair for pair in zip(states, builders, strict=True) if self._catch_up(pair[0])]
        trees = [
            tree_builder(
                replace(state.inner.context, goes_on=outer.context.goes_on), outer.limit, outer.beam
            )
            for state, outer in ready
        ]
        self._decoder.build_drafts([state.inner for state, _ in ready], trees)
        for (state, builder), tree in zip(ready, trees, strict=True):
            branches = isinstance(builder, TreeBuilder)
            probs = self._probs(state, tree.draft() if branches else tree.chain())
            builder.give(_as_draft(probs, builder.limit, branches))

    def _catch_up(self, state: TranslatedState) -> bool:
        """Whether there is text to go on from."""
        theirs = state.context.tokens
        (text,) = self._theirs.text_after(theirs[: state.read], [theirs[state.read :]])
        if text.endswith(BROKEN):
            return False
        kept = self._ours.extend(state.tokens, self._ours.renamed(self._theirs, text))
        state.read = len(theirs)
        if len(state.tokens) <= state.inner.context.prompt_length:
            return False
        self._decoder.rewind(state.inner, min(kept, len(state.tokens) - 1))
        return True

    def _probs(self, state: TranslatedState, draft: Draft) -> dict[Tokens, float]:
        """The probability of each path, respelt in the target's tokens. A node adds only the
        probability that none of its children follows, since a child may merge with its end."""
        paths: dict[int, list[int]] = {-1: []}
        path_probs, ends = {-1: 1.0}, defaultdict[int, float](float)
        for node, parent in enumerate(draft.parents or range(-1, len(draft.tokens) - 1)):
            paths[node] = [*paths[parent], int(draft.tokens[node])]
            path_probs[node] = ends[node] = path_probs[parent] * float(
                draft.features["confidence"][node]
            )
            ends[parent] -= path_probs[node]
        del paths[-1]
        texts = [
            self._theirs.renamed(self._ours, text.rstrip(BROKEN))
            for text in self._ours.text_after(state.tokens, [*paths.values()])
        ]
        probs = defaultdict[Tokens, float](float)
        for node, tokens in enumerate(self._theirs.tokens_after(state.context.tokens, texts)):
            for length in range(1, len(tokens) + 1):
                probs[tokens[:length]] += max(ends[node], 1e-9)
        return probs


def _as_draft(probs: dict[Tokens, float], depth: int, branches: bool) -> Draft:
    nodes: dict[Tokens, int] = {(): -1}
    tokens: list[int] = []
    parents, confidences = [], []
    for path in sorted(probs, key=lambda path: (len(path), -probs[path])):
        parent = nodes.get(path[:-1])
        if parent is not None and len(path) <= depth and (branches or parent not in parents):
            nodes[path] = len(tokens)
            tokens.append(path[-1])
            parents.append(parent)
            confidences.append(min(1.0, probs[path] / probs.get(path[:-1], 1.0)))
    return Draft(tokens, {"confidence": confidences}, parents if branches else None)
