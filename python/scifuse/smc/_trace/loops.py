"""Loops that stay loops in the compiled model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from scifuse import _core
from scifuse.smc._trace.graph import Kind, Loop, TraceError, active
from scifuse.smc._trace.trees import flatten
from scifuse.smc._trace.ufuncs import number, truth, unless_invalid, where
from scifuse.smc._trace.values import Value, make, scalar


def as_stored(value: Value, kind: Kind) -> Value:
    """A value that was kept as a number, with its own kind again."""
    return truth(value) if kind == Kind.TRUTH else value


def loop(count: Any, body: Callable[[Any, Any], Any], carry: Any) -> Any:
    graph, count = active(), number(count)
    if count.node.varying:
        raise TraceError(
            "smc.loop's count differs from particle to particle; loop to the largest count, and "
            "keep the carry with np.where once a particle is done"
        )
    valid = (count >= 0) & (count <= _core.MAX_ENTRIES) & (count == np.floor(count))
    if valid.known == 0:
        raise TraceError(
            f"smc.loop's count is {count.known:g}; "
            f"expected a whole number, 0 to {_core.MAX_ENTRIES}"
        )
    count = where(valid, count, 0)
    tree, first = flatten("smc.loop's carry", carry)
    traits = [(value.kind, value.node.varying) for value in first]

    # The body is traced again until what it is given is of the kinds that it returns.
    while True:
        own = Loop(len(graph.open_loops), count.node, [number(value).node for value in first])
        inside = frozenset([own])
        graph.open_loops.append(own)
        try:
            index = make("index", Kind.COUNT, detail=own, loops=inside)
            carried = [
                make(
                    "carry",
                    max(kind, Kind.CHOICE),
                    detail=(own, k),
                    varying=varying,
                    loops=inside,
                    carries=inside,
                )
                for k, (kind, varying) in enumerate(traits)
            ]
            own.carried = [value.node for value in carried]
            given = (
                as_stored(value, kind) for value, (kind, _) in zip(carried, traits, strict=True)
            )
            updated = tree.flatten_like(
                "what smc.loop's body returns", body(index, tree.build(given))
            )
            own.updated = [number(value).node for value in updated]
            graph.check(*own.updated)
        finally:
            graph.open_loops.pop()
        wider = [
            (max(kind, value.kind), varying or value.node.varying)
            for value, (kind, varying) in zip(updated, traits, strict=True)
        ]
        if wider == traits:
            break
        traits = wider

    used = [own.count, *own.first, *own.updated]
    outer = {
        "timed": any(node.timed for node in used),
        "loops": frozenset().union(*(node.loops for node in used)) - inside,
        "carries": frozenset().union(*(node.carries for node in used)) - inside,
    }
    results = []
    for k, (kind, varying) in enumerate(traits):
        result = make("result", max(kind, Kind.CHOICE), detail=(own, k), varying=varying, **outer)
        results.append(as_stored(unless_invalid(valid, result), kind))
    return tree.build(iter(results))


def fold(rule: Callable[[Any, Any], Any], first: Any, rest: int, term: Callable[[Any], Any]) -> Any:
    """rule(... rule(first, term(0)) ..., term(rest - 1)), in a loop."""
    return loop(scalar(rest), lambda k, total: rule(total, term(k)), first)
