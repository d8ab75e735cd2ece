"""From a name to a `Target`."""

import os
from collections.abc import Sequence

from specdec.calibration import find_calibration
from specdec.checkpoints.adapter import Adapter
from specdec.checkpoints.hub import at_revision
from specdec.errors import SpecdecError
from specdec.kernels import select_kernels
from specdec.loading.fitting import fetch_checkpoint
from specdec.target import Target
from specdec.target.build import encoder_threads, open_target
from specdec.target.exact import check_exact
from specdec.target.fixed_rows import check_rows
from specdec.weights import Converter


def load_target(
    path: str | os.PathLike[str],
    *,
    revision: str | None = None,
    weights: str = "stored",
    kernels: str = "auto",
    threads: int | None = None,
    adapter: Adapter | None = None,
    kv_bits: int | None = None,
    calibration: str | os.PathLike[str] | None = None,
    exact: bool = False,
    rows: Sequence[int] | None = None,
) -> Target:
    """Loads a model from the Hugging Face hub or a folder.

    Args:
        revision: a commit, a branch or a tag on the hub.
        weights: `stored` (as the checkpoint has them), or a format of docs/weights.md, as `q4`.
        kernels: `auto`, `stock`, `metal`, or an instruction set of docs/kernels.md, as `avx2`.
        threads: for the native kernels; by default, every CPU that the process may use.
        adapter: a folder from `mlx_lm.lora`, which is merged before any quantising.
        kv_bits: 8 or 4 quantises the attention cache.
        calibration: a file of prompts, for `q4-calibrated` and its kin. None is needed.
        exact: on a GPU or stock MLX, pads passes so that output is bit-identical. It is slower.
        rows: pads every pass to one of these row counts, as a compiled graph must.
    """
    options = dict(locals())
    if kv_bits is not None and (not isinstance(kv_bits, int) or kv_bits not in (4, 8)):
        raise SpecdecError(f"kv_bits must be 8 or 4, or left out, not {kv_bits!r}.")
    if not isinstance(exact, bool):
        raise SpecdecError(f"exact must be true or false, not {exact!r}.")
    chosen = select_kernels(kernels, threads)
    counts = check_rows(rows)
    converter = Converter(weights, chosen.threads, encoders=encoder_threads(chosen, threads))
    checkpoint = fetch_checkpoint(at_revision(os.fspath(path), revision), weights)
    found = find_calibration(checkpoint, adapter, converter, calibration, chosen)
    running = select_kernels(kernels, threads, exact)
    target = open_target(checkpoint, adapter, running, converter, kv_bits, found, counts)
    if exact and not (chosen.native and target.exact):
        check_exact(target)
    target.options = options | {"revision": checkpoint.commit}
    return target
