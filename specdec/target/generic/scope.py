"""Copies of mlx-lm's modules, whose code sees our functions in place of some of MLX's.

A function finds names such as `mx` and `swiglu` in its file's globals. A copy has the same code
and other globals, so the original, and everything else that uses it, stays as it was.
"""

from collections.abc import Callable, Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any

import mlx.nn as nn
from mlx.utils import tree_map

FUNCTIONS = FunctionType, type(nn.silu)  # the second is what `mx.compile` returns
PACKAGES = "mlx", "mlx_lm", "mlx_vlm"


class Namespace:
    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


class Scope:
    def __init__(self, substitutes: Mapping[Any, Any]) -> None:
        self._views = {id(real): substitute for real, substitute in substitutes.items()}
        self._classes: dict[type, type] = {}

    def copy(self, module: nn.Module, copy_child: Callable[[nn.Module], Any]) -> nn.Module:
        """The copy shares the module's weights."""

        def member(x: Any) -> Any:
            return copy_child(x) if isinstance(x, nn.Module) else self._view(x)

        made: nn.Module = dict.__new__(self._class(type(module)))
        vars(made).update({name: self._view(x) for name, x in vars(module).items()})
        members = tree_map(member, dict(module), is_leaf=lambda x: isinstance(x, nn.Module))
        dict.update(made, members)
        return made

    def _class(self, real: type) -> type:
        if real not in self._classes:
            bases = [base for base in reversed(real.__mro__) if base not in nn.Module.__mro__]
            members = {name: x for base in bases for name, x in vars(base).items()}
            methods = {n: self._view(x) for n, x in members.items() if type(x) is FunctionType}
            self._classes[real] = type(real.__name__, (real,), methods)
        return self._classes[real]

    def _view(self, real: Any) -> Any:
        if id(real) in self._views:
            return self._views[id(real)]
        if isinstance(real, ModuleType) and _is_mlx(vars(real)):
            return Namespace(self._globals(vars(real)))
        if isinstance(real, FUNCTIONS) and _is_mlx(names := getattr(real, "__globals__", {})):
            own, cells = self._globals(names), tuple(map(self._cell, real.__closure__ or ()))
            function = FunctionType(real.__code__, own, None, real.__defaults__, cells)
            function.__kwdefaults__ = real.__kwdefaults__
            return function
        return real

    def _cell(self, cell: CellType) -> CellType:
        """nn.SiLU and the like hold their function in a closure."""
        held = cell.cell_contents
        is_leaf = callable(held) and not getattr(held, "__closure__", None)
        return CellType(self._view(held)) if is_leaf else cell

    def _globals(self, real: dict[str, Any]) -> dict[str, Any]:
        if id(real) not in self._views:
            own = self._views[id(real)] = dict(real)  # noted first, since files import each other
            own.update({name: self._view(x) for name, x in real.items()})
        return self._views[id(real)]


def _is_mlx(names: dict[str, Any]) -> bool:
    return names.get("__name__", "").partition(".")[0] in PACKAGES
