"""Each sampler's draws, put through SciPy's distribution function, must be uniform."""

import os

import numpy as np
import pytest
from scipy import stats

from traced import on_particles

DRAWS = int(os.environ.get("SCIFUSE_DRAWS", "200000"))
INF, NAN = np.inf, np.nan

# Ours, SciPy's, valid parameters and invalid ones.
CONTINUOUS = {
    "uniform": (
        lambda r, a, b: r.uniform(a, b),
        lambda a, b: stats.uniform(a, b - a),
        [(-1, 3)],
        [(1, 0)],
    ),
    "normal": (lambda r, a, b: r.normal(a, b), stats.norm, [(2, 3)], [(0, -1), (NAN, 1)]),
    "lognormal": (
        lambda r, a, b: r.lognormal(a, b),
        lambda a, b: stats.lognorm(b, scale=np.exp(a)),
        [(1, 2)],
        [(0, -1)],
    ),
    "exponential": (
        lambda r, a, b: r.exponential(a),
        lambda a, b: stats.expon(scale=a),
        [(3, 0)],
        [(-1, 0)],
    ),
    "gamma": (
        lambda r, a, b: r.gamma(a, scale=b),
        lambda a, b: stats.gamma(a, scale=b),
        [(0.003, 1), (0.2, 5), (0.999, 1), (1, 2), (3.7, 0.1), (400, 1), (3e7, 1)],
        [(-1, 1), (1, -1), (NAN, 1), (INF, 1)],
    ),
    "standard_exponential": (
        lambda r, a, b: a * r.standard_exponential(),
        lambda a, b: stats.expon(scale=a),
        [(1, 0)],
        [(NAN, 0)],
    ),
    "standard_gamma": (
        lambda r, a, b: r.standard_gamma(a),
        lambda a, b: stats.gamma(a),
        [(0.4, 0), (6, 0)],
        [(-1, 0)],
    ),
    "gamma_noise": (
        lambda r, a, b: r.gamma_noise(a, b),
        lambda a, b: stats.gamma(b / a**2, scale=a**2),
        [(0.09, 0.003), (0.01, 1)],
        [(-1, 1), (0, -1)],
    ),
    "beta": (
        lambda r, a, b: r.beta(a, b),
        stats.beta,
        [(0.002, 0.003), (0.5, 0.5), (1, 1), (2, 7), (0.3, 2e4), (1e6, 3e6)],
        [(0, 1), (1, -1)],
    ),
    "student_t": (
        lambda r, a, b: r.student_t(a, 1, b),
        lambda a, b: stats.t(a, 1, b),
        [(0.3, 1), (1, 2), (4.5, 1), (1e7, 1), (INF, 1)],
        [(0, 1), (-1, 1), (1, -1)],
    ),
    "vonmises": (
        lambda r, a, b: r.vonmises(0, a),
        lambda a, b: stats.vonmises(a),
        [(1e-9, 0), (0.7, 0), (30, 0), (1e8, 0)],
        [(-1, 0), (NAN, 0)],
    ),
}
DISCRETE = {
    "poisson": (
        lambda r, a, b: r.poisson(a),
        lambda a, b: stats.poisson(a),
        [(lam, 0) for lam in (0, 1e-4, 0.7, 9.99, 10, 14.3, 300, 7e6, 3e13)],
        [(-1, 0), (NAN, 0), (INF, 0)],
    ),
    "binomial": (
        lambda r, a, b: r.binomial(a, b),
        stats.binom,
        [
            (0, 0.3),
            (9, 0),
            (9, 1),
            (1, 0.4),
            (19, 0.5),
            (20, 0.5),
            (21, 0.52),
            (45, 0.8),
            (101, 0.1),
            (3000, 0.997),
            (8e6, 0.3),
            (1e12, 3e-12),
            (1e12, 2e-11),
            (1e13, 0.4),
        ],
        [(-1, 0.5), (2.5, 0.5), (INF, 0.5), (5, 1.1), (5, -0.1), (5, NAN)],
    ),
    "bernoulli": (
        lambda r, a, b: r.binomial(1, a),
        lambda a, b: stats.binom(1, a),
        [(0, 0), (0.3, 0), (1, 0)],
        [(2, 0)],
    ),
    "negative_binomial": (
        lambda r, a, b: r.negative_binomial(a, p=b),
        stats.nbinom,
        [(0.05, 0.01), (3, 0.4), (4, 1), (1e5, 0.02)],
        [(0, 0.5), (1, 0), (1, 2)],
    ),
    "negative_binomial, mean": (
        lambda r, a, b: r.negative_binomial(a, mean=b),
        lambda a, b: stats.nbinom(a, a / (a + b)),
        [(2, 30), (5, 0)],
        [(1, -0.5), (1, -2)],
    ),
    "categorical": (
        lambda r, a, b: r.categorical([a, 0, 2, b]),
        lambda a, b: stats.rv_discrete(values=(range(4), np.array([a, 0, 2, b]) / (a + 2 + b))),
        [(1, 5), (0, 0)],
        [(-1, 3), (INF, 0)],
    ),
    "euler_multinomial": (
        lambda r, a, b: r.euler_multinomial(a, [2, b, 0, 1], 0.2)[1],
        lambda a, b: stats.binom(a, -np.expm1(-0.2 * (b + 3)) * b / (b + 3)),
        [(0, 1), (12, 0), (12, 4), (3e6, 0.01), (500, 1e4)],
        [(5, -1), (-5, 1)],
    ),
    "discretised_normal": (
        lambda r, a, b: r.discretised_normal(a, b, low=0),
        lambda a, b: stats.rv_discrete(
            values=(range(40), np.diff(stats.norm(a, b).cdf(np.arange(40) + 0.5), prepend=0))
        ),
        [(1.3, 2)],
        [(0, -1)],
    ),
}


