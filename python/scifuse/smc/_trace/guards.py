"""Tells cheaply whether anything that a trace could have read has changed since."""

import dis
import functools
import itertools
import pickle
import random
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

_UNCHANGING = (type(None), int, float, str, bytes, range, slice, np.number, np.bool_, np.ufunc)
_LIBRARIES = "builtins collections dataclasses functools itertools math numpy operator scipy typing"
# They reach values that the code does not name.
_ESCAPES = frozenset("__dict__ __import__ eval exec globals input load loadtxt open vars".split())
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def _is_library(module: Any) -> bool:
    name = str(module)
    ours = name.startswith("scifuse.smc") and name != "scifuse.smc.models"
    return ours or name == "scifuse" or name.partition(".")[0] in _LIBRARIES.split()


class Guards:
    """It follows names, closures and classes from `roots`.

    What it cannot follow, such as a list, an array or a user's module, may change at any time.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self._entries: list[tuple[Any, str, Any]] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        self._sizes: list[tuple[Any, int]] = []
        self._generators: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._complete = True
        self._follow(*roots)

    def hold(self) -> bool:
        return (
            self._complete
            and all([space.get(name) is value for space, name, value in self._entries])
            and all([getattr(owner, name) is value for owner, name, value in self._attributes])
            and all([len(space) == size for space, size in self._sizes])
        )

    def randomness(self) -> bytes:
        """The state of each generator that the code names, as two draws may agree by chance."""
        return pickle.dumps(self._generators)

    def _follow(self, *values: Any) -> None:
        for value in values:
            if not isinstance(value, _UNCHANGING) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._follow_one(value)

    def _follow_one(self, value: Any) -> None:
        if value is np.random or value is random:
            self._follow(value.random)
        elif isinstance(value, _GENERATORS):
            self._generators.append(value)
        elif isinstance(value, types.ModuleType):
            self._complete &= _is_library(value.__name__)
        elif isinstance(value, tuple | frozenset):
            self._follow(type(value), *value)
        elif isinstance(value, property):
            self._follow(value.fget)
        elif isinstance(value, staticmethod | classmethod):
            self._follow(value.__func__)
        elif isinstance(value, functools.cached_property):
            self._follow(value.func)
        elif isinstance(value, types.MethodType):
            self._follow(value.__self__)
            self._complete = False
        elif isinstance(value, types.BuiltinFunctionType):
            self._follow(value.__self__)
        elif isinstance(value, type):
            for cls in value.__mro__:
                self._follow_class(cls)
        elif isinstance(value, types.FunctionType):
            self._follow_function(value)
        else:
            self._complete &= type(value).__name__ == "_ArrayFunctionDispatcher"

    def _watch(self, space: Any, names: Iterable[str], followed: bool = True) -> None:
        entries = [(space, name, space.get(name)) for name in names]
        self._entries += entries
        if followed:
            self._follow(*(value for _, _, value in entries))

    def _follow_class(self, cls: type) -> None:
        if _is_library(cls.__module__):
            return
        own = vars(cls)
        self._sizes.append((own, len(own)))
        special = {name for name in own if name.startswith("__") and name.endswith("__")}
        # A model is not constructed as it is traced, and its fields hide their defaults.
        if "_scifuse" in own:
            made = {"__init__", "__post_init__", "__repr__", "__setattr__", "__delattr__"}
            unread = {"_scifuse", *own["_scifuse"], *made}
        else:
            unread = {"_field_defaults", *getattr(cls, "_fields", ())}
        unread |= {name for name in special if not isinstance(own[name], types.FunctionType)}
        self._watch(own, own.keys() - unread)
        self._watch(own, (own.keys() & unread) - special, followed=False)

    def _follow_function(self, function: Any) -> None:
        module = function.__globals__.get("__name__")
        if _is_library(module):
            if not module.startswith("scifuse"):  # a decorator's wrapper holds the user's function
                self._follow(*vars(function).values())
            return
        names: set[str] = set()
        codes = [function.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
            self._complete &= _ESCAPES.isdisjoint(code.co_names)
            for first, second in itertools.pairwise(dis.get_instructions(code)):
                self._complete &= first.opname != "IMPORT_NAME"
                if first.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    names.add(first.argval)
                if second.argval == "random" and "FAST" not in first.opname:
                    self._follow(np.random)
        self._watch(function.__globals__, names)
        for space in (vars(function), function.__kwdefaults__ or {}):
            self._sizes.append((space, len(space)))
            self._watch(space, space)
        self._attributes.append((function, "__code__", function.__code__))
        cells = [(cell, "cell_contents") for cell in function.__closure__ or ()]
        for owner, name in ((function, "__defaults__"), *cells):
            try:
                value = getattr(owner, name)
            except ValueError:  # a variable that has no value yet
                self._complete = False
            else:
                self._attributes.append((owner, name, value))
                self._follow(value)
