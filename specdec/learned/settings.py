"""Typed reads of a config.json, whose errors name the key."""

from collections.abc import Collection, Mapping
from typing import Any

from mlx_lm.models.rope_utils import initialize_rope

from specdec.errors import SpecdecError, first_line
from specdec.kernels import Rope
from specdec.target.rotary import read_rope

REQUIRED: Any = object()


class Settings:
    """Looks a key up in each of its sections in turn. A null counts as absent."""

    def __init__(self, source: str, *sections: Mapping[str, Any]) -> None:
        self.source, self._sections = source, sections

    def get(self, key: str, default: Any = None) -> Any:
        return next((s[key] for s in self._sections if s.get(key) is not None), default)

    def within(self, *keys: str) -> "Settings":
        """These settings, behind those of the named sections that they have."""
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

    def rope(self, head_dim: int, rotated: float | None = 1.0) -> Rope:
        """From `rope_parameters`, or the older `rope_theta` and `rope_scaling`.

        `rotated` is the share of a head that turns unless the config says; None is always all.
        """
        own = self.within("rope_scaling", "rope_parameters")
        scaling = dict(own._sections[0] or own._sections[1])
        if any(isinstance(value, dict) for value in scaling.values()):
            # A section for each type of layer. speculators gives every layer the sliding one.
            own = own.within(
                "sliding_attention" if "sliding_attention" in scaling else "full_attention"
            )
            scaling = dict(own._sections[0])
        share = 1.0 if rotated is None else own.number("partial_rotary_factor", rotated)
        dims, base = int(head_dim * min(share, 1.0)), own.number("rope_theta", 1e4)
        try:
            longest = self.get("max_position_embeddings")
            return read_rope(initialize_rope(dims, base, False, scaling or None, longest))
        except Exception as error:  # mlx-lm reads these settings unchecked
            raise self.error(f"has RoPE settings that do not work ({first_line(error)})") from error

    def error(self, problem: str, advice: str = "Correct it.") -> SpecdecError:
        return SpecdecError(f"{self.source} {problem}. {advice}")

    def _read(self, key: str, default: Any, wanted: str, fits: Any) -> Any:
        value = self.get(key)
        if value is None and default is REQUIRED:
            raise self.error(f"lacks {key!r}", "Add it, or check that the drafter is of this kind.")
        if value is not None and not fits(value):
            raise self.error(f"has {key}={str(value)[:40]}", f"It must be {wanted}.")
        return default if value is None else value
