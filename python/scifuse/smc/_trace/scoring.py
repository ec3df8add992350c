"""Gives each particle the score of its own path, whose weighted mean estimates the likelihood's.

Resampling copies it with the state, which accounts for how the ancestors depend on the parameters
(Poyiadjis, Doucet and Singh, 2011). The columns are the state, its derivatives, and the scores.
"""

from typing import Any

import numpy as np

from scifuse.smc._trace.codegen import Method
from scifuse.smc._trace.graph import Kind, reachable
from scifuse.smc._trace.tangents import Differentiator, Seeds, Tangent, add
from scifuse.smc._trace.ufuncs import number, unless_invalid
from scifuse.smc._trace.values import Value, make


def _column(index: int) -> Value:
    return make("state", Kind.REAL, detail=index, varying=True)


def _cost(*values: Any) -> int:
    return sum(node.varying for node in reachable(*(number(value).node for value in values)))


def with_scores(
    methods: dict[str, Method], size: int, seeds: Seeds, holding: bool
) -> tuple[dict[str, Method], list[Value]]:
    """The new methods, and their columns after the state."""
    slots: list[tuple[int, int]] = []  # (component, parameter)
    while True:
        states: dict[int, Tangent] = {}
        for index, (d, k) in enumerate(slots, size):
            states.setdefault(d, {})[k] = _column(index)
        found = {
            name: Differentiator(method.roots(), seeds, states, holding)
            for name, method in methods.items()
        }
        live = {
            (d, k)
            for name, method in methods.items()
            for d, node in method.writes.items()
            for k in found[name].duals[node].tangent
        }
        if live <= set(slots):
            break
        slots = sorted(live | set(slots))

    first, count = size + len(slots), sum(map(len, seeds.values()))
    written = {}
    for name, method in methods.items():
        duals, score = found[name].duals, found[name].score
        writes: dict[int, Any] = {d: duals[node].value for d, node in method.writes.items()}
        if writes:
            for index, (d, k) in enumerate(slots, size):
                writes[index] = duals[method.writes[d]].tangent.get(k, 0.0)
        weight: Any = None
        if method.log_weight is not None:
            weight, tangent = duals[method.log_weight]
            ways = (tangent, found[name].backwards(method.log_weight))
            score = add(score, min(ways, key=lambda way: _cost(*writes.values(), *way.values())))
        totals = [
            score.get(k, 0.0) if name == "initial" else _column(first + k) + score.get(k, 0.0)
            for k in range(count)
        ]
        writes |= dict(enumerate(totals, first))
        if name == "log_likelihood":
            # Or resampling could drop the only particles that show the gradient to be undefined.
            weight = unless_invalid(np.isfinite(sum(totals)), weight)
        nodes = {index: number(value).node for index, value in writes.items()}
        written[name] = Method(
            nodes, None if weight is None else weight.node, name == "log_likelihood"
        )
    return written, [_column(index) for index in range(size, first + count)]
