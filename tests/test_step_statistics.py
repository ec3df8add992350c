"""The step's noise, and its agreement with the Kalman filter."""

import numpy as np
import pytest
from scipy import special, stats
from statsmodels.datasets import nile
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

from scifuse import smc


def pure_noise(device, dtype, **options):
    model = smc.LinearGaussian(A=np.zeros((6, 6)), C=np.zeros((1, 6)), Q=np.eye(6), R=1)
    x = np.zeros((2, 50_000, 6))
    return smc.step(model, x, x[..., 0], np.nan, device=device, dtype=dtype, **options).particles


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_noise_is_normal_and_independent(step_device, dtype):
    noise = pure_noise(step_device, dtype, key=0, t=1)
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    others = [pure_noise(step_device, dtype, key=k, t=t)[0] for k, t in ((1, 1), (0, 2), (1 << 32, 1))]
    columns = np.concatenate([*noise, np.roll(noise[0], 1, 0), *others], 1)
    for power in (1, 2):
        correlation = np.corrcoef(columns.T**power) - np.eye(columns.shape[1])
        assert abs(correlation).max() < 4.5 / np.sqrt(len(columns))


def run_filters(model, series, device, dtype, filters=64, count=1024):
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal(model.initial_mean, model.initial_cov, (filters, count))
    log_w, total = np.zeros(count), 0
    for t, y in enumerate(series):
        x, log_w, term = smc.step(model, x, log_w, y, key=3, t=t, device=device, dtype=dtype)
        total = total + term
    return total, x.mean(1)


def assert_unbiased(log_likelihoods, exact):
    ratios = np.exp(log_likelihoods - exact)
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios)
    assert abs(special.logsumexp(log_likelihoods) - np.log(len(ratios)) - exact) < 0.2


@pytest.mark.parametrize(("gaps", "exact", "mean"), [(False, -639.300724, 798.3703), (True, -387.341789, 798.3151)])
def test_nile(device, gaps, exact, mean):
    flow = nile.load().data["volume"].to_numpy(copy=True)
    if gaps:
        flow[20:40] = flow[60:80] = np.nan
    model = smc.LinearGaussian(A=1, C=1, Q=1469.1, R=15099, initial_mean=1000, initial_cov=1e5)
    log_likelihoods, means = run_filters(model, flow, device, "float32")
    assert_unbiased(log_likelihoods, exact)
    assert abs(means.mean() - mean) < 4 * stats.sem(means[:, 0])


def test_multivariate_model_agrees_with_the_kalman_filter(step_device):
    rng = np.random.default_rng(1)
    A, C, G = rng.normal(size=(3, 3)) / 3, rng.normal(size=(2, 3)), rng.normal(size=(3, 2)) / 2
    Q, R = G @ G.T, np.array([[1.0, 0.6], [0.6, 2.0]])
    series = rng.normal(size=(12, 2))
    series[3, 0] = series[7] = np.nan
    kalman = KalmanFilter(2, 3, transition=A, design=C, selection=np.eye(3), state_cov=Q, obs_cov=R)
    kalman.bind(series)
    kalman.initialize_known(np.ones(3), np.eye(3))
    exact = kalman.filter()

    model = smc.LinearGaussian(A=A, C=C, Q=Q, R=R, initial_mean=np.ones(3), initial_cov=np.eye(3))
    log_likelihoods, means = run_filters(model, series, step_device, "float64")
    assert_unbiased(log_likelihoods, exact.llf)
    assert (abs(means.mean(0) - exact.filtered_state[:, -1]) < 4 * stats.sem(means)).all()
