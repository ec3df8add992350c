"""The step in float64 NumPy, and ways to reach the kernels with chosen draws."""

import functools

import numpy as np
import torch
from scipy import special, stats

from scifuse import _core, smc
from scifuse._adapters.torch import HOST

SCHEMES = ["systematic", "stratified", "multinomial", "residual"]


def philox(counter, key):
    """Philox4x32-10 on four arrays of words."""
    c = [np.asarray(word, np.uint64) for word in np.broadcast_arrays(*counter)]
    k0, k1, low = key & 0xFFFFFFFF, key >> 32, np.uint64(0xFFFFFFFF)
    for _ in range(10):
        p0, p1 = c[0] * np.uint64(0xD2511F53), c[2] * np.uint64(0xCD9E8D57)
        c = [
            (p1 >> 32) ^ c[1] ^ np.uint64(k0),
            p1 & low,
            (p0 >> 32) ^ c[3] ^ np.uint64(k1),
            p0 & low,
        ]
        k0, k1 = (k0 + 0x9E3779B9) & 0xFFFFFFFF, (k1 + 0xBB67AE85) & 0xFFFFFFFF
    return c


def _top_52(high, low):
    return (high << 20 | low >> 12) * 2.0**-52


def uniforms(key, t, filter_index, count):
    """The resampling draws of the documented stream."""
    w = philox((0xFFFFFFFF, np.arange(count), t, filter_index), key)
    return _top_52(w[0], w[1])


@functools.lru_cache(256)  # for the next path or instruction set
def draws(key, t, filter_index, count, size, dtype):
    """The normals [P, D] and the uniform that the documented stream gives one filter."""
    pairs = []
    for draw in range(size):
        w = philox((draw, np.arange(count), t, filter_index), key)
        if dtype == torch.float32:
            signed = [
                word.astype(np.uint32).view(np.int32).astype(np.float32).astype(float) for word in w
            ]
            pairs += [
                (abs(signed[k]) * 2.0**-31 + 2.0**-32, signed[k + 1] * 2.0**-32) for k in (0, 2)
            ]
        else:
            pairs.append((_top_52(w[0], w[1]) + 2.0**-53, _top_52(w[2], w[3]) - 0.5))
    normals = [
        np.sqrt(2 * abs(np.log(radial))) * wave(2 * np.pi * angular)
        for radial, angular in pairs
        for wave in (np.cos, np.sin)
    ]
    return np.stack(normals[:size], -1), uniforms(key, t, filter_index, 1)[0]


def step(x, log_w, y, A, C, Q, R, normals, uniform):
    """One filter. Returns the predicted particles, each one's last position, and the likelihood."""
    x, log_w, y, A, C, Q, R, normals = (
        np.asarray(torch.as_tensor(a).cpu(), float) for a in (x, log_w, y, A, C, Q, R, normals)
    )
    moved = x @ A.T + normals @ np.linalg.cholesky(Q).T
    seen = ~np.isnan(y)
    posterior = log_w.copy()
    if seen.any():
        density = stats.multivariate_normal(y[seen], R[seen][:, seen])
        posterior += np.atleast_1d(density.logpdf(moved @ C[seen].T))
    edges = np.cumsum(special.softmax(posterior)) * len(x) - float(uniform)
    return moved, edges, special.logsumexp(posterior) - special.logsumexp(log_w)


def assert_systematic(ancestors, edges, slack):
    """Slot i lies between its ancestor's edges, give or take `slack` slots of rounding."""
    ancestors, slots = np.asarray(ancestors.cpu()), np.arange(len(edges))
    assert (np.diff(ancestors) >= 0).all()
    assert (slots < edges[ancestors] + slack).all()
    assert (slots >= np.concatenate([[-1], edges])[ancestors] - slack).all()


def _assert_positions(ancestors, weights, positions, slack):
    edges = np.concatenate([[0], np.cumsum(weights) / weights.sum()])
    assert (weights[ancestors] > 0).all()
    assert (positions < edges[ancestors + 1] + slack).all()
    assert (positions >= edges[ancestors] - slack).all()


def assert_scheme(scheme, ancestors, log_weights, u, slack):
    """Each slot has the particle at its position, give or take `slack` of the total weight."""
    weights, n = special.softmax(np.asarray(log_weights, float)), len(ancestors)
    if scheme != "residual":
        offsets = u[0] if scheme == "systematic" else u
        positions = u if scheme == "multinomial" else (np.arange(n) + offsets) / n
        return _assert_positions(ancestors, weights, positions, slack)
    # A weight within rounding of a whole number of slots may fall either side of it.
    fewest, most = (np.floor(n * weights * (1 + sign * slack)).astype(int) for sign in (-1, 1))
    assert (np.bincount(ancestors, minlength=len(weights)) >= fewest).all()
    if (fewest != most).any():
        return None
    certain = fewest.sum()
    np.testing.assert_equal(ancestors[:certain], np.repeat(np.arange(len(weights)), fewest))
    if certain < n:
        _assert_positions(
            ancestors[certain:], n * weights - fewest, u[certain:], slack * n / (n - certain)
        )
    return None


def run(x, log_w, y, A, C, Q, R, normals=None, uniform=None, key=0, t=0, predict=True):
    """The core's (particles, log_weights, log_likelihood, ancestors)."""
    groups = (
        (x, log_w, y, None),
        (A, C, Q, R, None, None, None),
        (normals, uniform, None),
        (key, t, 0, False),
    )
    return _core.smc_step(HOST, *groups, (1.0, 1.0, predict, True), True)


def resample(log_w, uniform):
    """The ancestors for these weights [..., P] alone."""
    one = log_w.new_ones(1, 1)
    u = torch.as_tensor(uniform, dtype=torch.float64, device=log_w.device)
    x = torch.arange(log_w.shape[-1]).to(log_w)[:, None]
    particles, _, _, ancestors = run(
        x, log_w, one[0] * np.nan, one, one, one, one, None, u, predict=False
    )
    assert torch.equal(particles, x[ancestors.long()])
    return ancestors


def covariance(size, correlated):
    if not correlated:
        return torch.diag(0.5 + torch.rand(size, dtype=torch.float64))
    factor = torch.randn(size, 2 * size, dtype=torch.float64)
    return factor @ factor.T / (4 * size) + 0.5 * torch.eye(size)


def problem(device, batch, count, size, observed, dtype=torch.float32, correlated=False):
    """(particles, log_weights, observation, A, C, Q, R), with weights that are far from equal."""
    arrays = (
        torch.randn(*batch, count, size, dtype=torch.float64),
        torch.randn(*batch, count, dtype=torch.float64),
        torch.randn(*batch, observed, dtype=torch.float64),
        torch.randn(size, size, dtype=torch.float64) / size**0.5,
        torch.randn(observed, size, dtype=torch.float64) / (size * observed) ** 0.5,
        covariance(size, correlated),
        covariance(observed, correlated),
    )
    return [array.to(device, dtype) for array in arrays]


def public_step(x, log_w, y, A, C, Q, R, **options):
    options = {"key": 5, "t": 1} | options
    return smc.step(smc.LinearGaussian(A=A, C=C, Q=Q, R=R), x, log_w, y, **options)


def assert_same_bits(first, second):
    for a, b in zip(first, second, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True, check_stride=False)
