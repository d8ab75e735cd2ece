"""Writes the package."""

import os
import shutil
import tempfile
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import coremltools as ct
import mlx.nn as nn

from specdec.kernels import Matrix
from specdec.store.files import replacing
from specdec.system.progress import progress_bar
from specdec.target.graphs import Asked, Settings
from specdec.target.graphs.coreml.graph import PACKAGE, function_name
from specdec.target.graphs.coreml.program import OPSET, build_program
from specdec.weights.converter import MATRIX_MODULES, Converter, read_matrix
from specdec.weights.formats.palette import PaletteMatrix

ROWS, CONTEXT = (1, 64), 1024  # by default
SPARE_SLOTS = 64  # past the context, for the rejected rows of a tree
SLOT_MULTIPLE = 32  # the Neural Engine has been reported to fail on states of other sizes


def settle(asked: Asked, model: nn.Module, context_length: int) -> Settings:
    """Of our formats, Core ML has only the palettes. The rest are written as float16."""
    Converter(asked.weights).meet(model)  # refuses a bad name before anything is written
    context = min(asked.context or CONTEXT, context_length)
    return {
        "weights": asked.weights if "lut" in asked.weights else "stored",
        "rows": list(asked.rows or ROWS),
        "context": context,
        "slots": context + SPARE_SLOTS + -context % SLOT_MULTIPLE,
    }


def write(model: nn.Module, folder: Path, settings: Settings) -> str:
    """coremltools converts one function at a time, and then joins them on shared weights."""
    matrices, counts = _matrices(model, settings["weights"]), settings["rows"]
    functions = ct.utils.MultiFunctionDescriptor()
    with tempfile.TemporaryDirectory() as scratch, progress_bar("Converting", "steps") as progress:
        for done, rows in enumerate(counts):
            progress(done, len(counts) + 1)
            program = build_program(model.model, lambda m: matrices[id(m)], rows, settings["slots"])
            with redirect_stderr(StringIO()):  # its own progress bars
                ct.convert(
                    program,
                    minimum_deployment_target=OPSET,
                    # The usual passes would give each channel a palette of its own.
                    pass_pipeline=ct.PassPipeline.EMPTY,
                    package_dir=(part := f"{scratch}/{rows}.mlpackage"),
                    skip_model_load=True,
                )
            functions.add_function(part, "main", function_name(rows))
        progress(len(counts), len(counts) + 1)
        functions.default_function_name = function_name(counts[0])
        with redirect_stderr(StringIO()):
            ct.utils.save_multifunction(functions, f"{scratch}/{PACKAGE}")
        _copy_files(Path(scratch, PACKAGE), folder / PACKAGE)
    widths = sorted({m.bits for m in matrices.values() if isinstance(m, PaletteMatrix)})
    return f"with palettes of {' and '.join(map(str, widths))} bits" if widths else "in float16"


def _copy_files(source: Path, destination: Path) -> None:
    """Leaves their modes behind, by which only the owner could read a package of coremltools."""
    shutil.rmtree(destination, ignore_errors=True)
    for file in filter(Path.is_file, source.rglob("*")):
        with replacing(destination / file.relative_to(source)) as scratch:
            shutil.copyfile(file, scratch)


def _matrices(model: nn.Module, weights: str) -> dict[int, Matrix]:
    """The layers' matrices, by their modules' ids. Any that is no palette stays as it is stored."""
    converter, matrices = Converter(weights, encoders=os.cpu_count()), {}
    converter.meet(model)
    with progress_bar("Reading the weights", "layers") as progress:
        for done, layer in enumerate(model.layers, start=1):
            for module in layer.modules():
                if isinstance(module, MATRIX_MODULES):
                    found = converter.matrix(module)
                    is_palette = isinstance(found, PaletteMatrix)
                    matrices[id(module)] = found if is_palette else read_matrix(module)
            progress(done, len(model.layers))
    return matrices
