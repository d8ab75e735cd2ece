"""What a small model need not read again of a prompt."""

from itertools import takewhile

from specdec import Cache, PrefixCache, SpecdecError, Target
from specdec.learned import PREFILL_CHUNK

PREFIX_BYTES = 2**28  # for its own caches of prompts, where the engine reuses the target's
MIN_OPENING = 8  # tokens; fewer are read about as fast as a cache is copied


class PromptCaches:
    def __init__(self, model: Target) -> None:
        self._model, self._prefixes = model, PrefixCache(model, PREFIX_BYTES)
        self._opening = _opening(model)
        self._opened: Cache | None = None

    def with_prefix(self, prompt: list[int], scope: str) -> Cache:
        """The prompt's cache, from that of any earlier prompt of its scope. It is kept in turn."""
        model = self._model
        cache, _ = self._prefixes.fetch(prompt, scope=scope) or (model.new_cache(), {})
        # Where rounding depends on a pass's rows, only whole chunks are worth keeping.
        whole = len(prompt) // PREFILL_CHUNK * PREFILL_CHUNK
        model.prefill(cache, prompt[cache.length : len(prompt) if model.exact else whole])
        self._prefixes.store(prompt, cache, {}, len(prompt), scope)
        return cache

    def with_opening(self, prompt: list[int]) -> Cache | None:
        """A cache of the chat template's opening, if the prompt has that. It holds no user's text.

        Only the first such prompt pays for reading it. On an exact model it changes no draft.
        """
        model, opening = self._model, self._opening
        if not (model.exact and len(opening) >= MIN_OPENING and prompt[: len(opening)] == opening):
            return None
        if self._opened is None:
            model.prefill(cache := model.new_cache(), opening)
            self._opened = cache
        return self._opened.fork()


def _opening(model: Target) -> list[int]:
    """The tokens before a user's first message, such as a default system message."""
    try:
        pairs = zip(model.encode("a"), model.encode("1"), strict=False)
    except SpecdecError:  # the template needs more than a message
        return []
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
