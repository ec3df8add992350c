"""Random series and models, and a float64 check of every step of a filter's history."""

import numpy as np
import torch
from scipy import special, stats

import smc_reference as reference
from scifuse import smc

KEY = 0x1234_5678_9ABC_DEF1
VARYING = ("A", "C", "Q", "R", "B", "state_offset", "observation_offset")
SUMMARIES = ("log_likelihood_terms", "mean", "variance", "ess")
FINAL = ("log_likelihood", "failed_at", "particles", "log_weights")


def random_model(size, observed, length=0, varying=(), correlated=True, controls=2, **options):
    def draw(name):
        shapes = {"A": (size, size), "C": (observed, size), "B": (size, controls)}
        if name in ("Q", "R", "initial_cov"):
            return reference.covariance(observed if name == "R" else size, correlated).numpy()
        if name in shapes:
            return torch.randn(shapes[name]).double().numpy() / np.sqrt(
                size * (observed if name == "C" else 2)
            )
        return torch.randn(observed if name == "observation_offset" else size).double().numpy()

    names = [name for name in (*VARYING, "initial_mean", "initial_cov") if controls or name != "B"]
    arrays = {
        n: np.stack([draw(n) for _ in range(length)]) if n in varying else draw(n) for n in names
    }
    return smc.LinearGaussian(**arrays | options, time_varying=varying)


def random_series(batch, length, observed, missing=0.2):
    y = torch.randn(*batch, length, observed).double().numpy()
    y[torch.rand(y.shape).numpy() < missing] = np.nan
    return y


def random_inputs(batch, length):
    return random_series(batch, length, 2, missing=0)


def fields(result, names):
    return [getattr(result, name) for name in names]


def check_history(model, y, inputs, result, f, scheme, threshold):
    """Filter `f`. Each step is recomputed from the filter's own particles at the step before."""
    all_x, all_log_w, all_ancestors = (array[f] for array in result.history)
    length, count, size = all_x.shape
    single = all_x.dtype == np.float32
    dtype, tight = (torch.float32, 3e-5) if single else (torch.float64, 1e-10)

    def noise(t, covariance):
        return reference.draws(KEY, t, f, count, size, dtype)[0] @ np.linalg.cholesky(covariance).T

    x, log_w = (
        model.initial_mean + noise(0xFFFFFFFF, model.initial_cov),
        np.full(count, -np.log(count)),
    )
    for t in range(length):
        A, C, Q, R, B, shift, offset = (
            getattr(model, name)[t] if name in model.time_varying else getattr(model, name)
            for name in VARYING
        )
        ancestors = all_ancestors[t]
        if t > 0 and (threshold == 1 or result.ess[f, t - 1] < threshold * count):
            u = reference.uniforms(KEY, t - 1, f, count)
            reference.assert_scheme(scheme, ancestors, log_w, u, tight)
            log_w = np.full(count, -np.log(count))
        else:
            np.testing.assert_equal(ancestors, np.arange(count))
        x = x[ancestors]
        if t > 0 or model.starts_before_data:
            x = x @ A.T + shift + (0 if B is None else B @ inputs[f, t]) + noise(t, Q)
        # A float32 radius near zero is the square root of a logarithm with an absolute error.
        assert abs(all_x[t] - x).max() < (1e-3 if single else 1e-10)
        assert abs(all_x[t] - x).mean() < tight / 10

        x, seen = all_x[t].astype(float), ~np.isnan(y[f, t])
        if seen.any():
            density = stats.multivariate_normal((y[f, t] - offset)[seen], R[seen][:, seen])
            log_w = log_w + density.logpdf(x @ C[seen].T)
        term = special.logsumexp(log_w)
        weights = np.exp(log_w - term)
        mean = weights @ x
        expected = (term, mean, weights @ (x - mean) ** 2, 1 / (weights @ weights))
        for found, value in zip(fields(result, SUMMARIES), expected, strict=True):
            np.testing.assert_allclose(found[f, t], value, rtol=tight, atol=tight)
        np.testing.assert_allclose(all_log_w[t], log_w - term, rtol=tight, atol=tight)
        log_w = all_log_w[t].astype(float)

    assert result.failed_at[f] == -1
    assert result.log_likelihood[f] == np.cumsum(result.log_likelihood_terms[f])[-1]
    np.testing.assert_equal(result.particles[f], all_x[-1])
    np.testing.assert_equal(result.log_weights[f], all_log_w[-1])
