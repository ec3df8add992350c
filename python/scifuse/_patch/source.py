"""Identifies a module's computation by its source, since a fork that changes it keeps its name."""

import ast
import functools
import hashlib
import inspect
import textwrap
from typing import Any

from torch import nn

# A decorator that matters leaves its own function, with the decorated one in its closure.
_INERT_FIELDS = {"annotation", "returns", "type_comment", "kind", "decorator_list"}


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _outline(node: Any) -> Any:
    """The syntax that has an effect. Empty fields go too: each Python has its own set of them."""
    if isinstance(node, list):
        return [_outline(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = [
        (name, _outline(value))
        for name, value in ast.iter_fields(node)
        if name not in _INERT_FIELDS and value not in (None, [])
    ]
    return type(node).__name__, sorted(fields)


def _with_enclosed(function: Any) -> list[Any]:
    enclosed = inspect.getclosurevars(function).nonlocals.values()
    return [function, *filter(inspect.isfunction, enclosed)]


def forward_methods(cls: Any) -> dict[str, Any]:
    """`forward`, and the methods that it reaches, other than those that every module has."""
    methods = {"forward": inspect.getattr_static(cls, "forward", None)}
    pending = [methods["forward"]]
    for function in pending:
        for name in function.__code__.co_names if inspect.isfunction(function) else ():
            method = inspect.getattr_static(cls, name, None)
            is_own = inspect.isfunction(method) and method is not vars(nn.Module).get(name)
            if is_own and name not in methods:
                methods[name] = method
                pending.append(method)
    return methods


@functools.cache
def digest(*functions: Any) -> str | None:
    """None if there is no source. Comments, docstrings, annotations and layout do not count."""
    if not all(map(inspect.isfunction, functions)):
        return None
    try:
        sources = [inspect.getsource(f.__code__) for top in functions for f in _with_enclosed(top)]
        # Inside a block, a function parses however deeply it was indented.
        trees = [ast.parse("if 1:\n" + textwrap.indent(source, " ")) for source in sources]
    except (OSError, SyntaxError, ValueError):
        return None
    return hashlib.sha256(repr(_outline(trees)).encode()).hexdigest()[:16]
