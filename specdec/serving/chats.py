"""Turns a chat's body into the engine's request, and into readers for its replies."""

import json
from dataclasses import replace
from typing import Any

from specdec.chat.calls.schemas import Schema
from specdec.chat.channels import Place
from specdec.chat.dialect import dialect_of
from specdec.chat.images import MAX_FRAMES, Image, read_content
from specdec.chat.reading import ReplyReader, place_after
from specdec.chat.template import Variables, reads_variable, uses_template
from specdec.chat.writing import open_thought
from specdec.engine import Request
from specdec.engine.grammar import Grammar
from specdec.errors import SpecdecError
from specdec.serving.bodies import ChatBody, Function, NamedChoice, lenient
from specdec.serving.grammars import Wanted, reply_grammar
from specdec.serving.requests import check_can_end, check_reply_size, settings
from specdec.target import Target

MAX_TOOL_SCHEMA_BYTES = 256 << 10  # the schemas of one grammar share this
MAX_PIXELS = 100_000_000  # a chat's images share this, since they are decoded together
ANY_ARGUMENTS = {"type": "object"}
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Chat:
    def __init__(self, body: ChatBody, target: Target, defaults: Request) -> None:
        if body.top_logprobs and not body.logprobs:
            raise SpecdecError("top_logprobs needs logprobs. Set that to true.")
        _check_pixels(body.image_urls[:MAX_FRAMES])
        self._body, self._target = body, target
        self._functions = self._callable_functions()
        self._schemas = {f.name: Schema.of(f.parameters) for f in self._functions}
        request, variables = settings(body, defaults), self._variables(defaults)
        messages = [message.for_template() for message in body.messages]
        prompt = target.encode(messages, variables)
        self._place, self._begun = self._find_place(messages[-1], prompt)
        is_off = variables.get("enable_thinking") is False and self._place is Place.START
        self.request = replace(
            request,
            prompt=prompt,
            logprobs=body.top_logprobs if body.logprobs else None,
            constraint=self._grammar(may_reason=not is_off),
            answer_finder=(lambda: self.new_reader().find_answer) if request.stops else None,
        )
        check_reply_size([self.request], target.context_length)

    def new_reader(self) -> ReplyReader:
        return ReplyReader(
            self._target.tokenizer,
            self._place,
            self._schemas,
            is_continued=bool(self._begun),
            max_calls=None if self._is_parallel else 1,
        )

    @property
    def _must_call(self) -> bool:
        return self._body.tool_choice not in ("auto", "none")

    @property
    def _is_parallel(self) -> bool:
        """A named function is called once, as by OpenAI's models."""
        body = self._body
        return body.parallel_tool_calls and not isinstance(body.tool_choice, NamedChoice)

    def _callable_functions(self) -> list[Function]:
        choice = self._body.tool_choice
        functions = [tool.function for tool in self._body.offered_tools]
        if len({function.name for function in functions}) < len(functions):
            raise SpecdecError("Two tools have the same name. Rename one.")
        if isinstance(choice, NamedChoice):
            functions = [f for f in functions if f.name == choice.function.name]
        if self._must_call and not functions:
            raise SpecdecError("tool_choice asks for a tool that is not in tools. Add it there.")
        if functions and not dialect_of(self._target.tokenizer).syntaxes:
            raise SpecdecError(
                "This model's chat template has no known syntax for calls. Leave tools out."
            )
        return functions

    def _variables(self, defaults: Request) -> Variables:
        """`reasoning_effort` sets those of its variables that the template has."""
        body, tokenizer = self._body, self._target.tokenizer
        tools = [tool.model_dump(exclude_none=True) for tool in body.offered_tools]
        variables = dict(defaults.template_kwargs or {}) | ({"tools": tools} if tools else {})
        if (effort := body.reasoning_effort) and uses_template(tokenizer, variables):
            switches: dict[str, Any] = {"enable_thinking": effort != "none"}
            if effort != "none" or not reads_variable(tokenizer, variables, "enable_thinking"):
                switches["reasoning_effort"] = effort
            for name, value in switches.items():
                if reads_variable(tokenizer, variables, name):
                    variables[name] = value
        return variables | body.chat_template_kwargs

    def _find_place(self, last: dict[str, Any], prompt: list[int]) -> tuple[Place, str]:
        """Where the reply starts, and the reasoning or the answer that it continues."""
        tokenizer = self._target.tokenizer
        channels = dialect_of(tokenizer).channels
        if last["role"] == "assistant":
            content, _ = read_content(last["content"], []) or ("", [])
            if (thought := open_thought(last | {"content": content}, channels)) is not None:
                return Place.REASONING, thought.strip()
            if channels and channels.reasoning_end in content:
                answer = content.partition(channels.reasoning_end)[2].lstrip()
                return Place.ANSWER if answer else Place.AFTER_REASONING, answer
            if content:
                return Place.ANSWER, content
        return place_after(tokenizer, prompt), ""

    def _grammar(self, may_reason: bool) -> Grammar | None:
        schema = self._body.response_format.definition
        if schema is None and not self._must_call and not any(f.strict for f in self._functions):
            return None
        check_can_end(self._body)
        definitions = {function.name: self._definition(function) for function in self._functions}
        if len(json.dumps(definitions)) > MAX_TOOL_SCHEMA_BYTES:
            raise SpecdecError(
                f"The strict or forced tools' schemas are over {MAX_TOOL_SCHEMA_BYTES >> 10} kB. "
                "Offer fewer."
            )
        tools = {name: Schema.of(definition) for name, definition in definitions.items()}
        wanted = Wanted(schema, tools, self._must_call, self._is_parallel)
        place = self._place if may_reason else Place.AFTER_REASONING
        begun = self._begun if place is Place.ANSWER else ""
        return reply_grammar(self._target, wanted, place, begun)

    def _definition(self, function: Function) -> dict[str, Any]:
        """A tool that is neither strict nor forced is held only to the syntax of a call."""
        if not (function.strict or self._must_call):
            return ANY_ARGUMENTS
        definition = ANY_ARGUMENTS | (function.parameters or NO_ARGUMENTS)
        return definition if function.strict else lenient(definition)


def _check_pixels(urls: list[str]) -> None:
    if (pixels := sum(Image.of(url).pixels for url in urls)) > MAX_PIXELS:
        raise SpecdecError(
            f"The images have {pixels:,} pixels in all, and the limit is {MAX_PIXELS:,}. "
            "Scale them down, or send fewer."
        )
