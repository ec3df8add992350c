"""States and other nested values, as lists of single ones."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from scifuse import _core
from scifuse.smc._trace.graph import TraceError
from scifuse.smc._trace.values import Shape, Value, from_elements, traced


@dataclasses.dataclass(frozen=True)
class Tree:
    """A value of `shape` or, if there is a `container`, its `children`."""

    shape: Shape = ()
    container: Any = None
    children: tuple["Tree", ...] = ()

    @property
    def size(self) -> int:
        return sum(c.size for c in self.children) if self.container else math.prod(self.shape)

    @property
    def fields(self) -> tuple[str, ...] | None:
        return getattr(self.container, "_fields", None)

    def build(self, values: Iterator[Value]) -> Any:
        if self.container is None:
            return from_elements(self.shape, [next(values) for _ in range(self.size)])
        parts = [child.build(values) for child in self.children]
        return self.container(parts) if self.fields is None else self.container(*parts)

    def flatten_like(self, what: str, value: Any) -> list[Value]:
        """A tuple may stand for a named one, or for a vector."""
        tree, values = flatten(what, value)
        if tree.size != self.size or (tree.fields and self.fields and tree.fields != self.fields):
            raise TraceError(f"{what} has {tree._describe()}; expected {self._describe()}")
        return values

    def _describe(self) -> str:
        return f"{self.size} values" + (f", {self.fields}" if self.fields else "")


def flatten(what: str, value: Any) -> tuple[Tree, list[Value]]:
    if isinstance(value, tuple | list):
        parts = [flatten(what, part) for part in value]
        tree = Tree((), type(value), tuple(tree for tree, _ in parts))
        return tree, [leaf for _, leaves in parts for leaf in leaves]
    if value is None or isinstance(value, dict | str):
        raise TraceError(f"{what} is {value!r}; expected a number, an array or a (named) tuple")
    leaf = traced(value)
    if leaf.size > _core.MAX_COMPONENTS:
        raise TraceError(f"{what} has {leaf.size} values; expected at most {_core.MAX_COMPONENTS}")
    return Tree(leaf.shape), [leaf] if isinstance(leaf, Value) else leaf.flat()
