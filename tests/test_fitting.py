"""PMMH finds the exact posterior, and IF2 the exact maximum."""

import functools
import pickle

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from statsmodels.datasets import nile

from scifuse import smc

NILE = nile.load().data["volume"].to_numpy()


def kalman(y, level, noise, mean=1000.0, variance=1e5):
    """The local level's log-likelihood."""
    total = 0
    for value in y:
        spread = variance + noise
        total = total + stats.norm.logpdf(value, mean, np.sqrt(spread))
        mean, variance = (
            mean + variance / spread * (value - mean),
            variance * noise / spread + level,
        )
    return total


def assert_moments(draws, mean, deviation):
    """The chains are independent, so their spread gives the error."""
    for found, exact in ((draws.mean(1), mean), (((draws - mean) ** 2).mean(1), deviation**2)):
        error = found.std(0) / len(found) ** 0.5
        assert (abs(found.mean(0) - exact) < 4.5 * error).all()
    assert (draws.mean(1).std(0) < 0.5 * deviation).all()  # they mix


def built_in(**fields):
    given = {"Q": 300.0, "R": 40_000.0} | fields
    return smc.LinearGaussian(A=1, C=1, initial_mean=1000, initial_cov=1e5, **given)


PRIORS = {"Q": stats.lognorm(1.5, scale=1000), "R": stats.uniform(2000, 60_000)}


def test_the_niles_posterior(device):
    level, noise = np.meshgrid(np.geomspace(5, 5e4, 150), np.linspace(2001, 5e4, 150))
    weights = np.exp(kalman(NILE, level, noise) + 640) * PRIORS["Q"].pdf(level) * level
    fit = smc.pmmh(
        built_in(),
        NILE,
        priors=PRIORS,
        num_particles=160,
        num_chains=32,
        num_warmup=200,
        num_draws=500,
        key=0,
        device=device,
        dtype="float32",
    )
    assert fit.posterior["Q"].shape == (32, 500, 1, 1)
    assert 0.08 < fit.sample_stats["accepted"].mean() < 0.3
    for draws, grid in ((np.log(fit.posterior["Q"]), np.log(level)), (fit.posterior["R"], noise)):
        mean = np.average(grid, weights=weights)
        assert_moments(
            draws[..., 0, 0], mean, np.average((grid - mean) ** 2, weights=weights) ** 0.5
        )


@smc.model
class Conjugate:
    """Its likelihood is exact. Each series has a rate of its own, and they share the chances."""

    rate: float
    chances: smc.Vector
    limit: float = 0.0

    def initial(self):
        return 0.0

    def transition(self, x):
        return x

    def log_likelihood(self, y):
        broken = np.where(self.limit > 1, np.nan, np.where(self.limit < -1, -np.inf, 0))
        return (
            smc.logpdf.poisson(y[0], self.rate)
            + smc.logpdf.categorical(y[1], self.chances)
            + broken
        )


PANEL = np.array([[[3, 0], [5, 0], [4, 2]], [[0, 0], [1, 1], [0, 0]]])
CONJUGATE = Conjugate(rate=[1, 1], chances=[0.2, 0.3, 0.5])


def test_a_panel_a_simplex_and_failing_filters(device):
    priors = {
        "rate": stats.gamma(2),
        "chances": stats.dirichlet([1, 2, 3]),
        "limit": lambda x: -(x**2) / 2,
    }
    fit = smc.pmmh(
        CONJUGATE,
        torch.tensor(PANEL, device=device),
        priors=priors,
        num_particles=1,
        num_chains=64,
        num_warmup=300,
        num_draws=1200,
        key=0,
    )
    rates, chances = stats.gamma([14, 3], scale=1 / 4), stats.dirichlet([5, 3, 4])
    assert_moments(fit.posterior["rate"], rates.mean(), rates.std())
    assert_moments(fit.posterior["chances"], chances.mean(), chances.var() ** 0.5)
    assert_moments(fit.posterior["limit"], 0, stats.truncnorm(-1, 1).std())
    assert abs(fit.posterior["limit"]).max() <= 1


@pytest.mark.parametrize("stop", [30, 70])
def test_an_interrupted_run_goes_on_as_one(stop):
    calls = iter(range(10_000))

    def impatient(value):
        if next(calls) == stop:
            raise KeyboardInterrupt
        return PRIORS["Q"].logpdf(value)

    options = {"num_particles": 50, "num_draws": 40, "transforms": {"Q": "log"}}
    first = {"num_chains": 5, "num_warmup": 50, "key": 3}
    whole = smc.pmmh(built_in(), NILE[:20], priors=PRIORS, **options, **first)
    with pytest.warns(UserWarning, match="start="):
        part = smc.pmmh(built_in(), NILE[:20], priors=PRIORS | {"Q": impatient}, **options, **first)
    assert part.interrupted
    assert part.posterior["Q"].shape[:2] == (5, max(stop - 51, 0))
    rest = smc.pmmh(
        built_in(), NILE[:20], priors=PRIORS, start=pickle.loads(pickle.dumps(part)), **options
    )
    assert not rest.interrupted
    np.testing.assert_equal(
        (rest.posterior, rest.sample_stats), (whole.posterior, whole.sample_stats)
    )
    with pytest.raises(ValueError, match="num_chains is 6, but start has 5"):
        smc.pmmh(built_in(), NILE[:20], priors=PRIORS, start=part, num_chains=6, **options)
    with pytest.raises(ValueError, match="checksum of the observations"):
        smc.pmmh(built_in(), NILE[:21], priors=PRIORS, start=part, **options)
    for other in (built_in(state_offset=1), built_in(starts_before_data=True)):
        with pytest.raises(ValueError, match="checksum of the fixed parameters"):
            smc.pmmh(other, NILE[:20], priors=PRIORS, start=part, **options)
    with pytest.raises(ValueError, match="priors differs"):
        smc.pmmh(built_in(), NILE[:20], priors=PRIORS | {"Q": stats.expon()}, start=part, **options)


