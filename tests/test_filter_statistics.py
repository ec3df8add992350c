"""The filter against the Kalman filter, and the independence of its noise."""

import numpy as np
import pytest
import torch
from scipy import stats
from statsmodels.datasets import nile
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

from scifuse import smc
from series_reference import random_inputs, random_model
from smc_reference import SCHEMES


def kalman(model, y, inputs=None):
    """statsmodels puts time last, and its row t moves the state from t to t + 1."""
    length, (observed, size) = len(y), model.C.shape[-2:]

    def over_time(name, rank, default=None):
        array = default if getattr(model, name) is None else getattr(model, name)
        return np.broadcast_to(array, (length, *array.shape[-rank:]))

    drift = over_time("state_offset", 1, np.zeros(size))
    if inputs is not None:
        drift = drift + np.einsum("tdu,tu->td", over_time("B", 2), inputs)
    exact = KalmanFilter(observed, size, selection=np.eye(size))
    exact.bind(np.ascontiguousarray(y).reshape(length, observed))
    for name, array, lead in (
        ("transition", over_time("A", 2), 1),
        ("state_cov", over_time("Q", 2), 1),
        ("state_intercept", drift, 1),
        ("design", over_time("C", 2), 0),
        ("obs_cov", over_time("R", 2), 0),
        ("obs_intercept", over_time("observation_offset", 1, np.zeros(observed)), 0),
    ):
        exact[name] = np.moveaxis(np.roll(array, -lead, 0), 0, -1).astype(float)
    exact.initialize_known(model.initial_mean.astype(float), model.initial_cov.astype(float))
    result = exact.filter()
    return result.llf, result.filtered_state.T, np.diagonal(result.filtered_state_cov)


def simulate(model, inputs):
    rng, rows = np.random.default_rng(0), []
    x = rng.multivariate_normal(model.initial_mean, model.initial_cov)
    for t, u in enumerate(inputs):
        now = model._at(t)
        if t > 0:
            x = rng.multivariate_normal(now.A @ x + now.B @ u + now.state_offset, now.Q)
        rows.append(rng.multivariate_normal(now.C @ x + now.observation_offset, now.R))
    return np.where(rng.random(np.shape(rows)) < 0.2, np.nan, rows)


def assert_agrees(result, exact):
    """Means are unbiased once each run is weighted by its likelihood."""
    log_likelihood, mean, variance = exact
    ratios = np.exp(result.log_likelihood - log_likelihood)
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios) < 0.15
    weights = np.exp(np.cumsum(result.log_likelihood_terms, 1) - log_likelihood)[..., None]
    weights /= weights.mean(0)
    for error in (result.mean - mean, result.variance + (result.mean - mean) ** 2 - variance):
        assert (abs((weights * error).mean(0)) < 5 * stats.sem(weights * error)).all()
    np.testing.assert_allclose(result.variance.mean(0), variance, rtol=0.1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("gaps", "published"), [(False, -639.300724), (True, -387.341789)])
def test_nile(device, dtype, gaps, published):
    flow = nile.load().data["volume"].to_numpy(copy=True)
    if gaps:
        flow[20:40] = flow[60:80] = np.nan
    model = smc.LinearGaussian(A=1, C=1, Q=1469.1, R=15099, initial_mean=1000, initial_cov=1e5)
    exact = kalman(model, flow)
    assert exact[0] == pytest.approx(published, abs=1e-6)
    assert_agrees(
        smc.filter(
            model, flow, num_particles=1024, replicates=200, key=0, device=device, dtype=dtype
        ),
        exact,
    )


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("size", "observed", "varying"),
    [(3, 2, ()), (5, 3, ("A", "Q", "R", "B", "observation_offset"))],
)
def test_random_multivariate_models(device, scheme, size, observed, varying):
    factor = torch.randn(size, size - 1).double().numpy() / 2
    singular = {"initial_cov": factor @ factor.T} | ({} if varying else {"Q": factor @ factor.T})
    model = random_model(size, observed, 10, varying, **singular)
    inputs = random_inputs((), 10)
    y = simulate(model, inputs)
    result = smc.filter(
        model,
        y,
        inputs=inputs,
        num_particles=2000,
        replicates=150,
        scheme=scheme,
        key=1,
        device=device,
    )
    assert_agrees(result, kalman(model, y, inputs))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("threshold", [0.7, 1])
def test_likelihood_is_unbiased_with_few_particles(device, scheme, threshold):
    model = smc.LinearGaussian(A=0.8, C=1, Q=1, R=1, initial_mean=0, initial_cov=1)
    y = np.array([0.5, -1, 1.5, 0])
    options = {"scheme": scheme, "ess_threshold": threshold, "keep": "likelihood", "device": device}
    result = smc.filter(model, y, num_particles=5, replicates=100_000, key=2, **options)
    ratios = np.exp(result.log_likelihood - kalman(model, y)[0])
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios) < 0.02


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_noise_is_normal_and_independent(smc_device, dtype):
    """Across components, particles, times (the initial draw too), filters and nearby keys."""
    zero, eye = np.zeros((5, 5)), np.eye(5)
    model = smc.LinearGaussian(
        A=zero, C=zero[:1], Q=eye, R=1, initial_mean=zero[0], initial_cov=eye
    )
    options = {
        "num_particles": 30_000,
        "replicates": 2,
        "keep": "history",
        "device": smc_device,
        "dtype": dtype,
    }
    noise = np.stack(
        [
            smc.filter(model, [np.nan] * 3, key=key, **options).history.particles
            for key in (0, 1, 1 << 32)
        ]
    )
    assert stats.kstest(noise[0].ravel(), "norm").pvalue > 1e-3
    rows = np.moveaxis(noise, -2, -1).reshape(-1, 30_000)
    rows = np.concatenate([rows, np.roll(rows[:5], 1, 1)])
    for power in (1, 2):
        assert abs(np.corrcoef(rows**power) - np.eye(len(rows))).max() < 5 / np.sqrt(30_000)
