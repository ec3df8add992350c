"""Calls a model's methods on symbolic values, and writes what they do as code."""

import inspect
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from scifuse import _core
from scifuse.smc._trace import codegen, density, errors, scoring
from scifuse.smc._trace.codegen import Method
from scifuse.smc._trace.graph import (
    ACTIVE,
    COUNT_DRAWS,
    Graph,
    Kind,
    TraceError,
    reachable,
    seamless,
)
from scifuse.smc._trace.loops import as_stored
from scifuse.smc._trace.request import Columns, Gradient, Request, Trace
from scifuse.smc._trace.rng import Rng
from scifuse.smc._trace.trees import Tree, flatten
from scifuse.smc._trace.ufuncs import number, unless_invalid
from scifuse.smc._trace.values import Shape, Table, Value, from_elements, make, offset_of

# The call's arrays, as CustomParams numbers them.
_OBSERVATIONS, _INPUTS, _PREVIOUS, _FIRST_FIELD = range(4)
# Each method's arguments, in their usual order, and the others that it may name.
_ARGUMENTS = {
    "initial": ("rng", "t u y"),
    "transition": ("x t rng", "u y_prev"),
    "proposal": ("x y t rng", "u y_prev"),
    "log_transition": ("new x t", "u y_prev"),
    "log_likelihood": ("y x t", "u y_prev"),
    "observe": ("x t rng", "u y_prev"),
    "expect": ("x t", "u y y_prev self model"),
}
_RESERVED = frozenset(("x", "y", "t", "rng", "u", "y_prev"))


