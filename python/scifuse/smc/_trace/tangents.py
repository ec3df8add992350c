"""Writes a method again, with its derivatives by some of the parameters.

A draw whose law depends on them stays as it is, and adds the derivative of its log-density to the
method's score. The other draws pass derivatives on, which is right only where no value jumps.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from scifuse.smc._trace import adjoints, anchors, partials
from scifuse.smc._trace.graph import DRAWS, REJECTING, Kind, Loop, Node, active, reachable
from scifuse.smc._trace.loops import loop
from scifuse.smc._trace.ufuncs import as_kind, call, number, where
from scifuse.smc._trace.values import Value, make, scalar

# The derivatives that can be other than zero, by the parameter's number.
Tangent = dict[int, Any]
# For each of the call's arrays, the parameters in it: (number, row, column).
Seeds = dict[int, list[tuple[int, int, int]]]

# A probability that has been rounded to 0 or 1 changes by less than this.
_SATURATED = 1e-6
_SCORE = -1  # among the indices of a loop's carried values


class Dual(NamedTuple):
    value: Any
    tangent: Tangent


def add(total: Tangent, more: Tangent, slope: Any = 1, finite: bool = True) -> Tangent:
    """total + slope * more. Unless the slope is known to be `finite`, zero times anything is 0."""
    slope, found = scalar(slope), dict(total)
    for k, own in more.items() if slope.known != 0 else ():
        if not finite and (slope.node.varying or not own.node.varying):
            term = adjoints.product(slope, own)
        elif k in found and slope.known != 1 and own.known != 1:
            found[k] = call("fma", slope, own, found[k])
            continue
        else:
            term = slope * own
        found[k] = found[k] + term if k in found else as_kind(term, Kind.REAL)
    return found


def _keys(tangents: Iterable[Tangent]) -> list[int]:
    return sorted({k for tangent in tangents for k in tangent})


def _chosen(condition: Any, yes: Tangent, no: Tangent) -> Tangent:
    return {k: where(condition, yes.get(k, 0.0), no.get(k, 0.0)) for k in _keys((yes, no))}


def _score_of_draw(valid: Any, slope: Any, trials_at_end: Any, tangent: Tangent) -> Tangent:
    """An invalid draw either fails the filter or goes unused."""
    found = {}
    for k, own in tangent.items():
        at_end = where(trials_at_end * abs(own) < _SATURATED, 0.0, math.nan)
        found[k] = where(valid, where(trials_at_end > 0, at_end, slope * own), 0.0)
    return found


def _edges(node: Node) -> tuple[Node, ...]:
    """The values at some of which `node` jumps."""
    if node.name in ("atan", "tanh"):  # of a quotient, at its pole
        return node.args[0].args[1:] if node.args[0].name == "/" else ()
    if node.name == "/":  # x / abs(x), or its inverse
        signs = [a for a, b in (node.args, node.args[::-1]) if b.name == "fabs" and b.args[0] is a]
        return tuple(signs)
    return {"entry": node.args[1:3], "copysign": node.args[1:]}.get(node.name, node.args)


class Differentiator:
    """`states` holds the tangents of the particle's components. Read `duals` and `score`."""

    def __init__(
        self, roots: list[Node], seeds: Seeds, states: dict[int, Tangent], holding: bool
    ) -> None:
        self._graph, self._seeds, self._states = active(), seeds, states
        self._nodes = sorted(reachable(*roots), key=lambda node: node.order)
        self._anchors = anchors.find(self._nodes, roots) if holding else {}
        self._continuous: set[Node] = set()  # those that may lie as near to a jump as one likes
        for node in self._nodes:
            own = node.varying and node.op in (*DRAWS, "state", "carry", "result")
            if node.kind == Kind.REAL and (own or not self._continuous.isdisjoint(node.args)):
                self._continuous.add(node)
        self.duals: dict[Node, Dual] = {}
        self._pulls: dict[Node, adjoints.Pulls] = {}
        self.score = self._block(None, {})

    def backwards(self, root: Node) -> Tangent:
        """The tangent of `duals[root]`, in other operations."""
        found: Tangent = {}
        for leaf, adjoint in adjoints.of_leaves(root, self._pulls).items():
            tangent = self._dual(leaf).tangent
            found = add(found, {k: adjoints.product(adjoint, own) for k, own in tangent.items()})
        return found

    def _dual(self, node: Node) -> Dual:
        return self.duals.get(node) or Dual(Value(node), {})

    def _block(self, own: Loop | None, score: Tangent) -> Tangent:
        done: set[Loop] = set()
        for node in self._nodes:
            if node.innermost() is not own or node.op in ("index", "carry"):
                continue
            if node.op == "result":
                if node.detail[0] not in done:
                    done.add(node.detail[0])
                    score = add(score, self._loop(node.detail[0]))
                continue
            args = [self._dual(arg) for arg in node.args]
            if node.op in DRAWS:
                score = add(score, self._draw(node, args))
            else:
                self._check_for_jump(node)
                self.duals[node] = self._operation(node, args)
            if node in self._anchors:
                score = self._hold(node, score)
            if node in self._graph.choices:
                score = self._choice(node, score)
        return score

    def _operation(self, node: Node, args: list[Dual]) -> Dual:
        values = [arg.value for arg in args]
        value = make(node.op, node.kind, *values, detail=node.detail) if args else Value(node)
        name = node.name
        if node.kind != Kind.REAL or node.op == "local":
            return Dual(value, {})
        if node.op == "state":
            return Dual(value, self._states.get(node.detail, {}))
        if node.op in ("scalar", "entry"):
            return Dual(value, self._read(node, args))
        if node.op == "pick":
            options = [self._dual(arg).tangent for arg in node.args[1].args]
            rows = {k: [own.get(k, 0.0) for own in options] for k in _keys(options)}
            local = {k: make("local", Kind.REAL, *row) for k, row in rows.items()}
            return Dual(value, {k: make("pick", Kind.REAL, values[0], local[k]) for k in rows})
        tangent: Tangent = {}
        pulls: list[Any] = []
        infinite = any(own.known is not None and math.isinf(own.known) for own in values)
        if name == "where" and values[2].known is not None and math.isnan(values[2].known):
            tangent, pulls = args[1].tangent, [None, lambda adjoint: adjoint]
        elif name == "where":
            test = values[0]
            tangent = _chosen(test, args[1].tangent, args[2].tangent)
            pulls = [None, lambda own: where(test, own, 0.0), lambda own: where(test, 0.0, own)]
        elif _keys(arg.tangent for arg in args) and not (infinite and name == "*"):
            finite = name in ("+", "-", "*", "fma", "same")
            for arg, slope in zip(args, partials.of_operation(name, value, *values), strict=True):
                tangent = add(tangent, arg.tangent, slope, finite)
                pulls.append(functools.partial(adjoints.product, slope))
        # What all particles share is taken forwards, once a step.
        if tangent and node.varying and node not in self._anchors:
            edges = zip(node.args, args, pulls, strict=False)
            self._pulls[node] = [(source, pull) for source, arg, pull in edges if arg.tangent]
        return Dual(value, tangent)

    def _read(self, node: Node, args: list[Dual]) -> Tangent:
        seeds = self._seeds.get(node.detail, [])
        if node.op == "scalar":
            return {k: scalar(1.0) for k, _, _ in seeds}
        i, j = (np.floor(arg.value) for arg in args[1:3])
        hits = {k: where((i == row) & (j == column), 1.0, 0.0) for k, row, column in seeds}
        tangent = {k: hit for k, hit in hits.items() if hit.known != 0}
        if not args[3].tangent:
            return tangent
        rows, columns = (make("extent", Kind.COUNT, detail=(node.detail, axis)) for axis in (0, 1))
        inside = (i >= 0) & (i < rows) & (j >= 0) & (j < columns)
        return add(tangent, args[3].tangent, where(inside, 0.0, 1.0))

    def _check_for_jump(self, node: Node) -> None:
        if (place := self._graph.jumps.get(node)) is None:
            return
        edges = _edges(node)
        # A parameter that is rounded has a slope of zero, which is right but misleads.
        random = node.name == "rint" or not self._continuous.isdisjoint(edges)
        if random and any(self._dual(arg).tangent for arg in edges):
            raise NotImplementedError(
                "log_likelihood has no unbiased gradient here: a comparison, a rounding, a look-up "
                "or the end of a density's range jumps at a point that the parameters move. Write "
                "it with np.maximum, np.interp or expit, detach those parameters, or use smc.if2"
                f"\n  {place}"
            )

    def _draw(self, node: Node, args: list[Dual]) -> Tangent:
        tangent = args[-1].tangent if node.op in REJECTING else {}
        if node.op == "binomial" and args[0].tangent:
            raise NotImplementedError("a binomial's n has no gradient; declare it an int")
        # The score needs the logarithm, and a gamma variate can underflow.
        op = "log_of_gamma" if node.op == "gamma" and tangent else node.op
        drawn = Value(self._graph.draw(op, node.kind, *[arg.value.node for arg in args]))
        self.duals[node] = Dual(drawn if op == node.op else np.exp(drawn), {})
        if not tangent:
            return {}
        slope, trials = partials.of_draw(op, drawn, *[arg.value for arg in args])
        return _score_of_draw(~np.isnan(drawn), slope, scalar(trials), tangent)

    def _hold(self, node: Node, score: Tangent) -> Tangent:
        """The draw moves so that `node` does not."""
        draw, sign, factors = self._anchors[node]
        inverse: Any = scalar(float(sign))
        for factor, power in factors:
            size, tangent = self._dual(factor)
            inverse = inverse / size if power > 0 else inverse * size
            score = add(score, tangent, -power / size, finite=False)
        z, (value, tangent) = self.duals[draw].value, self.duals[node]
        self.duals[draw] = Dual(z, add({}, tangent, -inverse))
        self.duals[node] = Dual(value, {})
        return add(score, tangent, z * inverse)

    def _choice(self, node: Node, score: Tangent) -> Tangent:
        weights = [self._dual(weight) for weight in self._graph.choices[node]]
        chosen = number(self.duals[node].value)
        if len(weights) == 1:  # the chance of 1, and not of 0
            weights.insert(0, Dual(1 - weights[0].value, add({}, weights[0].tangent, -1)))
        total = sum(weight.value for weight in weights)
        valid = np.all(
            np.stack([(total > 0) & (total < math.inf), *(w.value >= 0 for w in weights)])
        )
        for k, (weight, tangent) in enumerate(weights):
            slope = where(chosen == k, 1 / weight, 0.0) - 1 / total
            score = add(score, _score_of_draw(valid, slope, where(weight == 0, 1, 0), tangent))
        return score

    def _loop(self, old: Loop) -> Tangent:
        """It is traced again until it carries every derivative that its body makes."""
        own = [node for node in self._nodes if node.op == "carry" and node.detail[0] is old]
        used = [node.detail[1] for node in own]
        indices = [node for node in self._nodes if node.op == "index" and node.detail is old]
        first = {k: self._dual(old.first[k]) for k in used} | {_SCORE: Dual(scalar(0), {})}
        live = {(k, p) for k, dual in first.items() for p in dual.tangent}

        def packed(duals: dict[int, Dual]) -> list[Any]:
            return [duals[k].value for k in used] + [duals[k].tangent.get(p, 0.0) for k, p in slots]

        def unpacked(values: list[Any]) -> dict[int, Dual]:
            duals = {k: Dual(value, {}) for k, value in zip(first, values, strict=False)}
            duals[_SCORE] = Dual(scalar(0), {})
            for (k, p), value in zip(slots, values[len(used) :], strict=True):
                duals[k].tangent[p] = value
            return duals

        def body(index: Any, values: list[Any]) -> list[Any]:
            duals = unpacked(values)
            self.duals |= {node: Dual(index, {}) for node in indices}
            self.duals |= {old.carried[k]: duals[k] for k in used}
            score = self._block(old, duals[_SCORE].tangent)
            after = {k: self._dual(old.updated[k]) for k in used} | {_SCORE: Dual(scalar(0), score)}
            live.update((k, p) for k, dual in after.items() for p in dual.tangent)
            return packed(after)

        slots: list[tuple[int, int]] = []
        last = None
        while last is None or len(slots) < len(live):
            slots = sorted(live)
            last = unpacked(loop(self._dual(old.count).value, body, packed(first)))
        for node in self._nodes:
            if node.op == "result" and node.detail[0] is old:
                self.duals[node] = last[node.detail[1]]
        return last[_SCORE].tangent
