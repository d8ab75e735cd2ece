"""JSON schemas and regular expressions as constraints, on llguidance."""

import copy
import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import llguidance.hf
import numpy as np
from llguidance import LLMatcher, LLTokenizer

from specdec.errors import SpecdecError, first_line
from specdec.speculation import Constraint
from specdec.target import Target
from specdec.text.encodings import read_text
from specdec.text.parsers import parse_json

MAX_SCHEMA_BYTES = 1 << 20

# The JSON is one line, spaced as json.dumps does. Free whitespace lets a model pad without end,
# and would leave few tokens forced. A schema's own "x-guidance" overrides this.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Pydantic writes these formats, which any string fits.
FREE_FORMATS = ("binary", "directory-path", "file-path", "password", "path")

# A tokenizer takes about a second to build. They are kept by target, and then by end tokens.
_tokenizers: WeakKeyDictionary[Target, dict[frozenset[int], LLTokenizer]] = WeakKeyDictionary()


class Grammar(Constraint):
    """Holds the whole output to a JSON schema or to a regular expression, and then ends it."""

    # `start` sets these.
    _matcher: LLMatcher
    _tokenizer: LLTokenizer | None = None
    _size: int
    _ends: list[int]

    def __init__(
        self, json_schema: Mapping[str, Any] | None = None, regex: str | None = None
    ) -> None:
        if (json_schema is None) == (regex is None):
            raise SpecdecError("A grammar is a JSON schema or a regex. Give exactly one of them.")
        self._kind = "JSON schema" if regex is None else "regex"
        self._source = _compile_schema(json_schema) if regex is None else _compile_regex(regex)
        if fault := LLMatcher.validate_grammar(self._source):
            raise self._error(fault)
        self._tokens: list[int] = []

    @property
    def name(self) -> str:
        return f"{self._kind} {hashlib.sha256(self._source.encode()).hexdigest()[:8]}"

    def start(self, target: Target, end_tokens: Collection[int]) -> "Grammar":
        """A grammar that has been started is copied where it stands, and not compiled again."""
        started, tokenizer = copy.copy(self), _tokenizer(target, frozenset(end_tokens))
        if tokenizer is self._tokenizer:
            started._matcher, started._tokens = self._matcher.deep_copy(), list(self._tokens)
            return started
        started._tokenizer, started._size = tokenizer, target.vocab_size
        started._ends = list(end_tokens)
        started._restart([])
        if started._matcher.is_error():
            raise self._error(started._matcher.get_error())
        return started

    def advance_text(self, text: str) -> bool:
        """Returns whether the grammar allows it."""
        assert self._tokenizer is not None
        for token in self._tokenizer.greedy_tokenize(text):
            self.advance(token)
        return not self._matcher.is_error()

    def mask(self) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=self._size, bitorder="little").view(bool)
        if not self._matcher.is_accepting():  # an end token may also be text that is allowed
            allowed[self._ends] = False
        # Past one of its limits llguidance would allow an end, as if the text were whole.
        return np.zeros_like(allowed) if self._matcher.is_error() else allowed

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        self._matcher.consume_token(token)

    def rollback(self, count: int) -> None:
        del self._tokens[len(self._tokens) - count :]
        if not self._matcher.rollback(count):  # a draft can leave the matcher stuck in an error
            self._restart(self._tokens)

    def _restart(self, tokens: list[int]) -> None:
        assert self._tokenizer is not None
        self._tokens = tokens
        self._matcher = LLMatcher(self._tokenizer, self._source, log_level=0)
        self._matcher.consume_tokens(tokens)

    def _error(self, fault: str) -> SpecdecError:
        # A fault in a pattern comes as a drawing, of which one line names the cause.
        if cause := re.search(r"regex parse error:\n\s*(.*)\n(?:.*\n)*?error: (.*)", fault):
            fault = f"{cause[2]}, in {cause[1]}"
        fault = re.sub(r"^at \d+\(\d+\): ", "", fault).partition("\n")[0]
        return SpecdecError(
            f"Cannot use the {self._kind}: {first_line(ValueError(fault))}. Fix it."
        )


