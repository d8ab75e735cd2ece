"""`specdec quantize`: saves the target in the format of target.weights."""

import shlex

from specdec.cli.config import Config
from specdec.cli.job import Job
from specdec.errors import SpecdecError
from specdec.kernels import select_kernels
from specdec.target.load import encoder_threads
from specdec.target.quantize import quantize

READS = ("target",)


def main(config: Config, job: Job) -> None:
    target, folder = config.target, job.folder
    if target.kv_bits is not None:
        raise SpecdecError(
            "The cache is no part of a saved model. Give target.kv_bits when you run it."
        )
    threads = encoder_threads(select_kernels(target.kernels, target.threads), target.threads)
    record = quantize(target.path, target.weights, folder, threads, target.adapter)
    size = sum((folder / name).stat().st_size for name in record.files)
    print(f"\nSaved {target.path} as {target.weights}: {size / 1e6:,.1f} MB.")
    # q8a8 also rounds activations, which a saved model does not record.
    rounding = " target.weights=q8a8" if target.weights == "q8a8" else ""
    print(f"Use it with target.path={shlex.quote(str(folder))}{rounding}")
