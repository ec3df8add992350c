"""Derives a transition's density, where each component of the state can be solved for one draw."""

from collections.abc import Callable
from typing import Any

import numpy as np

from scifuse.smc._trace.graph import DRAWS, Kind, Node, reachable
from scifuse.smc._trace.ufuncs import number, where
from scifuse.smc._trace.values import Value, make, scalar


class _UnsolvableError(Exception):
    pass


def _log_density(op: str, value: Any, *parameters: Any) -> Any:
    from scifuse.smc import logpdf  # which is itself traced through this package

    laws: dict[str, Callable[..., Any]] = {
        "normal": logpdf.normal,
        "uniform": logpdf.uniform,
        "gamma": logpdf.gamma,
        "poisson": logpdf.poisson,
        "binomial": logpdf.binomial,
    }
    if op not in laws:
        raise _UnsolvableError
    return laws[op](value, *parameters)


def _draws_of(root: Node) -> list[Node]:
    return [node for node in reachable(root) if node.op in DRAWS]


class _Solver:
    def __init__(self) -> None:
        self.solved: dict[Node, Value] = {}

    def known(self, root: Node) -> Value:
        """With each draw replaced by its solution."""
        for node in sorted(reachable(root) - self.solved.keys(), key=lambda node: node.order):
            if node.op in DRAWS or (node.loops and _draws_of(node)):
                raise _UnsolvableError
            args = [self.solved.get(arg, Value(arg)) for arg in node.args]
            if any(new.node is not old for new, old in zip(args, node.args, strict=True)):
                self.solved[node] = make(node.op, node.kind, *args, detail=node.detail)
        return self.solved.get(root, Value(root))

    def solve(self, node: Node, draw: Node, target: Any) -> Any:
        """Finds the draw at which `node` equals `target`, and returns the log-density of that."""
        stretch: Any = 0.0
        size = abs(target)
        while node is not draw:
            inner = [k for k, arg in enumerate(node.args) if draw in reachable(arg)]
            op = node.name
            if len(inner) != 1 or (draw.kind != Kind.REAL and op not in ("+", "-", "same")):
                raise _UnsolvableError
            k = inner[0]
            others: list[Any] = [self.known(arg) for arg in (*node.args[:k], *node.args[k + 1 :])]
            target, slope = _undo(op, k, target, others)
            node, stretch = node.args[k], stretch + np.log(abs(scalar(slope)))
        if draw.kind != Kind.REAL:  # undoing a shift that is not whole may leave a rounding error
            whole = np.rint(target)
            target = where(abs(target - whole) < 1e-12 * (1 + size + abs(whole)), whole, target)
        parameters = [self.known(arg) for arg in draw.args]
        self.solved[draw] = number(target)
        return _log_density(draw.op, target, *parameters) - stretch


def _undo(op: str, k: int, target: Any, others: list[Any]) -> tuple[Any, Any]:
    """Argument k of an operation that gave `target`, and the operation's slope there."""
    if op == "fma":
        if k == 2:
            return target - others[0] * others[1], 1
        return (target - others[1]) / others[0], others[0]
    inverses: dict[tuple[str, int], Callable[[], tuple[Any, Any]]] = {
        ("same", 0): lambda: (target, 1),
        ("+", k): lambda: (target - others[0], 1),
        ("-", 0): lambda: (target + others[0] if others else -target, 1),
        ("-", 1): lambda: (others[0] - target, 1),
        ("*", k): lambda: (target / others[0], others[0]),
        ("/", 0): lambda: (target * others[0], 1 / others[0]),
        ("exp", 0): lambda: (np.log(target), target),
        ("log", 0): lambda: (np.exp(target), np.exp(-target)),
    }
    if (op, k) not in inverses:
        raise _UnsolvableError
    return inverses[op, k]()


def derive(moved: list[Value], new: list[Value]) -> Any:
    """The log-density with which `moved` equals `new`, or None."""
    last: dict[Node, int] = {}
    for d, value in enumerate(moved):
        draws = _draws_of(value.node)
        if not draws or any(node.loops for node in draws):
            return None
        last[max(draws, key=lambda node: node.order)] = d
    if len(last) < len(moved):
        return None
    solver, order = _Solver(), sorted(last, key=lambda node: node.order)
    try:
        return sum(solver.solve(moved[last[draw]].node, draw, new[last[draw]]) for draw in order)
    except _UnsolvableError:
        return None
