"""Log-densities and log-probabilities, for a model's methods.

Each takes the observed value and then the parameters of the sampler of the same name. A missing
observation gives 0, a value outside the support -inf, and invalid parameters NaN. Outside a model
they take arrays, which broadcast, and compute in float64.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from scifuse.smc._evaluate import also_on_arrays
from scifuse.smc._trace import indexing, parameters
from scifuse.smc._trace.graph import Kind, Node, TraceError, reachable, seamless
from scifuse.smc._trace.loops import loop
from scifuse.smc._trace.ufuncs import call, number, seldom, unless_invalid, where
from scifuse.smc._trace.values import Table, Value, elementwise, scalar

__all__ = [
    "beta",
    "binomial",
    "categorical",
    "discretised_normal",
    "euler_multinomial",
    "exponential",
    "gamma",
    "gamma_noise",
    "lognormal",
    "multivariate_normal",
    "negative_binomial",
    "normal",
    "poisson",
    "standard_t",
    "student_t",
    "uniform",
    "vonmises",
]

_INF = math.inf
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def _is_absent(leaf: Node, y: Value) -> Any:
    """Whether an entry of an observation is NaN, for another reason than its index."""
    row, column = map(Value, leaf.args[1:3])
    table = Table(leaf.detail, (0,), (row, None))
    if not leaf.loops <= y.node.loops:  # y sums such entries in a loop
        return loop(table.extent(0), lambda k, found: found | np.isnan(table.at(k)), False)
    return np.isnan(Value(leaf)) & (column >= 0) & (column < table.extent(0))


@seamless()
def _is_missing(y: Value) -> Any:
    """NaN that comes from an observation. NaN from a state or a parameter must fail the filter."""
    graph = y.node.graph
    leaves = [n for n in reachable(y.node) if n.op == "entry" and n.detail in graph.observed]
    absent = [_is_absent(leaf, y) for leaf in sorted(leaves, key=lambda leaf: leaf.order)]
    return np.isnan(y) & functools.reduce(operator.or_, absent, scalar(False))


def _each(density: Callable[..., Any], y: Any, *given: Any) -> Any:
    @seamless()
    def one(y: Value, *own: Value) -> Value:
        return where(_is_missing(y), 0, density(number(y), *map(number, own)))

    return elementwise(one, y, *given)


def _is_never_negative(node: Node) -> bool:
    """As far as its form shows."""
    if node.name in ("*", "/"):
        return all(map(_is_never_negative, node.args))
    if node.name == "where":  # parameters.not_negative
        test, value, otherwise = node.args
        checked = test.name == "<=" and test.args[1] is value and Value(test.args[0]).known == 0
        return checked and math.isnan(Value(otherwise).known or 0)
    return node.name in ("exp", "gamma") or (Value(node).known or 0) > 0


def _note_edges(outside: Node) -> None:
    """A density is continuous but for the ends of its range."""
    if outside.name in ("<", "<=") and outside.graph.for_gradient:
        y, end = outside.args
        infinite = any(math.isinf(Value(arg).known or 0) for arg in (y, end))
        if not infinite and not (Value(end).known == 0 and _is_never_negative(y)):
            outside.graph.note_jump(outside)
    for part in outside.args:
        if part.kind == Kind.TRUTH:
            _note_edges(part)


def _checked(valid: Any, outside: Any, value: Any) -> Any:
    _note_edges(scalar(outside).node)
    return unless_invalid(valid, where(outside, -_INF, value))


def _positive(x: Any) -> Any:
    return (x > 0) & (x < _INF)


def _is_no_count(y: Any) -> Any:
    return (y < 0) | (y > np.floor(y)) | (y == _INF)


def _is_count(n: Any) -> Any:
    return (n >= 0) & (n == np.floor(n)) & (n < _INF)


def _point_mass(y: Any, at: Any) -> Any:
    return where(y == at, _INF, -_INF * abs(y - at))


def _poisson(k: Any, mean: Any, gap: Any) -> Any:
    """For any k >= 0, where gap is k - mean. No term grows with k, as log k! does."""
    peak = call("stirling_error", k) + 0.5 * np.log(k) + _LOG_ROOT_TWO_PI
    return -(where(k == 0, 0, peak) + (0 if gap is None else call("deviance", k, mean, gap)))


def _binomial(k: Any, rest: Any, p: Any, q: Any) -> Any:
    n = k + rest
    gap = where(p > 0.5, call("fma", n, q, -rest), call("fma", -n, p, k))
    return _poisson(k, n * p, gap) + _poisson(rest, n * q, -gap) - _poisson(n, n, None)


def _normal(y: Any, loc: Any, scale: Any) -> Any:
    if (log_scale := parameters.exponent_of(scale)) is not None:
        z = (y - loc) * np.exp(-log_scale)
        return call("fma", -0.5 * z, z, -_LOG_ROOT_TWO_PI - log_scale)
    peak = -_LOG_ROOT_TWO_PI - np.log(scale)
    if scale.node.varying:
        z = (y - loc) / scale
        value = call("fma", -0.5 * z, z, peak)
    else:
        root = (y - loc) * (math.sqrt(0.5) / scale)
        value = call("fma", -root, root, peak)
    return where(seldom(scale == 0), _point_mass(y, loc), value)


def _gamma(y: Any, shape: Any, scale: Any) -> Any:
    inside = _poisson(shape, y / scale, shape - y / scale) + np.log(shape) - np.log(y)
    at_zero = where(shape == 1, -np.log(scale), (1 - shape) * _INF)
    return _checked(
        _positive(shape) & _positive(scale), (y < 0) | (y == _INF), where(y == 0, at_zero, inside)
    )


def _student_t(y: Any, df: Any, loc: Any, scale: Any) -> Any:
    half, z = df / 2, abs(y - loc) / scale
    errors = call("stirling_error", half + 0.5) - call("stirling_error", half)
    peak = errors + half * np.log1p(1 / df) - 0.5
    # The square of a far outlier would overflow.
    spread = where(z > 1e15, 2 * np.log(z) - np.log(df), np.log1p(z * z / df))
    value = where(df == _INF, -0.5 * z * z, peak - (half + 0.5) * spread)
    return unless_invalid((df > 0) & (scale > 0), value - (_LOG_ROOT_TWO_PI + np.log(scale)))


@also_on_arrays()
def uniform(y: Any, low: Any = 0.0, high: Any = 1.0) -> Any:
    def density(y: Any, low: Any, high: Any) -> Any:
        return _checked((high > low) & ~np.isnan(y), (y < low) | (y > high), -np.log(high - low))

    return _each(density, y, low, high)


@also_on_arrays()
def normal(y: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    return _each(_normal, y, loc, scale)


@also_on_arrays()
def lognormal(y: Any, mean: Any = 0.0, sigma: Any = 1.0) -> Any:
    def density(y: Any, mean: Any, sigma: Any) -> Any:
        return _checked(sigma >= 0, y <= 0, _normal(np.log(y), mean, sigma) - np.log(y))

    return _each(density, y, mean, sigma)


@also_on_arrays()
def discretised_normal(y: Any, loc: Any, scale: Any, *, low: Any = -_INF) -> Any:
    """Of a normal variate that is rounded to a whole number, and raised to `low`."""

    def density(y: Any, loc: Any, scale: Any, low: Any) -> Any:
        width, z = 1 / scale, abs(y - loc) / scale
        # Both ends are taken in the lower tail, where the distribution function keeps its digits.
        near = call("log_ndtr", where(y == low, y - loc + 0.5, 0.5 - abs(y - loc)) / scale)
        drop = np.fmin(
            call("log_ndtr", (-0.5 - abs(y - loc)) / scale) - near, where(z > 1, -width * z, 0)
        )
        wide = where((y == low) | (near == -_INF), near, near + np.log(-np.expm1(drop)))
        # In a narrow cell they would still cancel, so the density is expanded about its middle.
        hermite = [1, width * z]
        for n in range(1, 10):
            hermite.append(width * (z * hermite[n] - n * width * hermite[n - 1]))
        terms = sum(hermite[n] * (0.5**n / math.factorial(n + 1)) for n in range(2, 11, 2))
        narrow = np.log1p(terms) + _normal(y, loc, scale)
        value = where((y != low) & (width * np.maximum(z, 1) < 0.25), narrow, wide)
        return _checked(scale >= 0, (y < low) | (y > np.floor(y)) | np.isinf(y), value)

    return _each(density, y, loc, scale, low)


@also_on_arrays(y=1, mean=1, cov=2)
def multivariate_normal(y: Any, mean: Any, cov: Any) -> Any:
    """The marginal density of the components that are observed."""
    values, centre = parameters.vector("y", y), parameters.vector("mean", mean)
    if len(values) != len(centre):
        raise TraceError(f"y has {len(values)} components, but mean has {len(centre)}")
    missing = [_is_missing(value) for value in values]
    known = [
        [where(missing[i] | missing[j], float(i == j), entry) for j, entry in enumerate(row)]
        for i, row in enumerate(parameters.square("cov", cov, len(values)))
    ]
    z: list[Any] = []
    peak = 0.0
    for k, row in enumerate(parameters.cholesky(known, singular=False)):
        residual = where(missing[k], 0, values[k] - centre[k])
        z.append((residual - sum(a * b for a, b in zip(row, z, strict=False))) * (1 / row[k]))
        peak = peak - where(missing[k], 0, _LOG_ROOT_TWO_PI + np.log(row[k]))
    return peak - 0.5 * sum(each * each for each in z)


@also_on_arrays()
def vonmises(y: Any, mu: Any, kappa: Any) -> Any:
    def density(y: Any, mu: Any, kappa: Any) -> Any:
        peak = unless_invalid(kappa >= 0, -np.log(2 * math.pi * call("i0e", kappa)))
        return peak - 2 * kappa * np.sin((y - mu) / 2) ** 2

    return _each(density, y, mu, kappa)


@also_on_arrays()
def exponential(y: Any, scale: Any = 1.0) -> Any:
    return _each(lambda y, s: _checked(s > 0, y < 0, -np.log(s) - y / s), y, scale)


@also_on_arrays()
def gamma(y: Any, shape: Any, *unnamed: Any, scale: Any = None, rate: Any = None) -> Any:
    return _each(_gamma, y, shape, parameters.gamma_scale(unnamed, scale, rate))


@also_on_arrays()
def gamma_noise(y: Any, sigma: Any, dt: Any) -> Any:
    def density(y: Any, sigma: Any, dt: Any) -> Any:
        variance = parameters.not_negative(sigma) ** 2
        return where(
            (variance == 0) & (dt >= 0), _point_mass(y, dt), _gamma(y, dt / variance, variance)
        )

    return _each(density, y, sigma, dt)


@also_on_arrays()
def beta(y: Any, a: Any, b: Any) -> Any:
    def density(y: Any, a: Any, b: Any) -> Any:
        inside = _binomial(a, b, y, 1 - y) + np.log(a * (b / (a + b))) - np.log(y * (1 - y))
        own, other = where(y == 0, a, b), where(y == 0, b, a)
        at_edge = where(own == 1, np.log(other), (1 - own) * _INF)
        value = where((y == 0) | (y == 1), at_edge, inside)
        return _checked(_positive(a) & _positive(b), (y < 0) | (y > 1), value)

    return _each(density, y, a, b)


@also_on_arrays()
def standard_t(y: Any, df: Any) -> Any:
    return _each(_student_t, y, df, 0.0, 1.0)


@also_on_arrays()
def student_t(y: Any, df: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    return _each(_student_t, y, df, loc, scale)


@also_on_arrays()
def poisson(y: Any, lam: Any = 1.0) -> Any:
    return _each(
        lambda y, lam: _checked(lam >= 0, _is_no_count(y), _poisson(y, lam, y - lam)), y, lam
    )


@also_on_arrays()
def binomial(y: Any, n: Any, p: Any) -> Any:
    def density(y: Any, n: Any, p: Any) -> Any:
        valid = _is_count(n) & (p >= 0) & (p <= 1)
        return _checked(valid, _is_no_count(y) | (y > n), _binomial(y, n - y, p, 1 - p))

    return _each(density, y, n, p)


@also_on_arrays()
def negative_binomial(y: Any, n: Any, *unnamed: Any, p: Any = None, mean: Any = None) -> Any:
    def density(y: Any, n: Any, p: Any, q: Any) -> Any:
        value = _binomial(n, y, p, q) - np.log1p(y / n)
        return _checked(_positive(n) & (p > 0) & (q >= 0), _is_no_count(y), value)

    return _each(density, y, n, *parameters.chances(unnamed, n, p, mean))


@also_on_arrays(p=1)
def categorical(y: Any, p: Any) -> Any:
    weights = parameters.vector("p", p)
    total = parameters.running_sums(weights)[-1]

    def density(y: Any) -> Any:
        share = indexing.lookup(weights, y, outside=0) / total
        return _checked(_positive(total), _is_no_count(y), np.log(share))

    return _each(density, y)


@also_on_arrays(y=1, rates=1)
@seamless()
def euler_multinomial(y: Any, n: Any, rates: Any, dt: Any) -> Any:
    """A route whose count is missing is pooled with staying."""
    counts, own, n = parameters.vector("y", y), parameters.vector("rates", rates), number(n)
    if len(counts) != len(own):
        raise TraceError(f"y has {len(counts)} components, but rates has {len(own)}")
    total = parameters.running_sums(own)[-1]
    hazard = total * parameters.not_negative(dt)
    per_rate = where(total == 0, 0, -np.expm1(-hazard) / total)
    value, rest, staying, gaps, outside = (
        -_poisson(n, n, None),
        n,
        np.exp(-hazard),
        0,
        scalar(False),
    )
    for count, rate in zip(counts, own, strict=True):
        missing = _is_missing(count)
        k, p = where(missing, 0, count), where(missing, 0, rate * per_rate)
        gap = call("fma", -n, p, k)
        value, outside = value + _poisson(k, n * p, gap), outside | _is_no_count(k)
        rest, staying, gaps = rest - k, staying + (rate * per_rate - p), gaps + gap
    value += _poisson(rest, n * staying, where(staying > 0.5, -gaps, rest - n * staying))
    return _checked(_is_count(n) & (hazard >= 0), outside | (rest < 0), value)
