"""Layer skipping: the target drafts for itself, with some of its layers left out."""

from collections.abc import Sequence

from drafters.model import ModelDrafter
from specdec import LearnedDrafter, SpecdecError, Target
from specdec.learned import Stored


class SkipDrafter(ModelDrafter):
    """Leaves out the listed `layers`, or else a `share` of them, evenly from the middle half.

    It needs no weights and no training. A draft costs most of a plain step, so it is a baseline.
    """

    loss = LearnedDrafter.loss  # it has nothing to train

    def __init__(self, share: float = 0.2, layers: Sequence[int] | None = None) -> None:
        super().__init__()
        if not isinstance(share, int | float) or not 0 < share <= 0.5:
            raise SpecdecError(f"drafter.share must be above 0 and at most 0.5, not {share!r}.")
        if not isinstance(layers, list | tuple | range | None):
            raise SpecdecError("drafter.layers must be a list, as in drafter.layers=[9,11,13].")
        self._share, self._layers = share, layers

    @property
    def name(self) -> str:
        return "skip"

    def attach(self, target: Target) -> None:
        if not self.loader.is_loaded_for(target):
            self.attach_stored(Stored(self.name, {}, {}), target)  # there is no file to look for

    def load_model(self, target: Target) -> Target:
        depth, skipped = target.depth, self._layers
        if skipped is None:
            count = max(1, round(self._share * depth))
            skipped = [int(depth / 4 + depth / 2 * (i + 0.5) / count) for i in range(count)]
        if unknown := [layer for layer in skipped if layer not in range(depth)]:
            raise SpecdecError(
                f"{target.name} has no layer {unknown[0]!r}. Choose from 0 to {depth - 1}."
            )
        return target.with_layers([layer for layer in range(depth) if layer not in skipped])
