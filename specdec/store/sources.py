"""Hashes source code: specdec's own, or a class's with the non-library modules that it imports."""

import ast
import functools
import importlib.util
import inspect
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType

import xxhash

PACKAGE = Path(__file__).parents[1]
INSTALLED = {"site-packages", "dist-packages"}


def short_hash(data: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(data, default=repr).encode())


def code_digest(classes: Iterable[type]) -> str:
    return short_hash(sorted({_class_digest(kind) for kind in classes}))


@functools.cache
def package_digest() -> str:
    """Tells apart two states of a checkout that have one commit."""
    files = (file for file in PACKAGE.rglob("*") if file.suffix in (".py", ".cpp", ".h"))
    return _text_digest(files)


@functools.cache
def _class_digest(kind: type) -> str:
    """Read once, since a process goes on with the code that it imported, whatever is edited."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if file is None or not Path(file).is_file():  # as in a notebook
        bases = [_class_digest(base) for base in kind.__bases__ if base is not object]
        return short_hash([kind.__qualname__, *bases, *_compiled(kind)])
    # Of specdec itself, only the subpackage counts, such as specdec.gates.
    home = kind.__module__.split(".")[: 2 if kind.__module__.startswith("specdec.") else 1]
    found, waiting = set[Path](), [(kind.__module__, Path(file))]
    while waiting:
        module, path = waiting.pop()
        if path not in found:
            found.add(path)
            for name in _imported_modules(module, path):
                waiting += [(name, source) for source in _source_files(name, home)]
    return short_hash([kind.__qualname__, _text_digest(found)])


def _text_digest(files: Iterable[Path]) -> str:
    """A hash of the files' contents alone, whatever their paths and order."""
    return short_hash(sorted(xxhash.xxh3_64_hexdigest(file.read_bytes()) for file in files))


def imported_names(tree: ast.AST, module: str, file: Path) -> Iterator[tuple[str, str]]:
    """Each name that a module imports, even in a function: as it is bound there, and in full."""
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((a.asname or a.name, f"{source}.{a.name}") for a in node.names)


def _imported_modules(module: str, file: Path) -> Iterator[str]:
    """Every imported name that may be a module."""
    with suppress(SyntaxError, ValueError, ImportError):  # an extension, or a file in mid-edit
        for _, name in imported_names(ast.parse(file.read_bytes()), module, file):
            yield from (name, name.rpartition(".")[0] or name)


def _source_files(name: str, home: list[str]) -> list[Path]:
    """The module's file, unless it is a library's. Nothing is imported to find it."""
    top, *rest = parts = name.split(".")
    is_home = parts[: len(home)] == home
    if not is_home and (top == "specdec" or top in sys.stdlib_module_names):
        return []
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    places = [Path(folder, *rest) for folder in spec.submodule_search_locations or () if rest]
    files = [file for p in places for file in (p / "__init__.py", p.with_name(f"{p.name}.py"))]
    files += [Path(spec.origin)] if spec.origin and not rest else []
    return [f for f in files if f.is_file() and (is_home or INSTALLED.isdisjoint(f.parts))]


def _compiled(kind: type) -> Iterator[object]:
    """What to hash for a class with no file: its bytecode, constants and the globals they name."""
    seen, waiting = set[int](), [v for k, v in vars(kind).items() if k != "__firstlineno__"]
    while waiting:
        value = waiting.pop()
        value = getattr(value, "fget", None) or getattr(value, "__func__", value)
        if isinstance(value, int | float | str | bytes):
            yield value
        elif isinstance(value, tuple):
            waiting += value
        elif isinstance(value, CodeType):
            yield value.co_code, value.co_names
            waiting += value.co_consts
        elif inspect.isfunction(value) and id(value) not in seen:
            seen.add(id(value))
            if value.__module__ == kind.__module__:
                named = map(value.__globals__.get, value.__code__.co_names)
                waiting += [value.__code__, value.__defaults__, *named]
