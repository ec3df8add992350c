"""Tells cheaply whether anything that a trace could have read has changed since."""

import dis
import functools
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

_UNCHANGING = (
    type(None),
    bool,
    int,
    float,
    str,
    bytes,
    range,
    slice,
    np.number,
    np.bool_,
    np.ufunc,
)
_LIBRARIES = frozenset("builtins functools itertools math numpy operator scipy typing".split())
# They reach values that the code does not name.
_ESCAPES = frozenset("__dict__ __import__ eval exec globals input load loadtxt open vars".split())


def _is_library(module: Any) -> bool:
    name = str(module)
    ours = name.startswith("scifuse") and not name.startswith(
        ("scifuse.smc.models", "scifuse.bench")
    )
    return ours or name.partition(".")[0] in _LIBRARIES


class Guards:
    """It follows names, closures and classes from `roots`.

    What it cannot follow, such as a list, an array or a user's module, may change at any time.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self._entries: list[tuple[Any, str, Any]] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        self._sizes: list[tuple[Any, int]] = []
        self._seen: set[int] = set()
        self._complete = all(map(self._follow, roots))

    def hold(self) -> bool:
        return (
            self._complete
            and all([space.get(name) is value for space, name, value in self._entries])
            and all([getattr(owner, name) is value for owner, name, value in self._attributes])
            and all([len(space) == size for space, size in self._sizes])
        )

    def _follow(self, value: Any) -> bool:
        if isinstance(value, _UNCHANGING) or id(value) in self._seen:
            return True
        self._seen.add(id(value))
        if isinstance(value, types.ModuleType):
            return _is_library(value.__name__)
        if isinstance(value, tuple | frozenset):
            return all(map(self._follow, (type(value), *value)))
        if isinstance(value, property):
            return self._follow(value.fget)
        if isinstance(value, staticmethod | classmethod):
            return self._follow(value.__func__)
        if isinstance(value, functools.cached_property):
            return self._follow(value.func)
        if isinstance(value, types.BuiltinFunctionType):
            return self._follow(value.__self__)
        if isinstance(value, type):
            return all(map(self._follow_class, value.__mro__))
        if isinstance(value, types.FunctionType):
            return _is_library(value.__globals__.get("__name__")) or self._follow_function(value)
        return type(value).__name__ == "_ArrayFunctionDispatcher"

    def _watch(self, space: Any, names: Iterable[str]) -> bool:
        entries = [(space, name, space.get(name)) for name in names]
        self._entries += entries
        return all(self._follow(value) for _, _, value in entries)

    def _follow_class(self, cls: type) -> bool:
        if _is_library(cls.__module__):
            return True
        own = vars(cls)
        self._sizes.append((own, len(own)))
        # A field's default, and what Python makes for a named tuple, are not the trace's to read.
        unread = {*getattr(cls, "__dataclass_fields__", ()), *getattr(cls, "_fields", ())}
        unread |= {"_field_defaults", "_make", "_replace", "_asdict", "_scifuse"}
        special = {name for name in own if name.startswith("__") and name.endswith("__")}
        return self._watch(own, own.keys() - unread - (special - {"__call__", "__getattr__"}))

    def _follow_function(self, function: Any) -> bool:
        names: set[str] = set()
        codes = [function.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
            instructions = list(dis.get_instructions(code))
            if _ESCAPES & set(code.co_names) or any(
                i.opname == "IMPORT_NAME" for i in instructions
            ):
                return False
            names |= {i.argval for i in instructions if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        try:
            cells = [
                (cell, "cell_contents", cell.cell_contents) for cell in function.__closure__ or ()
            ]
        except ValueError:  # a variable that has no value yet
            return False
        cells.append((function, "__defaults__", function.__defaults__))
        self._attributes += [*cells, (function, "__code__", function.__code__)]
        self._sizes.append((vars(function), len(vars(function))))
        spaces = (vars(function), function.__kwdefaults__ or {})
        return (
            self._watch(function.__globals__, names)
            and all(self._watch(space, space) for space in spaces)
            and all(self._follow(value) for _, _, value in cells)
        )
