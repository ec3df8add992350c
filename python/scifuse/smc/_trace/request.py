"""What the tracer is asked for, and what it answers."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from scifuse.smc._trace import codegen
from scifuse.smc._trace.graph import Kind
from scifuse.smc._trace.values import Shape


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


class Gradient(NamedTuple):
    """A purpose: to filter, with the score of each entry in the last columns."""

    entries: tuple[tuple[str, int], ...]  # a field, and a place in its flattened own axes
    holding: bool  # see anchors.py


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
    purpose: str | Gradient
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
