"""The series with the `particles` package, whose own linear-Gaussian model is slower than this."""

import dataclasses
import math
from typing import Any

import numpy as np
import particles
from particles import distributions, mcmc

from scifuse.bench.plain_models import Plain
from scifuse.bench.timing import Candidate


@dataclasses.dataclass
class _Bootstrap(particles.FeynmanKac):  # type: ignore[misc]
    y: Any
    A: Any
    C: Any
    q: float
    r: float

    def __post_init__(self) -> None:
        self.T = len(self.y)
        self.rng = np.random.default_rng(0)

    def M0(self, count: int) -> Any:
        return self.rng.standard_normal((count, len(self.A)))

    def M(self, t: int, x: Any) -> Any:
        return x @ self.A.T + self.q * self.rng.standard_normal(x.shape)

    def logG(self, t: int, previous: Any, x: Any) -> Any:
        residual = self.y[t] - x @ self.C.T
        return np.einsum("po,po->p", residual, residual) * (-0.5 / self.r**2)


def series(tensors: list[Any], q: float, r: float, count: int) -> Candidate:
    y, A, C = (tensor.double().numpy() for tensor in tensors)

    def run() -> None:
        for own in y:
            particles.SMC(_Bootstrap(own, A, C, q, r), count, ESSrmin=1, collect="off").run()

    return Candidate(run, y.shape[1])


class _Own(particles.FeynmanKac):  # type: ignore[misc]
    def __init__(self, model: Plain, y: Any) -> None:
        self.model, self.y, self.T, self.rng = model, y, len(y), np.random.default_rng(0)

    def M0(self, count: int) -> Any:
        return self.M(0, self.model.start(np, self.rng.standard_normal((count, *self.model.state))))

    def M(self, t: int, x: Any) -> Any:
        return self.model.move(np, x, self.rng.standard_normal((len(x), *self.model.noise)), t)

    def logG(self, t: int, previous: Any, x: Any) -> Any:
        return self.model.weigh(np, x, self.y[t])


def own_series(model: Plain, y: Any, count: int) -> Candidate:
    series = y.double().numpy()

    def run() -> None:
        for own in series:
            particles.SMC(_Own(model, own), count, ESSrmin=1, collect="off").run()

    return Candidate(run, y.shape[1])


class _LocalLevel(particles.FeynmanKac):  # type: ignore[misc]
    def __init__(self, ssm: dict[str, float], data: Any) -> None:
        self.level, self.noise, self.y, self.T = ssm["level"], ssm["noise"], data, len(data)
        self.rng = np.random.default_rng(np.random.randint(2**63))

    def M0(self, count: int) -> Any:
        return self.rng.normal(1000, 100_000**0.5, count)

    def M(self, t: int, x: Any) -> Any:
        return x + math.exp(self.level) * self.rng.standard_normal(len(x))

    def logG(self, t: int, previous: Any, x: Any) -> Any:
        return (self.y[t] - x) ** 2 * (-0.5 * math.exp(-2 * self.noise)) - self.noise


class _Prior(distributions.StructDist):  # type: ignore[misc]
    def logpdf(self, theta: Any) -> float:
        """Its sampler stores the result in a scalar, which NumPy no longer does for an array."""
        return float(np.ravel(super().logpdf(theta))[0])


def pmmh(y: Any, centre: list[float], spread: float, count: int, length: int) -> list[Any]:
    """An adaptive chain of the logarithms of the local level's scales, under normal priors."""
    np.random.seed(0)
    own = dict(zip(("level", "noise"), centre, strict=True))
    prior = _Prior({name: distributions.Normal(mean, spread) for name, mean in own.items()})
    first = prior.rvs(1)
    first[0] = tuple(own[name] for name in first.dtype.names)
    sampler = mcmc.PMMH(
        length, ssm_cls=dict, prior=prior, data=y, fk_cls=_LocalLevel, Nx=count, theta0=first
    )
    sampler.run()
    return [sampler.chain.theta[name] for name in own]
