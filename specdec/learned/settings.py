"""Typed reads of a config.json, whose errors name the key."""

from collections.abc import Collection, Mapping
from typing import Any

from specdec.checkpoints.rotary import ROPE_TYPES, scaled_rope
from specdec.errors import SpecdecError, first_line
from specdec.kernels import Rope

REQUIRED: Any = object()
ORIGINAL_LENGTH = "original_max_position_embeddings"


class Settings:
    """A config, such as a checkpoint's config.json. Each read checks its value, and an error names
    the key. A key is looked up in each of its sections in turn, and a null counts as absent."""

    def __init__(self, source: str, *sections: Mapping[str, Any]) -> None:
        self.source, self._sections = source, sections

    def get(self, key: str, default: Any = None) -> Any:
        return next((s[key] for s in self._sections if s.get(key) is not None), default)

    def within(self, *keys: str) -> "Settings":
        """Settings that look in the named sections first, and then in these."""
        inner = [self._read(key, {}, "a section", lambda v: isinstance(v, dict)) for key in keys]
        return Settings(self.source, *inner, *self._sections)

    def integer(self, key: str, default: int = REQUIRED, low: int = 1, high: int = 2**24) -> int:
        wanted = f"a whole number from {low} to {high}"
        return self._read(key, default, wanted, lambda v: type(v) is int and low <= v <= high)

    def number(self, key: str, default: float = REQUIRED) -> float:
        def fits(value: Any) -> bool:
            return type(value) in (int, float) and 0 <= value < 1e30

        return float(self._read(key, default, "a number of 0 or more", fits))

    def flag(self, key: str, default: bool = False) -> bool:
        return self._read(key, default, "true or false", lambda v: isinstance(v, bool))

    def choice(self, key: str, choices: Collection[str], default: str = REQUIRED) -> str:
        return self._read(key, default, " or ".join(choices), lambda v: v in list(choices))

    def items(self, key: str, kind: type, default: list[Any] = REQUIRED) -> list[Any]:
        def fits(value: Any) -> bool:
            return isinstance(value, list) and {type(item) for item in value} == {kind}

        return self._read(key, default, f"a list of {kind.__name__} values", fits)

    def rope_section(self) -> "Settings":
        """`rope_parameters` or the older `rope_scaling`, in front of these settings."""
        rope = self.within("rope_scaling", "rope_parameters")
        section = rope._sections[0] or rope._sections[1]
        if any(isinstance(value, dict) for value in section.values()):
            # One for each type of layer. speculators gives every layer the sliding one.
            kind = "sliding_attention" if "sliding_attention" in section else "full_attention"
            section = rope.within(kind)._sections[0]
        return Settings(self.source, section, *rope._sections)

    def rope_parameters(self) -> dict[str, Any]:
        """As one flat section, with its type and its base."""
        rope = self.rope_section()
        section = {key: value for key, value in rope._sections[0].items() if value is not None}
        kind = rope.choice("rope_type", ROPE_TYPES, section.pop("type", "default"))
        return section | {"rope_type": kind, "rope_theta": rope.number("rope_theta", 1e4)}

    def rope(self, head_dim: int, rotated: float | None = 1.0) -> Rope:
        """`rotated` is the default `partial_rotary_factor`. With None that key is ignored, and
        the whole head rotates unless the config has `rope_dim`."""
        rope, settings = self.rope_section(), self.rope_parameters()
        rope.require(alpha=None, use_fope=False)
        if settings["rope_type"] not in ROPE_TYPES or settings["rope_type"] == "longrope":
            raise self.error(f"has rope_type={settings['rope_type']}", "It cannot be loaded yet.")
        if original := self.get(ORIGINAL_LENGTH):
            self.require(**{ORIGINAL_LENGTH: settings.setdefault(ORIGINAL_LENGTH, original)})
        is_partial = rotated is not None and settings["rope_type"] != "proportional"
        share = rope.number("partial_rotary_factor", rotated or 1.0) if is_partial else 1.0
        dims = rope.integer("rope_dim", int(head_dim * min(share, 1.0)), high=head_dim)
        in_halves = self.flag("rope_is_neox_style", self.flag("is_neox_style", True))
        self.require(is_neox_style=in_halves)
        longest = self.integer("max_position_embeddings", 32768, high=2**31)
        settings.setdefault(ORIGINAL_LENGTH, longest)
        try:
            return scaled_rope(settings, dims, longest, interleaved=not in_halves)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise self.error(f"has RoPE settings that do not work ({first_line(error)})") from error

    def require(self, **usual: object) -> None:
        """Refuses any of these keys that is given with another value."""
        for key, value in usual.items():
            if (given := self.get(key, value)) != value:
                raise self.error(f"has {key}={str(given)[:40]}", "It cannot be loaded yet.")

    def error(self, problem: str, advice: str = "Correct it.") -> SpecdecError:
        return SpecdecError(f"{self.source} {problem}. {advice}")

    def _read(self, key: str, default: Any, wanted: str, fits: Any) -> Any:
        value = self.get(key)
        if value is None and default is REQUIRED:
            raise self.error(f"lacks {key!r}", "Add it, or check that the drafter is of this kind.")
        if value is not None and not fits(value):
            raise self.error(f"has {key}={str(value)[:40]}", f"It must be {wanted}.")
        return default if value is None else value
