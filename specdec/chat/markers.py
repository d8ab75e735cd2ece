"""Keeps a marker that someone typed, such as `<|im_end|>` or `<image>`, from becoming its token.

A BREAK goes into each such marker before the template runs. The tokenizer looks for its markers
first, misses these, and then drops the BREAK, so they are spelt like any other text.
"""

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from tokenizers import AddedToken, normalizers

from specdec.chat.dialect import TAG, dialect_of
from specdec.chat.template import CONTENTS, Message, Variables, template_source

BREAK = "\ufdd0"  # a noncharacter, which Unicode leaves to programs
HTML_TAG = re.compile(r"</?[a-z][a-z0-9]*>")
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "special")
# These roles may show the model's own markup, for reasoning or calls, in its own tokens.
SPEAKS_DIALECT = ("assistant", "system", "developer")

_markers: WeakKeyDictionary[Any, dict[str, "Markers"]] = WeakKeyDictionary()  # then by template
_spellers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Markers:
    """A tokenizer's special tokens, and its other added tokens that look like markup."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        known = dialect_of(tokenizer).marker_ids

        def is_marker(text: str, is_special: bool) -> bool:
            if is_special:
                return len(text.strip()) > 1
            if HTML_TAG.fullmatch(text):  # Gemma has <table> and the like as plain words
                return text in source or text in known
            return bool(TAG.fullmatch(text))

        tokens = tokenizer.added_tokens_decoder.values()
        self._texts = {token.content for token in tokens if is_marker(token.content, token.special)}
        others = sorted(re.escape(text) for text in self._texts if not TAG.fullmatch(text))
        starts = re.escape("".join({"<", *(text[0] for text in self._texts)}))
        # It consumes only a first character, so that a marker inside another is found too.
        self._pattern = re.compile(f"(?s)[{starts}](?<=(?=({'|'.join([*others, TAG.pattern])})).)")

    def broken(self, value: Any, kept: Collection[str] = ()) -> Any:
        """A copy of any JSON value, with a BREAK in each marker. The `kept` ones get none,
        unless they are quoted as code."""

        def mark(match: re.Match[str]) -> str:
            is_markup = match[1] in kept and not value.endswith("`", 0, match.start())
            return match[0] + BREAK * (match[1] in self._texts and not is_markup)

        if isinstance(value, Mapping):
            return {self.broken(key): self.broken(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.broken(item) for item in value]
        return self._pattern.sub(mark, value) if isinstance(value, str) else value


def break_typed_markers(
    tokenizer: Any, messages: list[Message], variables: Variables
) -> tuple[list[Message], Variables]:
    source = template_source(tokenizer, variables) or ""
    known = _markers.setdefault(tokenizer, {})
    if source not in known:
        known[source] = Markers(tokenizer, source)
    markers, markup = known[source], dialect_of(tokenizer).marker_ids

    def broken(message: Message) -> Message:
        kept = markup if message["role"] in SPEAKS_DIALECT else ()
        return {
            key: markers.broken(value, kept if key == "content" else ())
            for key, value in message.items()
        }

    contents = {name: markers.broken(variables[name]) for name in CONTENTS if name in variables}
    return [broken(message) for message in messages], {**variables, **contents}


def restore_breaks(text: str) -> str:
    """A template that writes ASCII JSON or Python's literals turns a BREAK into its escape."""
    return re.sub(r"(?<=[<\[\]])\\ufdd0", BREAK, text)


def tokenize(tokenizer: Any, text: str) -> list[int]:
    if BREAK not in text:
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    if not tokenizer.is_fast:
        return [token for part in text.split(BREAK) for token in tokenize(tokenizer, part)]
    if tokenizer not in _spellers:
        speller = copy.deepcopy(tokenizer.backend_tokenizer)
        speller.no_truncation()
        speller.no_padding()
        drop_breaks(speller)
        _spellers[tokenizer] = speller
    # Unlike `encode`, this lets other threads run meanwhile.
    return list(_spellers[tokenizer].encode_batch([text], add_special_tokens=False)[0].ids)


def drop_breaks(backend: Any) -> None:
    """Changes a tokenizer of the `tokenizers` library in place."""
    steps = [normalizers.Replace(BREAK, ""), backend.normalizer]
    backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    # A normalised marker would be looked for only after the BREAK has gone.
    for token in backend.get_added_tokens_decoder().values():
        if token.normalized and (token.special or TAG.fullmatch(token.content)):
            flags = {flag: getattr(token, flag) for flag in TOKEN_FLAGS}
            backend.add_tokens([AddedToken(token.content, normalized=False, **flags)])
