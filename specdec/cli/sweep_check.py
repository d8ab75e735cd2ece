"""Checks a sweep before Hydra lists its jobs."""

import math
from contextlib import suppress
from itertools import islice
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

MAX_JOBS = 10_000


class BadSweep(BaseException):
    """A `BaseException`, since Hydra turns a callback's `Exception` into a warning and goes on."""


class SweepCheck(Callback):
    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        if "${" in str(config.hydra.sweep.dir):  # Hydra would resolve it again, for each job
            raise BadSweep("A sweep's output_dir may not hold the text ${. Choose another.")
        params = config.hydra.sweeper.get("params") or {}
        typed: Any = OmegaConf.to_container(config.hydra.overrides.task)
        words = [*(f"{key}={value}" for key, value in params.items()), *typed]
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        overrides = parser.parse_overrides(words)
        counts = [(override.get_key_element(), count_values(override)) for override in overrides]
        # An option's last override wins, but Hydra still expands the earlier ones.
        jobs = max(math.prod(dict(counts).values()), *(count for _, count in counts), 1)
        if jobs > MAX_JOBS:
            key, _ = max(counts, key=lambda pair: pair[1])
            raise BadSweep(
                f"This sweep has over {MAX_JOBS:,} jobs. Give {key} fewer values, or split it."
            )


def count_values(override: Override) -> int:
    if isinstance(sweep := override.value(), RangeSweep):
        # A range may be endless, and a shuffled one would be listed whole.
        with suppress(ValueError, ArithmeticError, HydraException):  # a step of 0, or NaN
            if count := len(list(islice(sweep.range(), MAX_JOBS + 1))):
                return count
        raise BadSweep(f"{override.key_or_group}'s range gives no values. Check its ends and step.")
    return len(list(override.sweep_iterator())) if override.is_discrete_sweep() else 1
