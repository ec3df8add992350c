"""The built-in model as an `@smc.model`, for what only the tracer provides."""

import functools
import math
from typing import Any

import numpy as np

from scifuse.smc import logpdf
from scifuse.smc._linear_gaussian import COVARIANCES, NAMES, RANKS, LinearGaussian
from scifuse.smc._model import Matrix, Vector, model
from scifuse.smc._trace.parameters import LARGEST_COVARIANCE
from scifuse.smc._trace.values import Shape


@functools.cache
def _class_of(shapes: tuple[tuple[str, Shape], ...], varying: frozenset[str], before: bool) -> Any:
    """A parameter that varies is a matrix with a row for each time."""
    own = dict(shapes)

    def at(self: Any, name: str, t: Any) -> Any:
        if name not in own:
            return 0.0
        array = getattr(self, name)
        array = array[t].reshape(own[name]) if name in varying else array
        if name not in COVARIANCES:
            return array
        rows = range(len(array))
        return [[array[max(i, j), min(i, j)] for j in rows] for i in rows]

    def initial(self: Any, rng: Any) -> Any:
        return rng.multivariate_normal(self.initial_mean, at(self, "initial_cov", 0))

    def moved(self: Any, x: Any, t: Any, rng: Any, u: Any) -> Any:
        mean = at(self, "A", t) @ x + at(self, "state_offset", t)
        pushed = mean if u is None else mean + at(self, "B", t) @ np.ravel(u)
        return rng.multivariate_normal(pushed, at(self, "Q", t))

    def log_likelihood(self: Any, y: Any, x: Any, t: Any) -> Any:
        mean = at(self, "C", t) @ x + at(self, "observation_offset", t)
        return logpdf.multivariate_normal(y, mean, at(self, "R", t))

    members = {
        "__annotations__": {n: Matrix if n in varying or RANKS[n] == 2 else Vector for n in own},
        "starts_before_data": before,
        "initial": initial,
        "transition": moved if "B" in own else lambda self, x, t, rng: moved(self, x, t, rng, None),
        "log_likelihood": log_likelihood,
    }
    return model(type("LinearGaussian", (), members))


def as_traced(given: LinearGaussian) -> Any:
    """It reads only the lower triangle of each covariance."""
    arrays = {name: a for name, a in zip(NAMES, given._arrays, strict=True) if a is not None}
    shapes = tuple((name, tuple(array.shape[-RANKS[name] :])) for name, array in arrays.items())
    if (rows := max(given.C.shape[-2:])) > LARGEST_COVARIANCE:
        raise NotImplementedError(
            f"LinearGaussian has {rows} state or observed components; its gradient and smc.if2 "
            f"take at most {LARGEST_COVARIANCE}"
        )
    for name in set(given.time_varying):
        shape, rank = arrays[name].shape, RANKS[name]
        arrays[name] = arrays[name].reshape((*shape[:-rank], math.prod(shape[-rank:])))
    return _class_of(shapes, frozenset(given.time_varying), given.starts_before_data)(**arrays)
