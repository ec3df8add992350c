"""Smoothed paths against the Kalman smoother, and derived densities against SciPy."""

import numpy as np
import pytest
import torch
from scipy import stats
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

from scifuse import smc
from scifuse.smc._smooth import _traced_density
from series_reference import VARYING, random_inputs, random_model, random_series
from test_models import NILE, Guided, Level, assert_mean

NILE_MODEL = smc.LinearGaussian(A=1, C=1, Q=1469.1, R=15099, initial_mean=1000, initial_cov=1e5)


def kalman_smoother(model, y, inputs=None):
    def over_time(name, shift=0):
        array = np.asarray(getattr(model, name), float)
        rows = (
            array if name in model.time_varying else np.broadcast_to(array, (len(y), *array.shape))
        )
        return np.roll(rows, -shift, 0)  # statsmodels numbers a transition by the state before it

    size = model.A.shape[-1]
    exact = KalmanSmoother(y.shape[1], size)
    exact.bind(np.ascontiguousarray(y))
    arrays = {
        "design": over_time("C"),
        "obs_cov": over_time("R"),
        "transition": over_time("A", 1),
        "state_cov": over_time("Q", 1),
    }
    if inputs is not None:
        drift = (over_time("B", 1) @ np.roll(inputs, -1, 0)[..., None])[..., 0]
        arrays |= {
            "state_intercept": drift + over_time("state_offset", 1),
            "obs_intercept": over_time("observation_offset"),
        }
    for name, array in arrays.items():
        exact[name] = np.moveaxis(array, 0, -1).copy()
    exact["selection"] = np.eye(size)
    exact.initialize_known(np.array(model.initial_mean, float), np.array(model.initial_cov, float))
    found = exact.smooth()
    return found.smoothed_state.T, found.smoothed_state_cov.diagonal()


