"""Well-known models, written with the public API. Noise is given as standard deviations."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from scifuse import smc


@smc.model
class StochasticVolatility:
    """Returns whose log-variance is a stationary autoregression about `mu`."""

    mu: float = -1.02
    rho: float = 0.9702
    sigma: float = 0.178

    def initial(self, rng: Any) -> Any:
        return rng.normal(self.mu, self.sigma / np.sqrt(1 - self.rho**2))

    def transition(self, x: Any, t: Any, rng: Any) -> Any:
        return rng.normal(self.mu + self.rho * (x - self.mu), self.sigma)

    def log_likelihood(self, y: Any, x: Any, t: Any) -> Any:
        return smc.logpdf.normal(y, 0.0, np.exp(x / 2))

    def observe(self, x: Any, t: Any, rng: Any) -> Any:
        return rng.normal(0.0, np.exp(x / 2))


@smc.model
class Growth:
    """The benchmark of Gordon, Salmond and Smith (1993). Its first observation is of x_1."""

    initial_noise: float = 5**0.5
    process_noise: float = 10**0.5
    obs_noise: float = 1.0
    starts_before_data: ClassVar[bool] = True

    def initial(self, rng: Any) -> Any:
        return rng.normal(0.0, self.initial_noise)

    def transition(self, x: Any, t: Any, rng: Any) -> Any:
        drift = x / 2 + 25 * x / (1 + x**2) + 8 * np.cos(1.2 * (t + 1))
        return rng.normal(drift, self.process_noise)

    def log_likelihood(self, y: Any, x: Any, t: Any) -> Any:
        return smc.logpdf.normal(y, 0.05 * x**2, self.obs_noise)

    def observe(self, x: Any, t: Any, rng: Any) -> Any:
        return rng.normal(0.05 * x**2, self.obs_noise)


class Target(NamedTuple):
    px: Any
    py: Any
    vx: Any
    vy: Any


@smc.model
class BearingsOnly:
    """A target in the plane, of which an observer at the origin sees only the direction."""

    initial_mean: smc.Vector = (-10.0, 2.5, 0.05, -0.1)
    initial_noise: smc.Vector = (1.0, 0.5, 0.03, 0.03)
    acceleration: float = 0.01
    obs_noise: float = 0.03
    starts_before_data: ClassVar[bool] = True

    def initial(self, rng: Any) -> Target:
        return Target(*rng.normal(self.initial_mean, self.initial_noise))

    def transition(self, x: Target, t: Any, rng: Any) -> Target:
        ax, ay = rng.normal(0.0, self.acceleration), rng.normal(0.0, self.acceleration)
        return Target(x.px + x.vx + ax / 2, x.py + x.vy + ay / 2, x.vx + ax, x.vy + ay)

    def log_likelihood(self, y: Any, x: Target, t: Any) -> Any:
        return smc.logpdf.normal(smc.wrap(y - np.arctan2(x.py, x.px)), 0.0, self.obs_noise)

    def observe(self, x: Target, t: Any, rng: Any) -> Any:
        return smc.wrap(rng.normal(np.arctan2(x.py, x.px), self.obs_noise))


class Epidemic(NamedTuple):
    susceptible: Any
    infected: Any
    recovered: Any
    cases: Any  # new infections since the last observation


@smc.model
class SIR:
    """A closed epidemic, whose new cases are reported with negative binomial noise.

    Rates are for the time between two observations, which takes `substeps` Euler steps.
    """

    beta: float
    gamma: float
    population: int
    infected: int = 1
    reporting: float = 1.0
    dispersion: float = 10.0
    substeps: int = 7
    starts_before_data: ClassVar[bool] = True

    def initial(self, rng: Any) -> Epidemic:
        return Epidemic(self.population - self.infected, self.infected, 0, 0)

    def transition(self, x: Epidemic, t: Any, rng: Any) -> Epidemic:
        dt = 1 / self.substeps

        def substep(_: Any, now: Epidemic) -> Epidemic:
            pressure = self.beta * dt / self.population * now.infected
            infections = rng.binomial(now.susceptible, -np.expm1(-pressure))
            recoveries = rng.binomial(now.infected, -np.expm1(-self.gamma * dt))
            return Epidemic(
                now.susceptible - infections,
                now.infected + infections - recoveries,
                now.recovered + recoveries,
                now.cases + infections,
            )

        moved: Epidemic = smc.loop(self.substeps, substep, x._replace(cases=0))
        return moved

    def log_likelihood(self, y: Any, x: Epidemic, t: Any) -> Any:
        return smc.logpdf.negative_binomial(y, self.dispersion, mean=self.reporting * x.cases)

    def observe(self, x: Epidemic, t: Any, rng: Any) -> Any:
        return rng.negative_binomial(self.dispersion, mean=self.reporting * x.cases)