class LarkGrammar(Grammar):
    """A grammar in llguidance's Lark, which may name tokens. `start` finds any fault in it, and
    calls it `kind`."""

    def __init__(self, source: str, kind: str) -> None:
        self._source, self._kind = LLMatcher.grammar_from_lark(source), kind


def schema_text(schema: object) -> str:
    """A JSON schema with our spacing, for `%json` in a `LarkGrammar`."""
    checked = json.loads(_checked_text(schema))
    options = checked.get("x-guidance", {})
    checked["x-guidance"] = JSON_STYLE | options if isinstance(options, dict) else options
    return json.dumps(checked)


def special_tokens(target: Target) -> dict[str, int]:
    """The tokens that a grammar matches only by their ids, and never as text."""
    is_special = _tokenizer(target, target.end_tokens).is_special_token
    added = target.tokenizer.get_added_vocab().items()
    return {text: token for text, token in added if is_special(token)}


def read_schema(path: str) -> Any:
    try:
        return parse_json(read_text(Path(os.path.expanduser(path)), MAX_SCHEMA_BYTES))
    except OSError as error:
        raise SpecdecError(
            f"Cannot read {path[:200]}: {error.strerror}. Give grammar.json_schema= a JSON file."
        ) from error
    except (json.JSONDecodeError, RecursionError) as error:
        raise SpecdecError(f"{path} is not JSON: {first_line(error)}. Fix it.") from error
    except ValueError as error:
        raise SpecdecError(f"Cannot use {path}: {first_line(error)}. Fix it.") from error


def token_bytes(target: Target) -> Callable[[list[int]], bytes]:
    """Spells tokens exactly, where a tokenizer would hide a leading space or half a character."""
    return _tokenizer(target, target.end_tokens).decode_bytes


def _compile_schema(schema: object) -> str:
    text = _checked_text(schema)
    try:
        return LLMatcher.grammar_from_json_schema(text, JSON_STYLE)
    except ValueError as error:
        raise SpecdecError(f"Cannot use the JSON schema: {first_line(error)}. Fix it.") from error


def _checked_text(schema: object) -> str:
    if not isinstance(schema, Mapping):
        raise SpecdecError('A JSON schema must be an object, as in {"type": "integer"}.')
    try:
        return json.dumps(json.loads(json.dumps(schema), object_hook=_checked_node))
    except (TypeError, ValueError, RecursionError) as error:
        raise SpecdecError(f"Cannot use the JSON schema: {first_line(error)}. Fix it.") from error


def _checked_node(node: dict[str, Any]) -> dict[str, Any]:
    """Drops what constrains nothing, and yet llguidance would refuse. It also reads a constant as
    a float, and would round a larger one."""
    if node.get("propertyNames") == {"type": "string"} and node.get("type") == "object":
        del node["propertyNames"]
    if node.get("format") in FREE_FORMATS and node.get("type") == "string":
        del node["format"]
    listed = node.get("enum")
    constants = listed if isinstance(listed, list) else []
    for value in [node.get("const"), *constants]:
        if isinstance(value, int) and abs(value) > 2**53:
            raise ValueError(f"the constant {value} is past 2**53, so it must be a string")
    return node


def _compile_regex(regex: object) -> str:
    if not isinstance(regex, str) or not regex or re.search("[\ud800-\udfff]", regex):
        raise SpecdecError("A regex must be valid Unicode text, and not empty.")
    return LLMatcher.grammar_from_regex(regex)


def _tokenizer(target: Target, end_tokens: frozenset[int]) -> LLTokenizer:
    if not end_tokens:
        raise SpecdecError("A grammar ends its text with an end token. Leave end_tokens out.")
    known = _tokenizers.setdefault(target, {})
    if end_tokens not in known:
        try:
            inner = target.tokenizer._tokenizer  # mlx-lm's wrapper has no public name for it
            size = max(target.vocab_size, len(inner))
            known[end_tokens] = llguidance.hf.from_tokenizer(inner, size, sorted(end_tokens))
        except ValueError as error:
            raise SpecdecError(
                f"llguidance cannot use the tokenizer of {target.name}: {first_line(error)}. "
                "Leave out the grammar, and in a request to the server any logprobs."
            ) from error
    return known[end_tokens]
