"""The `rng` of a model's methods. The samplers that reject are in smc/samplers.h."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from scifuse import _core
from scifuse.smc._trace import parameters
from scifuse.smc._trace.graph import Kind, TraceError, active, seamless
from scifuse.smc._trace.ufuncs import as_kind, call, number, unless_invalid, where
from scifuse.smc._trace.values import Value, broadcast_element, from_elements, scalar, traced


def _draw(op: str, *args: Any, kind: Kind = Kind.REAL) -> Any:
    return Value(active().draw(op, kind, *[number(arg).node for arg in args]))


def _each(sample: Callable[..., Any], size: Any, *given: Any) -> Any:
    """A draw for each element of the broadcast parameters, or of `size`."""
    values = [traced(value) for value in given]
    shape = np.broadcast_shapes(*(value.shape for value in values))
    if size is not None:
        wanted = tuple(map(operator.index, size if isinstance(size, tuple | list) else [size]))
        if np.broadcast_shapes(shape, wanted) != wanted:
            raise ValueError(f"size is {size}, but the parameters have shape {shape}")
        shape = wanted
    if math.prod(shape) > _core.MAX_COMPONENTS:
        raise TraceError(
            f"a draw has shape {shape}; expected at most {_core.MAX_COMPONENTS} values"
        )
    rows = ([broadcast_element(value, index) for value in values] for index in np.ndindex(shape))
    return from_elements(shape, [seamless()(sample)(*row) for row in rows])


def _normal(loc: Any, scale: Any) -> Any:
    return call("fma", parameters.not_negative(scale), _draw("normal"), loc)


def _gamma(shape: Any, scale: Any) -> Any:
    return _draw("gamma", shape) * parameters.not_negative(scale)


def _chosen(index: Any, weights: list[Any]) -> Any:
    if index.node.varying:
        active().choices[index.node] = [number(weight).node for weight in weights]
    return index


def _binomial(n: Any, p: Any) -> Any:
    if scalar(n).known != 1:
        return _draw("binomial", n, p, kind=Kind.COUNT)
    return unless_invalid((p >= 0) & (p <= 1), _chosen(_draw("uniform") < p, [p]))


class Rng:
    """Names and arguments are those of `numpy.random.Generator`. Invalid parameters give NaN."""

    def random(self, size: Any = None) -> Any:
        return _each(lambda: _draw("uniform"), size)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        def sample(low: Any, high: Any) -> Any:
            return call("fma", parameters.not_negative(high - low), _draw("uniform"), low)

        return _each(sample, size, low, high)

    def standard_normal(self, size: Any = None) -> Any:
        return _each(lambda: _draw("normal"), size)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return _each(_normal, size, loc, scale)

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        return np.exp(self.normal(mean, sigma, size))

    def discretised_normal(
        self, loc: Any, scale: Any, size: Any = None, *, low: Any = -math.inf
    ) -> Any:
        """A normal draw, rounded to a whole number, and raised to `low`."""

        @seamless(False)
        def sample(loc: Any, scale: Any, low: Any) -> Any:
            return as_kind(np.maximum(np.rint(_normal(loc, scale)), low), Kind.COUNT)

        return _each(sample, size, loc, scale, low)

    def multivariate_normal(self, mean: Any, cov: Any) -> Any:
        """`cov` may be singular."""
        centre = parameters.vector("mean", mean)
        factor = parameters.cholesky(parameters.square("cov", cov, len(centre)), singular=True)
        z = [_draw("normal") for _ in centre]
        return traced(
            [sum(map(operator.mul, row, z), m) for m, row in zip(centre, factor, strict=True)]
        )

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        return _each(lambda s: -np.log(_draw("uniform")) * parameters.not_negative(s), size, scale)

    def standard_exponential(self, size: Any = None) -> Any:
        return self.exponential(size=size)

    def gamma(
        self, shape: Any, *unnamed: Any, scale: Any = None, rate: Any = None, size: Any = None
    ) -> Any:
        return _each(_gamma, size, shape, parameters.gamma_scale(unnamed, scale, rate))

    def standard_gamma(self, shape: Any, size: Any = None) -> Any:
        return self.gamma(shape, size=size)

    def gamma_noise(self, sigma: Any, dt: Any, size: Any = None) -> Any:
        """An increment of a gamma process: its mean is dt, and its variance sigma^2 dt."""

        def sample(sigma: Any, dt: Any) -> Any:
            variance, dt = parameters.not_negative(sigma) ** 2, parameters.not_negative(dt)
            return where(variance == 0, dt, _gamma(dt / variance, variance))

        return _each(sample, size, sigma, dt)

    def beta(self, a: Any, b: Any, size: Any = None) -> Any:
        def sample(a: Any, b: Any) -> Any:
            odds = np.exp(_draw("log_of_gamma", b) - _draw("log_of_gamma", a))
            return unless_invalid((a > 0) & (b > 0), 1 / (1 + odds))

        return _each(sample, size, a, b)

    def standard_t(self, df: Any, size: Any = None) -> Any:
        def sample(df: Any) -> Any:
            scale = np.exp(0.5 * (np.log(df / 2) - _draw("log_of_gamma", df / 2)))
            return _draw("normal") * where(df == math.inf, 1, scale)

        return _each(sample, size, df)

    def student_t(self, df: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        def sample(df: Any, loc: Any, scale: Any) -> Any:
            return loc + parameters.not_negative(scale) * self.standard_t(df)

        return _each(sample, size, df, loc, scale)

    def vonmises(self, mu: Any, kappa: Any, size: Any = None) -> Any:
        return _each(
            lambda mu, kappa: parameters.wrap(mu + _draw("von_mises", kappa)), size, mu, kappa
        )

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        return _each(lambda lam: _draw("poisson", lam, kind=Kind.COUNT), size, lam)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        return _each(_binomial, size, n, p)

    def negative_binomial(
        self, n: Any, *unnamed: Any, p: Any = None, mean: Any = None, size: Any = None
    ) -> Any:
        """The failures before success n. Its variance is mean + mean^2 / n."""

        def sample(n: Any, p: Any, q: Any) -> Any:
            return self.poisson(_gamma(unless_invalid((n > 0) & (p > 0), n), q / p))

        return _each(sample, size, n, *parameters.chances(unnamed, n, p, mean))

    def categorical(self, p: Any, size: Any = None) -> Any:
        """An index into `p`, which need not add up to 1."""
        weights = parameters.vector("p", p)
        sums = parameters.running_sums(weights)

        def sample() -> Any:
            point = _draw("uniform") * sums[-1]
            index = sum(number((point >= below) & (below < sums[-1])) for below in sums[:-1])
            valid = (sums[-1] > 0) & (sums[-1] < math.inf)
            return unless_invalid(valid, _chosen(as_kind(scalar(index), Kind.CHOICE), weights))

        return _each(sample, size)

    @seamless()
    def euler_multinomial(self, n: Any, rates: Any, dt: Any) -> Any:
        """How many of `n` individuals leave by each route within `dt`, at these competing rates."""
        own = parameters.vector("rates", rates)
        later = parameters.running_sums(own[::-1])[::-1]
        left = _binomial(n, -np.expm1(-later[0] * parameters.not_negative(dt)))
        counts = []
        for rate, total in zip(own[:-1], later, strict=False):
            counts.append(_binomial(left, where(total == 0, 0, rate / total)))
            left = left - counts[-1]
        return traced([*counts, left])

    def __getattr__(self, name: str) -> Any:
        known = ", ".join(own for own in vars(Rng) if not own.startswith("_"))
        raise TraceError(f"rng.{name} cannot be traced; rng has {known}")
