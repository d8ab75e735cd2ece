"""Tells from source code, with nothing imported, whether a class derives from one of specdec's.

Importing a module runs it, so a config file may not have just any module imported.
"""

import ast
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from specdec.store.sources import imported_names

OUR_PACKAGES = ("specdec", "drafters")
MAX_NAMES = 200  # no more are followed, since imports may run in a circle


def is_declared(name: str) -> bool:
    """Whether `name` is ours, or leads through a class statement to a name that is."""
    if _is_ours(name):
        return True
    pending = [(name, False)]
    for _ in range(MAX_NAMES):
        if not pending:
            break
        name, through_class = pending.pop(0)
        if not _is_ours(name):
            pending += [(origin, through_class or is_base) for origin, is_base in _origins(name)]
        elif through_class:
            return True
    return False


def _is_ours(name: str) -> bool:
    return name.partition(".")[0] in OUR_PACKAGES


def _origins(name: str) -> Iterator[tuple[str, bool]]:
    """The names that this one stands for in its module, and whether each is a base class."""
    module, file, attributes = _find_source(name.split("."))
    if file is None or not attributes:
        return
    tree, dotted = ast.parse(file.read_bytes(), file), ".".join(attributes)
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and node.name == attributes[0]:
            bases = [base.value if isinstance(base, ast.Subscript) else base for base in node.bases]
            yield from ((f"{module}.{ast.unparse(base)}", True) for base in bases)
    for bound, source in imported_names(tree, module, file):
        if bound == "*":
            yield source.removesuffix("*") + dotted, False
        elif bound == source and bound.partition(".")[0] == attributes[0]:  # import a.b binds a
            yield dotted, False
        elif bound == attributes[0]:
            yield source + dotted.removeprefix(bound), False


def _find_source(parts: list[str]) -> tuple[str, Path | None, list[str]]:
    """The module that a dotted name starts with, its file, and the rest of the name."""
    spec = importlib.util.find_spec(parts[0])  # this imports nothing, for a name with no dot
    if spec is None:
        return parts[0], None, []
    file = Path(spec.origin) if spec.origin and spec.origin.endswith(".py") else None
    folders, depth = [Path(folder) for folder in spec.submodule_search_locations or ()], 1
    for part in parts[1:-1]:
        files = [f / name for f in folders for name in (f"{part}/__init__.py", f"{part}.py")]
        found = next(filter(Path.is_file, files), None)
        folders = [folder / part for folder in folders if (folder / part).is_dir()]
        if not (found or folders):
            break
        file, depth = found, depth + 1
    return ".".join(parts[:depth]), file, parts[depth:]