def continuous(rng, a, b):
    return [ours(rng, a, b) for ours, *_ in CONTINUOUS.values()]


def discrete(rng, a, b):
    return [ours(rng, a, b) for ours, *_ in DISCRETE.values()]


def draw(name, parameters, count, device, dtype):
    function, table = (continuous, CONTINUOUS) if name in CONTINUOUS else (discrete, DISCRETE)
    columns = np.repeat(np.array(parameters, float), count, 0).T
    return on_particles(function, columns, len(table), device, dtype)[
        list(table).index(name)
    ].reshape(-1, count)


def assert_uniform(below, through, what):
    """Each draw stands for the probabilities from `below` to `through`."""
    u = below + np.random.default_rng(0).random(len(below)) * (through - below)
    tails = np.array([1e-4, 1e-3])
    edges = np.concatenate([[0], tails, np.linspace(0.01, 0.99, 50), 1 - tails[::-1], [1]])
    counts, _ = np.histogram(u, edges)
    assert counts.sum() == len(u), what
    assert stats.chisquare(counts, np.diff(edges) * len(u)).pvalue > 1e-5, what
    assert stats.kstest(u, "uniform").pvalue > 1e-5, what


def cdf(law, x):
    values, inverse = np.unique(x, return_inverse=True)
    return law.cdf(values)[inverse]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous(device, dtype, name):
    _, theirs, valid, invalid = CONTINUOUS[name]
    for parameters, x in zip(valid, draw(name, valid, DRAWS // 2, device, dtype), strict=True):
        law, x = theirs(*parameters), x.astype(dtype)
        # A draw stands for all that rounds to it, or that underflows with it.
        gap = np.maximum(np.spacing(abs(x)), np.finfo(dtype).tiny * 8).astype(float)
        assert_uniform(cdf(law, x - gap).clip(0), cdf(law, x + gap).clip(max=1), parameters)
    assert np.isnan(draw(name, invalid, 9, device, dtype)).all()


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete(device, name):
    _, theirs, valid, invalid = DISCRETE[name]
    for parameters, x in zip(valid, draw(name, valid, DRAWS, device, "float64"), strict=True):
        law = theirs(*parameters)
        assert (x == np.floor(x)).all()
        assert (law.pmf([x.min(), x.max()]) > 0).all()
        if law.std() > 1e5:  # where SciPy's own distribution function is slow or loses its digits
            law = stats.norm(law.mean(), law.std())
        assert_uniform(cdf(law, x - 1), cdf(law, x), parameters)
    assert np.isnan(draw(name, invalid, 9, device, "float64")).all()


def test_a_lane_does_not_depend_on_its_neighbours(device):
    lam = np.resize([0.1, 9, 11, 1e6, NAN], 4000)
    mixed = on_particles(discrete, (lam, 0.5), len(DISCRETE), device, "float64")[0]
    alone = on_particles(discrete, (np.full(4000, 11), 0.5), len(DISCRETE), device, "float64")[0]
    np.testing.assert_equal(mixed[lam == 11], alone[lam == 11])


def joint(rng, a):
    singular = [[4, 2, 0], [2, 1, 0], [0, 0, 1]]
    return (
        *rng.multivariate_normal([1, 2, 3], singular),
        rng.multivariate_normal([0, 0], [[0, 1], [1, 0]])[1],
    )


def test_multivariate_normal(device):
    *x, invalid = on_particles(joint, (np.zeros(DRAWS),), 4, device, "float64")
    np.testing.assert_allclose(np.mean(x, 1), [1, 2, 3], atol=10 / DRAWS**0.5)
    np.testing.assert_allclose(np.cov(x), [[4, 2, 0], [2, 1, 0], [0, 0, 1]], atol=25 / DRAWS**0.5)
    assert np.isnan(invalid).all()