def test_a_negative_variance_is_rejected():
    options = {"num_particles": 5, "num_warmup": 100, "num_draws": 400, "key": 0}
    priors = {"Q": lambda q: -q, "R": lambda r: -r}
    fit = smc.pmmh(built_in(Q=1.0, R=1.0), [np.nan], priors=priors, **options)
    for draws in fit.posterior.values():
        assert draws.min() > 0
        assert abs(draws.mean() - 1) < 0.2


def test_if2_refuses_several_starts_for_one_series():
    with pytest.raises(ValueError, match="would count several times"):
        smc.if2(built_in(Q=np.ones((4, 1, 1))), NILE, step_sizes={"Q": 0.1}, num_particles=5)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (built_in(), {"priors": {"S": stats.norm()}}, "'S' cannot be fitted"),
        (built_in(), {"priors": {}}, "no parameter"),
        (built_in(R=1.0), {"priors": PRIORS}, "R starts at"),
        (built_in(), {"priors": PRIORS, "transforms": {"Q": "sqrt"}}, "transform of Q"),
        (built_in(), {"priors": PRIORS, "transforms": {"A": "log"}}, "has no prior"),
        (built_in(), {"priors": {"Q": lambda x: 0.0}}, "keep their first axis"),
        (built_in(), {"priors": {"Q": stats.uniform()}, "transforms": {"Q": None}}, "no density"),
        (built_in(), {"priors": PRIORS, "num_chains": 0}, "num_chains"),
        (built_in(Q=np.ones((4, 1, 1))), {"priors": PRIORS}, "would count several times"),
        (built_in(), {"priors": {"A": stats.norm([0, 1, 2])}}, "no more numbers"),
    ],
)
def test_bad_calls(model, options, message):
    with pytest.raises(ValueError, match=message):
        smc.pmmh(model, NILE, num_particles=5, **options)


@smc.model
class Level:
    level: float
    noise: float
    first: float

    @functools.cached_property
    def step(self):
        return np.sqrt(self.level)

    def initial(self, rng):
        return rng.normal(self.first, 10) + 0 * self.step

    def transition(self, x, rng):
        return rng.normal(x, self.step)

    def log_likelihood(self, y, x):
        return smc.logpdf.normal(y, x, np.sqrt(self.noise))


def test_if2_finds_the_niles_maximum(device):
    def exact(level, noise, first):
        return kalman(NILE, level, noise, first, 100)

    best = -optimize.minimize(lambda z: -exact(*np.exp(z)), [7, 9, 7], method="Nelder-Mead").fun
    model = Level(level=20_000, noise=2000, first=600)
    fit = smc.if2(
        model,
        NILE,
        step_sizes={"level": 0.05, "noise": 0.03, "first": 60},
        transforms={"level": "log", "noise": "log"},
        initial_values=["first"],
        num_particles=4000,
        num_searches=4,
        cooling=0.2,
        key=0,
        device=device,
    )
    assert exact(20_000, 2000, 600) < best - 10
    assert (exact(**fit.estimates) > best - 0.15).all()
    assert (fit.trace["level"].shape, fit.log_likelihood.shape) == ((4, 101), (4, 100))
    np.testing.assert_array_equal(fit.model.first, fit.estimates["first"])


def test_initial_values_step_only_at_the_start():
    """With nothing observed, the mean of the particles is itself a random walk."""
    sizes = {"level": 1, "first": 1}
    fit = smc.if2(
        Level(level=1, noise=1, first=0),
        np.full(100, np.nan),
        step_sizes=sizes,
        transforms={"level": "log"},
        initial_values="first",
        num_particles=1,
        num_searches=2000,
        num_iterations=1,
        key=0,
    )
    assert fit.estimates["first"].var() == pytest.approx(1, rel=0.15)
    assert np.log(fit.estimates["level"]).var() == pytest.approx(100, rel=0.15)


def test_if2_with_the_built_in_model(device):
    best = -optimize.minimize(lambda z: -kalman(NILE, *np.exp(z)), [7, 9], method="Nelder-Mead").fun
    fit = smc.if2(
        built_in(),
        NILE,
        step_sizes={"Q": 0.05, "R": 0.03},
        transforms={"Q": "log", "R": "log"},
        num_particles=4000,
        num_searches=2,
        cooling=0.2,
        key=0,
        device=device,
    )
    assert isinstance(fit.model, smc.LinearGaussian)
    assert (kalman(NILE, fit.model.Q, fit.model.R) > best - 0.15).all()


def test_if2_on_a_panel(device):
    y = np.tile(PANEL, (1, 10, 1))
    options = {
        "transforms": {"rate": "log", "chances": "simplex"},
        "num_particles": 4000,
        "cooling": 0.1,
    }
    fit = smc.if2(
        CONJUGATE,
        y,
        step_sizes={"rate": 0.05, "chances": 0.05},
        num_searches=2,
        key=0,
        device=device,
        **options,
    )
    np.testing.assert_allclose(fit.estimates["rate"], [[4, 1 / 3]] * 2, rtol=0.05)
    np.testing.assert_allclose(fit.estimates["chances"], [[4 / 6, 1 / 6, 1 / 6]] * 2, atol=0.02)
    assert smc.filter(fit.model, y, num_particles=1, device=device).log_likelihood.shape == (2, 2)