@pytest.mark.parametrize(
    "model", [NILE_MODEL, Level(), Guided()], ids=["built-in", "own", "guided"]
)
def test_nile(device, model):
    y = np.where((np.arange(100) // 20) % 2, np.nan, NILE)
    mean, variance = kalman_smoother(NILE_MODEL, y[:, None])
    assert (mean[27, 0], variance[27, 0]) == pytest.approx((922.6673, 9382.2450))
    few, many = (
        smc.smooth(model, y, num_particles=count, replicates=20, key=0, device=device)
        for count in (125, 2000)
    )
    assert (many.method, many.paths.shape) == ("backward", (20, 2000, 100, 1))
    assert_mean(many.mean, mean)
    assert_mean(many.variance, variance)
    assert ((many.mean - mean) ** 2).mean() < ((few.mean - mean) ** 2).mean() / 8
    # Ancestors alone would have merged into a few dozen by the first year.
    assert len(np.unique(many.paths[0, :, 0])) > 500


def test_a_model_that_varies_with_time(device):
    model = random_model(2, 2, 8, VARYING)
    y, inputs = np.asarray(random_series((), 8, 2)), np.asarray(random_inputs((), 8))
    mean, variance = kalman_smoother(model, y, inputs)
    tensor = torch.tensor(y, device=device)
    s = smc.smooth(
        model, tensor, inputs=inputs, num_particles=20_000, num_paths=3000, replicates=20, key=0
    )
    assert (s.method, s.mean.device) == ("backward", tensor.device)
    assert_mean(s.mean.cpu().numpy(), mean)
    assert_mean(s.variance.cpu().numpy(), variance)


def test_without_a_density_paths_follow_their_ancestors(device):
    trend = smc.LinearGaussian(
        A=[[1, 1], [0, 1]],
        C=[[1, 0]],
        Q=np.diag([0, 0.1]),
        R=1,
        initial_mean=[0, 0],
        initial_cov=np.eye(2),
    )
    y = np.array([0.5, 1, np.nan, 2.5, 2, 4])[:, None]
    s = smc.smooth(trend, y, num_particles=20_000, replicates=20, key=0, device=device)
    assert s.method == "ancestors"
    assert_mean(s.mean, kalman_smoother(trend, y)[0])
    np.testing.assert_allclose(np.diff(s.paths[..., 0]), s.paths[..., :-1, 1], atol=1e-12)
    s = smc.smooth(
        smc.models.BearingsOnly(), [2.9, 2.91], num_particles=50, device=device, dtype="float32"
    )
    assert s.method == "ancestors"


def test_autocast_and_tf32_change_no_bit(device):
    one = torch.ones((), device=device)
    model = smc.LinearGaussian(A=one, C=1, Q=0.01, R=0.01, initial_mean=1000, initial_cov=0.01)

    def run():
        y = smc.simulate(model, 20, key=0).observations
        return y, smc.smooth(model, y, num_particles=300, key=1).paths

    expected = run()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device):
            found = run()
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_failure_stays_in_its_row(device):
    s = smc.smooth(Level(noise=[30, -1]), NILE[:5], num_particles=20, num_paths=50, device=device)
    assert np.isfinite(s.paths[0]).all()
    assert np.isnan(s.paths[1]).all()


@smc.model
class Solvable:
    def initial(self):
        return (1.0, 1.0, 1.0, 1.0, 3, 0.0, 0.0)

    def transition(self, x, t, u, y_prev, rng):
        a = x[0] * t - rng.normal(u, 2) / 4
        b = x[1] * rng.lognormal(a, 0.5)
        c, d = rng.gamma(3, scale=b), y_prev + rng.exponential(x[3])
        return (
            a,
            b,
            c,
            d,
            x[4] + rng.poisson(x[2]),
            *rng.multivariate_normal(x[5:], [[2, 1], [1, 3]]),
        )

    def log_likelihood(self):
        return 0


@smc.model
class Switching:
    def initial(self, rng):
        return rng.categorical([1, 1])

    def transition(self, x, rng):
        return rng.categorical(np.where(x == 0, [0.9, 0.1], [0.3, 0.7]))

    def log_transition(self, new, x):
        return smc.logpdf.categorical(new, np.where(x == 0, [0.9, 0.1], [0.3, 0.7]))

    def log_likelihood(self, y, x):
        return smc.logpdf.normal(y, x)


def test_derived_densities(device):
    y, u = np.array([0.0, -0.5, 0]), np.array([0.0, 0, 0.7])
    result = smc.filter(Solvable(), y, inputs=u, num_particles=1, device=device)
    x, new = np.random.default_rng(0).uniform(0.5, 2, (2, 40, 7))
    x[:, 4], new[:, 4] = 3, 3 + np.arange(40) % 4
    found = _traced_density(Solvable(), y, result, {"inputs": u})(2, x, new)
    x, new = x.T, new.T
    exact = (
        stats.norm.logpdf(new[0], 2 * x[0] - 0.7 / 4, 0.5)
        + stats.lognorm.logpdf(new[1], 0.5, scale=x[1] * np.exp(new[0]))
        + stats.gamma.logpdf(new[2], 3, scale=new[1])
        + stats.expon.logpdf(new[3], -0.5, x[3])
        + stats.poisson.logpmf(new[4] - 3, x[2])
        + stats.multivariate_normal.logpdf((new - x)[5:].T, cov=[[2, 1], [1, 3]])
    )
    np.testing.assert_allclose(found, exact, rtol=1e-10)


@smc.model
class Premiums:
    def initial(self):
        return 0.0

    def transition(self, x, rng):
        return x + 0.7 - rng.poisson(2)

    def log_likelihood(self):
        return 0


def test_counts_that_are_shifted_by_a_fraction(device):
    """With nothing observed, the paths keep the model's own law."""
    s = smc.smooth(Premiums(), np.zeros(8), num_particles=50_000, key=0, device=device)
    assert s.method == "backward"
    np.testing.assert_allclose(s.mean[:, 0], -1.3 * np.arange(8), atol=0.1)


def test_a_density_that_the_model_gives(device):
    y = np.array([1.5, -1, 0.2, 2])
    paths = np.array(list(np.ndindex(2, 2, 2, 2)))
    moves = np.array([[0.9, 0.1], [0.3, 0.7]])[paths[:, :-1], paths[:, 1:]]
    weights = moves.prod(1) * stats.norm.pdf(y, paths).prod(1)
    s = smc.smooth(Switching(), y, num_particles=3000, replicates=20, key=0, device=device)
    assert s.method == "backward"
    assert_mean(s.mean[..., 0], weights @ paths / weights.sum())
