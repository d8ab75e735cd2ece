"""Turns a body into the engine's requests."""

import secrets
from dataclasses import fields, replace
from typing import Any

from specdec.engine import Request
from specdec.engine.grammar import Grammar
from specdec.errors import SpecdecError
from specdec.sampling import Sampling
from specdec.serving.bodies import MAX_SEQUENCES, Body, CompletionBody
from specdec.target import Target

AS_TEXT = {"chat_template": False}
MAX_REPLY_ENTRIES = 500_000


def completion_requests(body: CompletionBody, target: Target, defaults: Request) -> list[Request]:
    if (count := len(body.prompts) * body.n) > MAX_SEQUENCES:
        raise SpecdecError(f"It asks for {count} answers. Ask for up to {MAX_SEQUENCES} at once.")
    scored = body.logprobs if body.echo else None
    request = replace(settings(body, defaults), logprobs=body.logprobs, prompt_logprobs=scored)
    if (schema := body.response_format.definition) is not None:
        check_can_end(body)
        request = replace(request, constraint=Grammar(schema).start(target, target.end_tokens))
    prompts = (target.encode(p, AS_TEXT if isinstance(p, str) else None) for p in body.prompts)
    requests = [replace(request, prompt=prompt) for prompt in prompts]
    check_reply_size(requests, target.context_length, body.echo)
    return requests


def check_reply_size(requests: list[Request], context_length: int, echoes: bool = False) -> None:
    """Counts each token that is echoed or scored, and its alternatives."""
    entries = 0
    for request in requests:
        tokens = len(request.prompt) if echoes else 0
        if request.logprobs is not None:
            tokens += min(request.max_tokens, context_length - len(request.prompt))
        entries += request.n * tokens * (1 + (request.logprobs or 0))
    if entries > MAX_REPLY_ENTRIES:
        raise SpecdecError(
            f"The reply could list {entries:,} tokens, and the limit is {MAX_REPLY_ENTRIES:,}. "
            "Lower max_tokens, n or the logprobs, or send fewer prompts at once."
        )


def check_can_end(body: Body) -> None:
    if body.ignore_eos:
        raise SpecdecError(
            "Under response_format, or a strict or forced tool, the answer must end. "
            "Leave ignore_eos out."
        )


def settings(body: Body, defaults: Request) -> Request:
    """Everything but the prompt, the grammar and the logprobs."""
    given: dict[str, Any] = body.model_dump(include={f.name for f in fields(Sampling)})
    sampling = {name: value for name, value in given.items() if value is not None}
    if body.top_k == -1:  # as vLLM's clients say "all"
        sampling["top_k"] = 0
    limits = (body.max_completion_tokens, body.max_tokens)
    return replace(
        defaults,
        template_kwargs=None,  # since the prompt will be tokens
        max_tokens=next((limit for limit in limits if limit is not None), defaults.max_tokens),
        sampling=replace(defaults.sampling, **sampling),
        seed=secrets.randbits(64) if body.seed is None else body.seed % 2**64,
        stop=defaults.stop if body.stop is None else body.stop,
        end_tokens=() if body.ignore_eos else None,
        constraint=None,
        n=body.n,
    )
