"""Online distillation (Liu et al., 2023): a drafter that trains on what its target has verified."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.errors import SpecdecError, check_integer, check_number
from specdec.learned import Example, LearnedDrafter
from specdec.learned.drafter import as_trainable
from specdec.learned.losses import find_loss
from specdec.speculation import (
    CompositeDrafter,
    CompositeState,
    Draft,
    DraftContext,
    Drafter,
)
from specdec.store.kinds import ONLINE_DRAFTER
from specdec.target import Tap, Target
from specdec.training.fine_tuner import FineTuner
from specdec.training.passages import Passage

log = logging.getLogger(__name__)

WAITING = 64  # passages that may wait to be learnt from. Beyond that, the oldest are dropped
REPLAY_BYTES = 2**28  # passages are kept to be learnt from again, up to this size


class Interrupted(Exception):
    """The engine is needed."""


@dataclass
class OnlineState(CompositeState):
    passage: Passage | None = None  # that its next rows join


class OnlineDrafter(CompositeDrafter):
    """Drafts as `drafter` does, and keeps the rows that the target accepts. `learn` trains on them.

    Args:
        batch_tokens: the answer tokens in a step.
        epochs: how often a token is trained on, on average. All but the first are replays.
        learning_rate, loss, temperature: as `train.` has them, but the rate is constant.
    """

    taps = ("final",)
    tuner: FineTuner  # `attach` sets it

    def __init__(
        self,
        drafter: LearnedDrafter,
        learning_rate: float = 0.002,
        batch_tokens: int = 512,
        epochs: float = 2.0,
        loss: Any = "kl",
        temperature: float = 1.0,
    ) -> None:
        drafter = as_trainable(drafter)
        if drafter.loads_slowly:
            raise SpecdecError(
                f"The drafter {drafter.name} loads too slowly to take new weights between prompts. "
                "Use one such as mtp, with drafter.weights=stored, q8 or q4."
            )
        check_number("drafter.online.learning_rate", learning_rate, 1e-9, 1)
        check_integer("drafter.online.batch_tokens", batch_tokens, 1, 2**16)
        check_number("drafter.online.epochs", epochs, 1, 100)
        check_number("drafter.online.temperature", temperature, 0.01, 100)
        super().__init__([drafter])
        self._drafter, self._batch_tokens, self._epochs = drafter, batch_tokens, epochs
        self._new_tuner = partial(
            FineTuner,
            drafter,
            learning_rate=learning_rate,
            loss=find_loss(loss),
            temperature=temperature,
        )
        self._target: Target | None = None
        self._waiting: deque[Passage] = deque(maxlen=WAITING)
        self._replay: list[Example] = []
        self.seconds = 0.0  # in `learn`

    @property
    def name(self) -> str:
        return f"online {self._drafter.name}"

    @property
    def cost_key(self) -> str:
        return self._drafter.cost_key

    def attach(self, target: Target) -> None:
        super().attach(target)
        if target is not self._target:
            self.tuner = self._new_tuner(target)
            self._target, self._replay = target, []
            self._waiting.clear()

    def start(self, context: DraftContext) -> OnlineState:
        return OnlineState(context, super().start(context).cursors)

    def commit(self, state: Any, tokens: Sequence[int], taps: dict[Tap, mx.array]) -> None:
        super().commit(state, tokens, taps)
        if state.passage is None:
            state.passage = Passage(state.context.prompt_length)
            self._waiting.append(state.passage)
        for passage in state.passage.extend(state.context.tokens, taps):
            self._waiting.append(passage)
            state.passage = passage

    def propose(self, state: CompositeState, width: int) -> Draft:
        return self._drafter.propose(state.cursors[0].catch_up(), width)

    def propose_batch(self, states: Sequence[CompositeState], widths: Sequence[int]) -> list[Draft]:
        return self._drafter.propose_batch([s.cursors[0].catch_up() for s in states], widths)

    def propose_trees(
        self, states: Sequence[CompositeState], depths: Sequence[int], beams: Sequence[int]
    ) -> list[Draft]:
        return self._drafter.propose_trees([s.cursors[0].catch_up() for s in states], depths, beams)

    def learn(self, is_needed: Callable[[], bool] = lambda: False) -> None:
        """Takes every step for which enough new tokens wait. One that is interrupted is taken
        again at the next call."""

        def pause() -> None:
            if is_needed():
                raise Interrupted

        if self._target is None:
            return
        tuner, started = self.tuner, perf_counter()
        with suppress(Interrupted), tuner.pausing(pause):
            while fresh := self._next_passages():
                examples = [passage.example() for passage in fresh if passage.anchors]
                tuner.step(examples + self._replayed(examples))
                self._remember(examples)
                for _ in fresh:
                    self._waiting.popleft()
            if tuner.applied < len(tuner.losses):
                tuner.apply()
        self.seconds += perf_counter() - started

    def state_dict(self) -> dict[str, Any]:
        if self._target is None:
            return {}
        return {
            "tuner": self.tuner.state_dict(),
            "waiting": [vars(passage.example()) for passage in self._waiting],
            "replay": list(map(vars, self._replay)),
            "seconds": self.seconds,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if not saved:  # the state from before `attach`
            self._drafter.loader.forget_target()
            self._target = None
            return
        self.tuner.load_state_dict(saved["tuner"])
        self._waiting = deque((Passage.of(Example(**e)) for e in saved["waiting"]), WAITING)
        self._replay, self.seconds = [Example(**e) for e in saved["replay"]], saved["seconds"]

    def _next_passages(self) -> list[Passage]:
        """The oldest that wait, if they have a step's share of new tokens or fill the queue."""
        wanted, passages = self._batch_tokens / self._epochs, []
        for passage in self._waiting:
            passages.append(passage)
            if (wanted := wanted - passage.anchors) <= 0:
                return passages
        return passages if len(passages) == WAITING and any(p.anchors for p in passages) else []

    def _replayed(self, fresh: Sequence[Example]) -> list[Example]:
        """Earlier examples, at random, to fill the step."""
        room, chosen = (self._epochs - 1) * sum(example.anchors for example in fresh), []
        for index in np.random.default_rng(len(self.tuner.losses)).permutation(len(self._replay)):
            if room <= 0:
                break
            chosen.append(self._replay[index])
            room -= self._replay[index].anchors
        return chosen

    def _remember(self, examples: Sequence[Example]) -> None:
        self._replay += examples
        sizes = [sum(x.nbytes for x in example.taps.values()) for example in self._replay]
        del self._replay[: np.count_nonzero(np.cumsum(sizes[::-1]) > REPLAY_BYTES)]


def save_learned(drafter: Drafter | None, folder: Path) -> None:
    """Saves each `OnlineDrafter` that is this drafter or a part of it, to a folder in `folder`."""
    for number, online in enumerate(_online_parts(drafter), start=1):
        place = folder / (ONLINE_DRAFTER if number == 1 else f"{ONLINE_DRAFTER}-{number}")
        online.tuner.save(place)
        log.info(
            "The drafter %s took %d steps in %.0f s, off the clock. It is saved in %s",
            *(online.name, len(online.tuner.losses), online.seconds, place),
        )


def _online_parts(drafter: Drafter | None) -> Iterator[OnlineDrafter]:
    if isinstance(drafter, OnlineDrafter):
        yield drafter
    elif isinstance(drafter, CompositeDrafter):
        for part in drafter.parts:
            yield from _online_parts(part)
