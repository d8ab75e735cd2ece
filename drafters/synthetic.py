"""A drafter that is as good as you tell it to be, for tests and acceptance sweeps."""

from specdec import Draft, DraftContext, Drafter, SpecdecError, Target


class SyntheticDrafter(Drafter):
    """Copies the target's own output, and spoils some tokens. Its speed-ups are not real ones.

    Args:
        acceptance: the chance of being right, independently at each position of the output.
            By default 0.8, or 1 if `wrong_from` is set.
        wrong_from: every draft is wrong from this position on, counted from 0.
    """

    needs_continuation = True

    def __init__(self, acceptance: float | None = None, wrong_from: int | None = None) -> None:
        if acceptance is None:
            acceptance = 0.8 if wrong_from is None else 1.0
        if not isinstance(acceptance, int | float) or not 0 <= acceptance <= 1:
            raise SpecdecError(f"acceptance must be a number from 0 to 1, not {acceptance!r}.")
        if wrong_from is not None and not (isinstance(wrong_from, int) and wrong_from >= 0):
            raise SpecdecError(f"wrong_from must be a position of 0 or more, not {wrong_from!r}.")
        self.acceptance, self.wrong_from = acceptance, wrong_from

    @property
    def name(self) -> str:
        return "synthetic"

    def attach(self, target: Target) -> None:
        self._vocab_size = target.vocab_size

    def propose(self, state: DraftContext, width: int) -> Draft:
        position = len(state.tokens)
        tokens = list(state.continuation[position - state.prompt_length :][:width])
        for i, token in enumerate(tokens):
            unlucky = state.sampler.draws.uniform(position + i, "synthetic") >= self.acceptance
            if unlucky or (self.wrong_from is not None and i >= self.wrong_from):
                tokens[i] = (token + 1) % self._vocab_size
        return Draft(tokens)
