"""`specdec quantize`: saves the target in the format of target.weights."""

import shlex

from specdec.cli.job import Job
from specdec.errors import SpecdecError
from specdec.loading.quantize import quantize
from specdec.options.schema import Config
from specdec.runs.inputs import model_source


def main(config: Config, job: Job) -> None:
    target, folder = config.target, job.folder
    if target.kv_bits is not None:
        raise SpecdecError(
            "The cache is no part of a saved model. Give target.kv_bits when you run it."
        )
    record = quantize(
        model_source(target),
        target.weights,
        folder,
        target.threads,
        kernels=target.kernels,
        adapter=target.adapter,
        calibration=target.calibration,
        rotate=config.quantize.rotate,
    )
    size = sum((folder / name).stat().st_size for name in record.files)
    print(f"\nSaved {target.path} as {target.weights}: {size / 1e6:,.1f} MB.")
    # q8a8 also rounds activations, which a saved model does not record.
    rounding = " target.weights=q8a8" if target.weights == "q8a8" else ""
    print(f"Use it with target.path={shlex.quote(str(folder))}{rounding}")
