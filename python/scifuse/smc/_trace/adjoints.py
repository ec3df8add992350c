"""Takes one value's derivatives backwards, at a cost that hardly grows with the parameters."""

import math
from collections.abc import Callable
from typing import Any

from scifuse.smc._trace.graph import Node
from scifuse.smc._trace.ufuncs import call
from scifuse.smc._trace.values import scalar

# For an operation: each argument that has derivatives, and how an adjoint passes to it.
Pulls = list[tuple[Node, Callable[[Any], Any]]]


def product(a: Any, b: Any) -> Any:
    """Zero times anything is zero, since a branch that is not taken may hold anything."""
    a, b = scalar(a), scalar(b)
    if any(own.known and math.isfinite(own.known) for own in (a, b)):
        return a * b
    return call("product", a, b)


def of_leaves(root: Node, pulls: dict[Node, Pulls]) -> dict[Node, Any]:
    """The root's derivative by each value that it is made of and that has no pulls of its own."""
    adjoints: dict[Node, Any] = {root: scalar(1.0)}
    for node in sorted(pulls, key=lambda node: -node.order):
        if node in adjoints:
            adjoint = adjoints.pop(node)
            for arg, pull in pulls[node]:
                adjoints[arg] = adjoints[arg] + pull(adjoint) if arg in adjoints else pull(adjoint)
    return adjoints
