"""Decodes each prompt plainly and with each drafter, interleaved."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from specdec.engine import Decoder, Generation, Request
from specdec.errors import SpecdecError
from specdec.progress import progress_bar
from specdec.runs.prompts import Conversation
from specdec.target import Prompt, Target

WARM_UP_TOKENS = 8


@dataclass(frozen=True)
class Pair:
    """One turn, decoded both ways."""

    conversation: Conversation
    turn: int
    plain: Generation
    drafted: Generation
    divergence: dict[str, float] | None  # where the two first differ, if they do


def compare(
    decoders: Sequence[Decoder], conversations: Sequence[Conversation], settings: Request
) -> Iterator[list[Pair]]:
    """Yields a pair for each decoder as each turn ends. All share one plain decoding of it."""
    target = decoders[0].target
    arms = [Decoder(target), *decoders]
    warm_up = target.encode(conversations[0].turns[0])[-32:]
    for arm in arms:
        arm.generate([replace(settings, prompt=warm_up, max_tokens=WARM_UP_TOKENS)])

    done, total = 0, sum(len(conversation.turns) for conversation in conversations)
    with progress_bar("Decoding", "prompts") as progress:
        for conversation in conversations:
            answers: list[str] = []
            for turn in range(len(conversation.turns)):
                request = replace(
                    settings,
                    prompt=_encode(conversation, answers, target.encode),
                    sequence_id=f"{conversation.prompt_id}/{turn}",
                )
                # The arms take turns at going first, so that drift favours none of them.
                order = [(done + i) % len(arms) for i in range(len(arms))]
                results = {i: arms[i].generate([request])[0] for i in order}
                plain, *drafted = (results[i] for i in range(len(arms)))
                answers.append(plain.text)  # every arm continues from the same history
                yield [
                    Pair(conversation, turn, plain, result, find_divergence(target, plain, result))
                    for result in drafted
                ]
                done += 1
                progress(done, total)


def check_lengths(
    conversations: Sequence[Conversation], encode: Callable[[Prompt], list[int]]
) -> None:
    """Refuses a conversation that would not fit the context even with empty answers."""
    for conversation in conversations:
        _encode(conversation, [""] * (len(conversation.turns) - 1), encode)


def find_divergence(
    target: Target, plain: Generation, other: Generation
) -> dict[str, float] | None:
    """The first position where the tokens differ, and how far apart the two tokens' logits are."""
    for position, (ours, theirs) in enumerate(zip(plain.tokens, other.tokens, strict=False)):
        if ours != theirs:
            logits = target.logits(plain.prompt_tokens + plain.tokens[:position], last=1)[0]
            return {"position": position, "logit_gap": float(logits[ours] - logits[theirs])}
    return None


def _encode(
    conversation: Conversation, answers: list[str], encode: Callable[[Prompt], list[int]]
) -> list[int]:
    """The prompt for the turn that follows `answers`."""
    messages = [{"role": "user", "content": conversation.turns[0]}]
    for answer, turn in zip(answers, conversation.turns[1:], strict=False):
        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": turn}]
    try:
        return encode(messages)
    except SpecdecError as error:
        raise SpecdecError(f"Prompt {conversation.prompt_id!r}: {error}") from error
