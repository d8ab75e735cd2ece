"""Turns a body into the engine's requests."""

import secrets
from dataclasses import fields, replace
from typing import Any

from specdec.engine import Request
from specdec.engine.grammar import Grammar
from specdec.errors import SpecdecError
from specdec.sampling import Sampling
from specdec.serving.bodies import MAX_SEQUENCES, Body, ChatBody, CompletionBody
from specdec.serving.reasoning import AfterReasoning, opens_reasoning
from specdec.target import Target

AS_TEXT = {"chat_template": False}


def completion_requests(body: CompletionBody, target: Target, defaults: Request) -> list[Request]:
    if (count := len(body.prompts) * body.n) > MAX_SEQUENCES:
        raise SpecdecError(f"It asks for {count} answers. Ask for up to {MAX_SEQUENCES} at once.")
    scored = body.logprobs if body.echo else None
    request = replace(_settings(body, defaults), logprobs=body.logprobs, prompt_logprobs=scored)
    prompts = (target.encode(p, AS_TEXT if isinstance(p, str) else None) for p in body.prompts)
    return [replace(request, prompt=prompt) for prompt in prompts]


def chat_requests(body: ChatBody, target: Target, defaults: Request) -> list[Request]:
    request, tokenizer = _settings(body, defaults), target.tokenizer
    if body.top_logprobs and not body.logprobs:
        raise SpecdecError("top_logprobs needs logprobs. Set that to true.")
    variables = {**(defaults.template_kwargs or {}), **body.chat_template_kwargs}
    if tools := body.offered_tools:
        if not tokenizer.has_tool_calling:
            raise SpecdecError("mlx-lm has no parser for this model's tool calls. Leave tools out.")
        if request.constraint is not None:
            raise SpecdecError("Under response_format no tool could be called. Leave one out.")
        if not body.parallel_tool_calls:
            if not tokenizer.tool_call_end:
                raise SpecdecError("This model's calls come together. Allow parallel_tool_calls.")
            request = replace(request, stop=[*request.stops, tokenizer.tool_call_end])
        variables["tools"] = tools
    prompt = target.encode([message.for_template() for message in body.messages], variables)
    if request.constraint is not None and opens_reasoning(tokenizer, prompt):
        request = replace(request, constraint=AfterReasoning(request.constraint))
    return [replace(request, prompt=prompt, logprobs=body.top_logprobs if body.logprobs else None)]


def _settings(body: Body, defaults: Request) -> Request:
    """Everything but the prompt and the logprobs."""
    given: dict[str, Any] = body.model_dump(include={f.name for f in fields(Sampling)})
    sampling = {name: value for name, value in given.items() if value is not None}
    if body.top_k == -1:  # as vLLM's clients say "all"
        sampling["top_k"] = 0
    schema, limits = body.response_format.definition, (body.max_completion_tokens, body.max_tokens)
    if schema is not None and body.ignore_eos:
        raise SpecdecError("Under response_format the answer must end. Leave ignore_eos out.")
    return replace(
        defaults,
        template_kwargs=None,  # since the prompt will be tokens
        max_tokens=next((limit for limit in limits if limit is not None), defaults.max_tokens),
        sampling=replace(defaults.sampling, **sampling),
        seed=secrets.randbits(64) if body.seed is None else body.seed % 2**64,
        stop=defaults.stop if body.stop is None else body.stop,
        end_tokens=() if body.ignore_eos else None,
        constraint=None if schema is None else Grammar(schema),
        n=body.n,
    )
