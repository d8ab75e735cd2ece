"""The time and memory that calibrating takes with nothing cached, and later loads. Linux only."""

import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

import specdec
from experiments.benchmarks.common import interleaved, make_parser
from experiments.benchmarks.memory import peak_since_last_call
from specdec.calibration import models
from specdec.checkpoints.checkpoint import find_checkpoint
from specdec.store.files import cache_folder


def main() -> None:
    parser = make_parser(__doc__, "1.7B", "q4-calibrated")
    parser.add_argument("--ship", action="store_true", help="copy the statistics into the package")
    args = parser.parse_args()
    digest = find_checkpoint(args.model).digest

    def load(weights: str) -> float:
        started = perf_counter()
        specdec.load_target(args.model, weights=weights, kernels=args.kernels, threads=args.threads)
        return perf_counter() - started

    shipped = models.SHIPPED / f"{digest}.safetensors"
    with tempfile.TemporaryDirectory() as empty, patch.object(models, "SHIPPED", Path(empty)):
        os.environ["XDG_CACHE_HOME"] = empty
        print(f"Calibrating: {load(args.weights):.0f} s, and {peak_since_last_call():.0f} MB")
        names = args.weights, args.weights.replace("-calibrated", "")
        for name, ms in interleaved({name: partial(load, name) for name in names}, 3).items():
            print(f"A later load at {name}: {ms / 1000:.1f} s")
        if args.ship:
            (file,) = cache_folder("calibration").iterdir()
            shutil.copyfile(file, shipped)


if __name__ == "__main__":
    main()
