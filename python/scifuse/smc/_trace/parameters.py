"""What a distribution's sampler and its density both do with its parameters."""

import itertools
import math
from typing import Any

import numpy as np

from scifuse.smc._trace.graph import ACTIVE, Node, TraceError, seamless
from scifuse.smc._trace.ufuncs import number, unless_invalid, where
from scifuse.smc._trace.values import Array, Value, elementwise, scalar, traced

# A covariance may be this far from being one, relative to its variances: float32's rounding.
_SLACK = 1e-5
# Its factor takes the cube of this many operations, each a line of code.
LARGEST_COVARIANCE = 20


@seamless()  # as a whole turn changes nothing that is made of an angle
def _wrapped(angle: Any) -> Any:
    return angle - 2 * math.pi * np.rint(np.multiply(angle, 0.5 / math.pi))


def wrap(angle: Any) -> Any:
    """The same angle, between -pi and pi."""
    return _wrapped(angle) if ACTIVE.get() is None else elementwise(_wrapped, angle)


def exponent_of(value: Value) -> Any:
    """x, if the value is exp(x)."""
    node: Node = value.node
    return Value(node.args[0]) if (node.op, node.detail) == ("call", "exp") else None


@seamless()
def not_negative(given: Any) -> Any:
    value = scalar(given)
    return value if exponent_of(value) is not None else unless_invalid(value >= 0, value)


def gamma_scale(unnamed: Any, scale: Any, rate: Any) -> Any:
    if unnamed or (scale is not None and rate is not None):
        raise TraceError("gamma takes either scale= or rate=, by name")
    return 1 / traced(rate) if rate is not None else 1.0 if scale is None else scale


def chances(unnamed: Any, n: Any, p: Any, mean: Any) -> tuple[Any, Any]:
    """A negative binomial's p and 1 - p."""
    if unnamed or (p is None) == (mean is None):
        raise TraceError("negative_binomial takes either p= or mean=, by name")
    if mean is None:
        return p, 1 - traced(p)
    total = traced(n) + mean
    return n / total, mean / total


def vector(name: str, given: Any) -> list[Any]:
    array = traced(given)
    if array.ndim > 1 or array.size == 0:
        raise TraceError(f"{name} has shape {array.shape}; expected a vector")
    return [number(value) for value in (array.flat() if isinstance(array, Array) else [array])]


def square(name: str, given: Any, size: int) -> list[list[Any]]:
    array = traced(given)
    if not isinstance(array, Array) or array.shape != (size, size):
        raise TraceError(f"{name} has shape {array.shape}; expected {(size, size)}")
    if size > LARGEST_COVARIANCE:
        raise TraceError(f"{name} has {size} rows; expected at most {LARGEST_COVARIANCE}")
    return [list(row) for row in array]


def running_sums(weights: list[Any]) -> list[Any]:
    return list(itertools.accumulate(map(not_negative, weights)))


@seamless()
def cholesky(cov: list[list[Any]], singular: bool) -> list[list[Any]]:
    """The rows of the lower factor. It holds NaN if `cov` is no covariance."""
    factor: list[list[Any]] = []
    for i, row in enumerate(cov):
        factor.append([])
        for j in range(i + 1):
            slack = _SLACK * np.sqrt(row[i] * cov[j][j])
            middle = row[j] if row[j].node is cov[j][i].node else (row[j] + cov[j][i]) / 2
            rest = middle - sum(a * b for a, b in zip(factor[i], factor[j][:j], strict=False))
            if j < i:
                rest = unless_invalid(abs(row[j] - cov[j][i]) <= slack, rest)
                entry, vanishes = rest / factor[j][j], (factor[j][j] == 0) & (abs(rest) <= slack)
            else:
                entry = np.sqrt(unless_invalid(rest > 0, rest))
                vanishes = (rest <= 1e-14 * row[i]) & (rest >= -slack)
            factor[i].append(
                where(vanishes, 0, unless_invalid(np.isfinite(entry), entry)) if singular else entry
            )
    return factor
