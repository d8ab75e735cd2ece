"""What the drafters that specdec trains share: their recipes, and the checkpoints that ship."""

from pathlib import Path

from specdec.learned import Settings

# Training starts the gain before the head this low, so that the first guesses are nearly uniform.
FINAL_GAIN_START = 0.25


def shipped(kind: str) -> tuple[Path, ...]:
    """The trained drafters of this kind that come with the package."""
    return tuple(sorted(Path(__file__).with_name("checkpoints").glob(f"*-{kind}")))


def read_recipe(defaults: dict[str, object], given: dict[str, object] | None) -> Settings:
    """A drafter's settings for training: those given, over its defaults."""
    if not isinstance(given, dict | None):
        raise Settings("drafter.recipe").error("is no mapping", "Set drafter.recipe.NAME=VALUE.")
    recipe = Settings("drafter.recipe", given or {}, defaults)
    if unknown := (given or {}).keys() - defaults.keys():
        raise recipe.error(f"has no setting {min(unknown)!r}", f"Use: {', '.join(defaults)}.")
    return recipe
