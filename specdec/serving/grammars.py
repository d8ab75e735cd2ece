"""The grammar of a whole reply: free reasoning, and then an answer or calls in their schemas."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from specdec.chat import forms
from specdec.chat.calls.grammar import CallRules
from specdec.chat.calls.schemas import Schema
from specdec.chat.channels import Channels, Place
from specdec.chat.dialect import dialect_of
from specdec.chat.lark import ANY_TEXT, Lark, either
from specdec.engine.grammar import Grammar, LarkGrammar, schema_text, special_tokens
from specdec.errors import SpecdecError
from specdec.target import Target

LINE_BREAKS = r"/\n{0,2}/"
# What may follow a call's marker where the answer only mentions it.
MENTION = r"""/ ?[`'".,;:)]| [a-zA-Z]/"""
LIKE_A_CALL = r'/\s*\{\s*"(name|arguments|parameters|id|type)"(?s:.*)/'


@dataclass(frozen=True)
class Wanted:
    """What a request allows after the reasoning."""

    schema: Mapping[str, Any] | None = None  # without one, the answer is any text
    tools: Mapping[str, Schema] = field(default_factory=dict)
    must_call: bool = False
    is_parallel: bool = True


def reply_grammar(target: Target, wanted: Wanted, place: Place, begun: str = "") -> Grammar:
    """It comes started, so that the engine's thread only copies it. `begun` is the start of an
    answer that the model is to continue."""
    rules = _ReplyRules(target, wanted)
    kind = "tools' schemas" if wanted.tools else "JSON schema"
    grammar = LarkGrammar(rules.lark.source(rules.reply(place)), kind)
    started = grammar.start(target, target.end_tokens)
    if wanted.schema is not None and not wanted.must_call and not started.advance_text(begun):
        raise SpecdecError("The message to be continued breaks the JSON schema. Fix it.")
    return started


class _ReplyRules:
    def __init__(self, target: Target, wanted: Wanted) -> None:
        self.lark = Lark(special_tokens(target), schema_text)
        self._dialect, self._wanted = dialect_of(target.tokenizer), wanted
        self._ends = target.end_tokens

    def reply(self, place: Place) -> str:
        lark, channels = self.lark, self._dialect.channels
        if channels is None:
            return self._plain_answer()
        if channels.answer_starts:
            answer = lark.rule(self._answer_with_header(channels, place is Place.ANSWER))
            after_reasoning = f"{lark.text(channels.next_message)} {answer}"
        else:
            answer = lark.rule(self._plain_answer())
            after_reasoning = f"{LINE_BREAKS} {answer}"
        if place in (Place.ANSWER, Place.AFTER_REASONING):
            return answer
        reasoning = f"{lark.free_text_to(channels.reasoning_end, self._ends)} {after_reasoning}"
        if place is Place.REASONING:
            return reasoning
        # A line break alone must not commit the model to reasoning.
        breaks = "" if channels.answer_starts else LINE_BREAKS
        return f"{breaks} ({answer} | {lark.opening(channels.reasoning_start)} {reasoning})"

    def _plain_answer(self) -> str:
        lark, wanted = self.lark, self._wanted
        if wanted.must_call:
            return self._calls(wanted.tools)
        if wanted.schema is not None:
            answer = lark.json(wanted.schema)
            return either([answer, self._calls(wanted.tools)]) if wanted.tools else answer
        if not (marker := self._dialect.syntaxes[0].marker):
            text = lark.terminal(f"{ANY_TEXT} & ~{LIKE_A_CALL}")
            return either([text, self._calls(wanted.tools)])
        # llguidance gives a special token to only one rule, so text must leave the reasoning's.
        channels = self._dialect.channels
        taken = [*self._ends, *lark.ids_in(channels.reasoning_start if channels else "")]
        to_marker = lark.rule(lark.free_text_to(marker, taken))
        text = lark.free_text([*taken, *lark.ids_in(marker)])
        calls = self._calls(wanted.tools, skip=marker)
        return f"({to_marker} {MENTION})* ({text} | {to_marker} {calls})"

    def _answer_with_header(self, channels: Channels, has_begun: bool) -> str:
        """Calls are messages of their own, which may follow one of text."""
        lark, wanted = self.lark, self._wanted
        starts = [start for start in channels.answer_starts if not forms.FIELD.search(start)]
        end = lark.text(channels.answer_ends[0])
        if wanted.schema is not None:
            start = "" if has_begun else lark.text(starts[0])
            answer = f"{start} {lark.json(wanted.schema)} ({end})?"
        else:
            start = "" if has_begun else either(map(lark.text, starts))
            text = lark.free_text([*self._ends, *self._dialect.marker_ids.values()])
            answer = f"{start} {text} ({end})?"
        if not wanted.tools:
            return answer
        calls = lark.rule(self._calls_with_header(channels))
        after_text = f"{end} {lark.text(channels.next_message)} {calls}"
        options = [after_text if has_begun else calls]
        if not wanted.must_call:
            options.append(answer)
            if wanted.schema is None:
                options.append(f"{start} {text} {after_text}")
        return either(options)

    def _calls_with_header(self, channels: Channels) -> str:
        if not channels.call_start:
            return self._calls(self._wanted.tools)
        return either(
            f"{self.lark.form(channels.call_start, name=name)} {self._calls({name: schema})}"
            for name, schema in self._wanted.tools.items()
        )

    def _calls(self, tools: Mapping[str, Schema], skip: str = "") -> str:
        rules = CallRules(self.lark, self._dialect.syntaxes[0])
        return rules.blocks(tools, self._wanted.is_parallel, skip)
