"""Exports drafters in the layouts that training writes, with seeded tensors.

PYTHONPATH=tests python -m support.export_cases FOLDER
"""

import sys
from pathlib import Path

import mlx.core as mx
from support import drafter_cases as cases
from support.drafter_files import CLASSES, load_case, write_target

import specdec
from specdec.kernels.gradients import with_gradients
from specdec.learned import Stored
from specdec.learned.export import export_drafter
from specdec.training.frozen import Frozen
from specdec.training.parameters import Parameters

BLOCK = {"head_dim": 16, "taps": [0, 3, 6]}
TRAINED = {
    "dflash": ("dflash", BLOCK),
    "dflash-no-window": ("dflash", BLOCK | {"window": 0}),
    "dflash2": ("dflash2", BLOCK),
    "dspark": ("dspark", BLOCK),
    "eagle3": ("eagle3", {}),
    "peagle": ("peagle", {}),
}
EXPORTS = [*TRAINED, "eagle3-original"]


def drafter_of(case, target, folder):
    if case not in TRAINED:
        return load_case(case, folder)
    kind, recipe = TRAINED[case]
    config = (drafter := CLASSES[kind](folder, recipe=recipe)).new_config(target)
    drafter.build(made := Parameters(Frozen(target, with_gradients(target.kernels), config, 0), {}))
    tensors = {name: mx.array(cases.seeded(name, *x.shape)) for name, x in made.values.items()}
    ids = None if kind == "dflash2" else cases.DRAFT_IDS.tolist()
    Stored(case, config, tensors, ids).save(folder, "model.safetensors")
    return drafter


if __name__ == "__main__":
    home = Path(sys.argv[1]).absolute()
    target = specdec.load_target(write_target(home / "target"), weights="f32")
    for case in EXPORTS:
        export_drafter(
            drafter_of(case, target, home / "ours" / case), target, home / "exports" / case
        )
