"""Splits a model's text, as it comes, into reasoning, content and tool calls."""

import json
import uuid
from typing import Any, cast

from mlx_lm.generate import TextStateMachine, make_text_state_machine

from specdec.engine import Request
from specdec.serving.reasoning import opens_reasoning

FIELDS = {"normal": "content", "reasoning": "reasoning"}  # by mlx-lm's state


class MessageParser:
    """On mlx-lm's markers and parsers. A call that cannot be parsed stays in the content."""

    def __init__(self, tokenizer: Any, request: Request, tools: list[dict[str, Any]]) -> None:
        self.calls = 0
        self._tokenizer, self._tools = tokenizer, tools
        prompt = cast(list[int], request.prompt)
        first = "reasoning" if opens_reasoning(tokenizer, prompt) else "normal"
        if request.constraint is None:
            machine = make_text_state_machine(tokenizer)
            first = tokenizer.response_initial_state or first
        else:  # a marker inside the JSON is only text
            closing = [(tokenizer.think_end, "normal")] if first == "reasoning" else []
            machine = TextStateMachine({"normal": [], "reasoning": closing})
        self._state, self._call = machine.make_state(first), ""
        self._follows_marker = first != "normal"

    def add(self, text: str, final: bool) -> dict[str, Any]:
        """The fields of a message that `text` adds to. An end that may be a marker is held."""
        self._state, segments = TextStateMachine.split(self._state, text)
        if final:
            self._state, held, last = TextStateMachine.flush(self._state)
            segments[-1] = last, segments[-1][1] + held
        delta: dict[str, Any] = {}
        for number, (state, own) in enumerate(segments, start=1):
            ends_at_marker = number < len(segments)
            if state == "tool":
                self._call += own
                if ends_at_marker or final:
                    self._finish_call(delta, is_closed=ends_at_marker)
            elif own := own.lstrip() if self._follows_marker else own:
                _extend(delta, FIELDS.get(state, "content"), own)
                self._follows_marker = False
            self._follows_marker |= ends_at_marker
        return delta

    def _finish_call(self, delta: dict[str, Any], is_closed: bool) -> None:
        text, self._call, tokenizer = self._call, "", self._tokenizer
        if not (calls := self._parse(text)):
            closing = tokenizer.tool_call_end if is_closed else ""
            _extend(delta, "content", tokenizer.tool_call_start + text + closing)
        for call in calls:
            _extend(delta, "tool_calls", [{"index": self.calls, **call}])
            self.calls += 1

    def _parse(self, text: str) -> list[dict[str, Any]]:
        try:
            found = self._tokenizer.tool_parser(text, self._tools) if self._tools else []
            return list(map(_as_call, found if isinstance(found, list) else [found]))
        except Exception:  # another library's parsers, on a model's text
            return []


def _as_call(parsed: dict[str, Any]) -> dict[str, Any]:
    arguments = parsed.get("arguments", {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    function = {"name": str(parsed["name"]), "arguments": arguments}
    id = parsed.get("id") or f"call_{uuid.uuid4().hex}"
    return {"id": id, "type": "function", "function": function}


def _extend(delta: dict[str, Any], name: str, more: Any) -> None:
    delta[name] = delta[name] + more if name in delta else more
