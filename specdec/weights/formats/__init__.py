"""One weight format a file. A new file here, with its codec in csrc/isa/codecs, is a new format."""

import importlib
import pkgutil
import re

from specdec.errors import SpecdecError
from specdec.kernels import Matrix
from specdec.weights.format import Format
from specdec.weights.formats import bun

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")


def find_format(name: str) -> Format | None:
    """Returns None for `stored`, which keeps the checkpoint's own format."""
    kinds = Format.__subclasses__()
    for kind in kinds:
        if match := re.fullmatch(kind.pattern, name):
            return kind(match)
    if name != "stored":
        names = ", ".join(["stored", *(name for kind in kinds for name in kind.names)])
        raise SpecdecError(f"Unknown weights {name!r}. Choose one of: {names}.")
    return None


def matrix_type(mode: str) -> type[Matrix]:
    ours = {kind.mode: kind.matrix for kind in Format.__subclasses__()}
    return (ours | bun.MATRICES).get(mode, Matrix)
