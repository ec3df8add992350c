"""Calls a model's methods on symbolic values, and writes what they do as code."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from scifuse import _core
from scifuse.smc._trace import codegen, density, errors
from scifuse.smc._trace.codegen import Method
from scifuse.smc._trace.graph import ACTIVE, COUNT_DRAWS, Graph, Kind, TraceError, reachable
from scifuse.smc._trace.loops import as_stored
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


class Field(NamedTuple):
    name: str
    kind: Kind
    shape: Shape  # of its own axes


class Walker(NamedTuple):
    """A parameter that is a function of coordinates in each particle, for iterated filtering."""

    name: str
    value: Callable[[Any], Any]
    shape: Shape  # of the coordinates
    moves: bool  # at each transition


class Request(NamedTuple):
    """All that a trace depends on, but for what the model's code reads."""

    cls: type
    fields: tuple[Field, ...]
    settings: tuple[tuple[str, Any], ...]  # the fields that are not data
    real: str
    observation: Shape
    inputs: Shape | None
    # "filter", "summarise" or "simulate"; "restart", whose step draws the first state; or "score",
    # whose step writes the density of moving to the state in the extra columns, if there is one.
    purpose: str
    expect: Callable[..., Any] | None = None
    walkers: tuple[Walker, ...] = ()  # their step sizes are the array after the fields


class Columns(NamedTuple):
    """The state, each angle's cosine and sine, and then `extra` values that the purpose needs."""

    size: int
    angles: tuple[int, ...]
    extra: int

    @property
    def total(self) -> int:
        return self.size + 2 * len(self.angles) + self.extra


@dataclasses.dataclass(frozen=True)
class Trace:
    code: codegen.Code
    real: str
    columns: Columns
    angles: tuple[int, ...]
    constants: list[Any]
    uses: frozenset[str]  # of t and y_prev

    def equals(self, other: "Trace") -> bool:
        pairs = zip(self.constants, other.constants, strict=True)
        same = (self.code, self.columns, self.angles) == (other.code, other.columns, other.angles)
        return same and all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)


class _Tracer:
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

    def _walk(self, column: int, stepping: bool) -> list[Value]:
        """Gives the model the walkers' values, and returns their coordinates."""
        found: list[Any] = []
        for name, value, shape, moves in self.request.walkers:
            first = len(found)
            for k in range(first, first + math.prod(shape)):
                z = _state(column + k, Kind.REAL)
                step = Table(self.graph.arrays - 1, (k + 1,), (None, 0)).at(k)
                found.append(Rng().normal(z, step) if stepping and moves else z)
            vars(self.model)[name] = value(from_elements(shape, found[first:]))
        return found

    def _moves(self, tree: Tree) -> dict[str, tuple[list[Value], Any]]:
        """The next state and the log-weight, by each method that gives one."""

        def proposed(result: Any) -> tuple[list[Value], Any]:
            if not (isinstance(result, tuple) and len(result) == 2) or hasattr(result, "_fields"):
                raise TraceError("proposal must return (state, log transition - log proposal)")
            state = tree.flatten_like("the proposed state", result[0])
            return state, self._log_density("the proposal's log-weight", result[1])

        moves = {
            "transition": self.call(
                "transition", lambda x: (tree.flatten_like("the next state", x), None)
            )
        }
        if hasattr(self.model, "proposal") and self.request.purpose != "simulate":
            moves["proposal"] = self.call("proposal", proposed)
        return moves

    def _score(self, tree: Tree, moved: list[Value], new: list[Value]) -> Any:
        if not hasattr(self.model, "log_transition"):
            derived = density.derive(moved, new)
            return None if derived is None else number(derived).node
        self.given["new"] = tree.build(iter(new))
        return self.call(
            "log_transition", lambda x: self._log_density("log_transition's result", x)
        )

    def _angles(self, tree: Tree) -> tuple[int, ...]:
        declared = getattr(self.model, "angles", ())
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

    def run(self) -> Trace:
        purpose = self.request.purpose
        tree, first = self.call("initial", lambda state: flatten("the first state", state))
        size, kinds = tree.size, [value.kind for value in first]
        if not 0 < size <= _core.MAX_COMPONENTS:
            raise TraceError(f"the state has {size} values; expected 1 to {_core.MAX_COMPONENTS}")
        methods = {"initial": Method()}
        if purpose == "simulate":  # the last simulated observation follows the state
            seen, before = flatten("y_prev", self.given["y_prev"])
            self.given["y_prev"] = seen.build(_state(size + k, Kind.REAL) for k in range(seen.size))

        walked = self._walk(size, stepping=True)

        # A state that starts as 0 may become a real number, so this goes on until the kinds settle.
        while True:
            state = [_state(d, kind) for d, kind in enumerate(kinds)]
            self.given["x"] = tree.build(iter(state))
            moves = self._moves(tree)
            wider = [max(kinds[d], *(x[d].kind for x, _ in moves.values())) for d in range(size)]
            if wider == kinds:
                break
            kinds = wider
        for name, (values, log_weight) in (moves | {"initial": (first, None)}).items():
            methods[name] = Method(dict(enumerate(map(_stored, values, kinds))), log_weight)

        angles, extra = self._angles(tree), self._walk(size, stepping=False)
        for name in moves:
            methods[name].writes |= {size + k: z.node for k, z in enumerate(walked)}
        if purpose == "restart":
            again = self.call("initial", lambda x: tree.flatten_like("the first state", x))
            methods = {"transition": Method(dict(enumerate(map(_stored, again, kinds))))}
        elif purpose == "score":
            extra = [_state(size + d, kind) for d, kind in enumerate(kinds)]
            score = self._score(tree, moves["transition"][0], extra)
            methods, extra = (
                ({}, []) if score is None else ({"transition": Method({0: score})}, extra)
            )
        elif purpose == "simulate":
            _, extra = self.call("observe", lambda y: flatten("the observation", y))
            if "y_prev" in self.uses:
                if len(extra) != len(before):
                    raise ValueError(
                        f"y_prev has {len(before)} values, but observe gives {len(extra)}; "
                        "pass y_prev="
                    )
                methods["initial"].writes |= {size + k: y.node for k, y in enumerate(before)}
        else:
            likelihood = self.call(
                "log_likelihood", lambda x: self._log_density("log_likelihood's result", x)
            )
            methods["log_likelihood"] = Method({}, likelihood)
        if self.request.expect is not None:
            _, extra = self.call("expect", lambda value: flatten("expect's result", value))
        if (
            self.request.inputs is not None
            and "u" not in self.uses
            and purpose in ("filter", "summarise")
        ):
            raise ValueError("inputs is given, but none of the model's methods takes u")
        columns = Columns(size, angles if purpose == "summarise" else (), len(extra))
        if columns.total > _core.MAX_COMPONENTS:
            raise ValueError(
                f"the state, with its angles, expectations or simulated observation, has "
                f"{columns.total} values; expected at most {_core.MAX_COMPONENTS}"
            )
        reported = [*(f(state[d]) for d in columns.angles for f in (np.cos, np.sin)), *extra]
        methods["report"] = Method({size + k: number(x).node for k, x in enumerate(reported)})

        roots = [node for method in methods.values() for node in method.roots()]
        self.graph.check(*roots)
        ops = {node.op for node in reachable(*roots)}
        counts = Kind.COUNT in kinds or not ops.isdisjoint(COUNT_DRAWS)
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
    graph = Graph(_FIRST_FIELD + len(request.fields) + bool(request.walkers))
    token = ACTIVE.set(graph)
    try:
        return _Tracer(request, graph).run()
    finally:
        ACTIVE.reset(token)