class _Tracer:
    tree: Tree  # of the state
    kinds: list[Kind]  # of its components

    def __init__(self, request: Request, graph: Graph) -> None:
        self.request, self.graph = request, graph
        self.uses: set[str] = set()
        self.model = cast(Any, object.__new__(request.cls))
        vars(self.model).update(request.settings)
        for array, (name, kind, shape) in enumerate(request.fields, _FIRST_FIELD):
            vars(self.model)[name] = (
                Table(array, shape, (None, None if len(shape) == 2 else 0), kind)
                if shape
                else make("scalar", kind, offset_of(array), detail=array)
            )
        self._fields = frozenset(vars(self.model))
        self.given = {
            "t": make("time", Kind.COUNT, timed=True),
            "rng": Rng(),
            "y": self._row(_OBSERVATIONS, request.observation),
            "y_prev": self._row(_PREVIOUS, request.observation),
            "u": None if request.inputs is None else self._row(_INPUTS, request.inputs),
            "self": self.model,
            "model": self.model,
        }

    def _row(self, array: int, shape: Shape) -> Any:
        row = Table(array, shape or (1,), (make("step", Kind.COUNT, timed=True), None))
        return row if shape else row.at(0)

    def call(self, name: str, then: Callable[[Any], Any]) -> Any:
        """then(what the method returns), with any error placed in the user's code."""
        function = self.request.expect if name == "expect" else getattr(self.model, name)
        # These two run only if something was observed, so a single value is then not missing.
        is_there = name in ("log_likelihood", "proposal") and self.request.observation in ((), (1,))
        self.graph.observed = {_PREVIOUS} if is_there else {_PREVIOUS, _OBSERVATIONS}
        try:
            arguments = self._arguments(name, function)
            return then(function(*arguments.args, **arguments.kwargs))  # type: ignore[misc]
        except (TypeError, ValueError, IndexError) as error:
            if (explained := errors.explained(error, function)) is not None:
                raise explained.with_traceback(error.__traceback__) from None
            shape = self.request.observation
            source = (
                "y_prev= sets that"
                if self.request.purpose == "simulate"
                else "observations are [..., T, O], or [T] for single values"
            )
            error.add_note(
                f"{name} was being traced, with symbolic arguments. "
                f"y and y_prev have shape {shape}; {source}."
            )
            raise

    def _arguments(self, name: str, function: Any) -> inspect.BoundArguments:
        usual, others = (names.split() for names in _ARGUMENTS[name])
        signature = inspect.signature(function)
        declared = signature.parameters
        unnamed = iter([argument for argument in usual if argument not in declared])
        found = {}
        for own, parameter in declared.items():
            if own in usual or own in others:
                meaning = own
            elif parameter.default is not parameter.empty and own not in _RESERVED:
                continue
            # Any other name for t is more likely a mistake for an input or a step's length.
            elif own in _RESERVED or (meaning := next(unnamed, "")) in ("", "t" * (own[0] != "_")):
                raise TraceError(f"{name} takes {own!r}; it may take {', '.join(usual + others)}")
            if self.given[meaning] is None:
                raise ValueError(f"inputs is required, since the model's {name} takes u")
            found[own] = self.given[meaning]
            self.uses.add(meaning)
        return inspect.BoundArguments(signature, found)

    def _log_density(self, what: str, value: Any) -> Any:
        tree, values = flatten(what, value) if np.size(value) == 1 else (None, [])
        if tree is None:
            hint = "; for a batch of series of single values, pass observations[..., None]"
            raise TraceError(
                f"{what} has shape {np.shape(value)}; expected one number, such as their .sum()"
                + hint * (np.shape(value) == self.request.observation)
            )
        return number(values[0]).node

    def _walk(self, stepping: bool) -> list[Value]:
        """Gives the model the walkers' values, and returns their coordinates."""
        for cached in vars(self.model).keys() - self._fields:  # from the values before
            del vars(self.model)[cached]
        found: list[Any] = []
        for name, value, shape, moves in self.request.walkers:
            first = len(found)
            for k in range(first, first + math.prod(shape)):
                z = _state(self.tree.size + k, Kind.REAL)
                step = Table(self.graph.arrays - 1, (k + 1,), (None, 0)).at(k)
                found.append(Rng().normal(z, step) if stepping and moves else z)
            vars(self.model)[name] = value(from_elements(shape, found[first:]))
        return found

    def _moves(self) -> dict[str, tuple[list[Value], Any]]:
        """The next state and the log-weight, by each method that gives one."""

        def proposed(result: Any) -> tuple[list[Value], Any]:
            if not (isinstance(result, tuple) and len(result) == 2) or hasattr(result, "_fields"):
                raise TraceError("proposal must return (state, log transition - log proposal)")
            state = self.tree.flatten_like("the proposed state", result[0])
            return state, self._log_density("the proposal's log-weight", result[1])

        moves = {
            "transition": self.call(
                "transition", lambda x: (self.tree.flatten_like("the next state", x), None)
            )
        }
        if hasattr(self.model, "proposal") and self.request.purpose != "simulate":
            moves["proposal"] = self.call("proposal", proposed)
        return moves

    def _angles(self) -> tuple[int, ...]:
        tree, declared = self.tree, getattr(self.model, "angles", ())
        found: list[int] = []
        for angle in [declared] if isinstance(declared, str | int) else declared:
            if isinstance(angle, int) and 0 <= angle < tree.size:
                found.append(angle)
            elif tree.fields and isinstance(angle, str) and angle in tree.fields:
                sizes = [child.size for child in tree.children[: tree.fields.index(angle) + 1]]
                found += range(sum(sizes[:-1]), sum(sizes))
            else:
                raise ValueError(
                    f"angles holds {angle!r}; expected names of the state's fields, or the "
                    f"indices of its {tree.size} components"
                )
        return tuple(sorted(set(found)))

    def _settle(self, first: list[Value]) -> dict[str, tuple[list[Value], Any]]:
        """A state that starts as 0 may become real, so this repeats until no kind grows."""
        self.kinds = [value.kind for value in first]
        while True:
            self.given["x"] = self.tree.build(iter(self._columns(0)))
            moves = self._moves()
            wider = [
                max(kind, *(x[d].kind for x, _ in moves.values()))
                for d, kind in enumerate(self.kinds)
            ]
            if wider == self.kinds:
                return moves
            self.kinds = wider

    def _columns(self, first: int) -> list[Value]:
        return [_state(first + d, kind) for d, kind in enumerate(self.kinds)]

    def _writing(self, state: list[Value], log_weight: Any = None) -> Method:
        return Method(dict(enumerate(map(_stored, state, self.kinds))), log_weight)

    # Each of the next five gives its purpose's methods, and the values of its extra columns.

    def _to_filter(self, first: list[Value]) -> tuple[dict[str, Method], list[Value]]:
        walked = self._walk(stepping=True)
        methods = {name: self._writing(*move) for name, move in self._settle(first).items()}
        for method in methods.values():
            method.writes |= {self.tree.size + k: z.node for k, z in enumerate(walked)}
        extra = self._walk(stepping=False)
        likelihood = self.call(
            "log_likelihood", lambda x: self._log_density("log_likelihood's result", x)
        )
        methods |= {"initial": self._writing(first), "log_likelihood": Method({}, likelihood)}
        if self.request.expect is not None:
            _, extra = self.call("expect", lambda value: flatten("expect's result", value))
        if self.request.inputs is not None and "u" not in self.uses:
            raise ValueError("inputs is given, but none of the model's methods takes u")
        return methods, extra

    def _to_differentiate(self, first: list[Value]) -> tuple[dict[str, Method], list[Value]]:
        entries, holding = cast(Gradient, self.request.purpose)
        seeds: dict[int, list[tuple[int, int, int]]] = {}
        for array, (name, _, shape) in enumerate(self.request.fields, _FIRST_FIELD):
            width = math.prod(shape[1:])
            seeds[array] = [
                (k, *divmod(place, width)) for k, (own, place) in enumerate(entries) if own == name
            ]
        methods, _ = self._to_filter(first)
        with seamless():
            return scoring.with_scores(methods, self.tree.size, seeds, holding)

    def _to_simulate(self, first: list[Value]) -> tuple[dict[str, Method], list[Value]]:
        size, (seen, before) = self.tree.size, flatten("y_prev", self.given["y_prev"])
        self.given["y_prev"] = seen.build(_state(size + k, Kind.REAL) for k in range(seen.size))
        methods = {
            "transition": self._writing(*self._settle(first)["transition"]),
            "initial": self._writing(first),
        }
        _, observed = self.call("observe", lambda y: flatten("the observation", y))
        if "y_prev" in self.uses:
            if len(observed) != len(before):
                raise ValueError(
                    f"y_prev has {len(before)} values, but observe gives {len(observed)}; "
                    "pass y_prev="
                )
            methods["initial"].writes |= {size + k: y.node for k, y in enumerate(before)}
        return methods, observed

    def _to_restart(self, first: list[Value]) -> tuple[dict[str, Method], list[Value]]:
        coordinates = self._walk(stepping=False)
        self._settle(first)
        again = self.call("initial", lambda x: self.tree.flatten_like("the first state", x))
        return {"transition": self._writing(again)}, coordinates

    def _to_score(self, first: list[Value]) -> tuple[dict[str, Method], list[Value]]:
        moved, _ = self._settle(first)["transition"]
        new = self._columns(self.tree.size)
        if hasattr(self.model, "log_transition"):
            self.given["new"] = self.tree.build(iter(new))
            score = self.call(
                "log_transition", lambda x: self._log_density("log_transition's result", x)
            )
        elif (derived := density.derive(moved, new)) is not None:
            score = number(derived).node
        else:
            return {}, []
        return {"transition": Method({0: score})}, new

    def run(self) -> Trace:
        self.tree, first = self.call("initial", lambda state: flatten("the first state", state))
        size, purpose = self.tree.size, self.request.purpose
        if not 0 < size <= _core.MAX_COMPONENTS:
            raise TraceError(f"the state has {size} values; expected 1 to {_core.MAX_COMPONENTS}")
        special = {
            "simulate": self._to_simulate,
            "restart": self._to_restart,
            "score": self._to_score,
        }
        write = special.get(purpose, self._to_filter) if isinstance(purpose, str) else None
        methods, extra = (write or self._to_differentiate)(first)

        angles, state = self._angles(), self._columns(0)
        columns = Columns(size, angles if purpose == "summarise" else (), len(extra))
        if columns.total > _core.MAX_COMPONENTS:
            raise ValueError(
                f"the state, with what this call adds to it, has {columns.total} values; "
                f"expected at most {_core.MAX_COMPONENTS}"
            )
        reported = [*(f(state[d]) for d in columns.angles for f in (np.cos, np.sin)), *extra]
        methods["report"] = Method({size + k: number(x).node for k, x in enumerate(reported)})

        roots = [node for method in methods.values() for node in method.roots()]
        self.graph.check(*roots)
        ops = {node.op for node in reachable(*roots)}
        counts = Kind.COUNT in self.kinds or not ops.isdisjoint(COUNT_DRAWS)
        real = "float64" if counts else self.request.real
        constants = self.graph.constants
        code = codegen.write(methods, real, columns.total, self.graph.arrays + len(constants))
        uses = frozenset({"y_prev"} & self.uses | ({"t"} if "time" in ops else set()))
        return Trace(code, real, columns, angles, constants, uses)


def _state(component: int, kind: Kind) -> Value:
    return as_stored(make("state", max(kind, Kind.CHOICE), detail=component, varying=True), kind)


def _stored(value: Any, kind: Kind) -> Any:
    """A count that float64 no longer holds exactly becomes NaN."""
    exact = abs(number(value)) < 2**53 if kind == Kind.COUNT else True
    return unless_invalid(exact, value).node


def trace(request: Request) -> Trace:
    arrays = _FIRST_FIELD + len(request.fields) + bool(request.walkers)
    graph = Graph(arrays, for_gradient=isinstance(request.purpose, Gradient))
    token = ACTIVE.set(graph)
    try:
        return _Tracer(request, graph).run()
    finally:
        ACTIVE.reset(token)
