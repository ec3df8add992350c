"""The log-densities against SciPy, at ordinary values, in the millions and at the edges."""

import itertools

import numpy as np
import pytest
import torch
from scipy import special, stats

from scifuse import smc
from scifuse.smc import logpdf
from traced import on_particles

INF, NAN = np.inf, np.nan


def rounded_normal(y, loc, scale, low=-INF):
    z = -abs(y - loc)
    near, far = special.log_ndtr((z + 0.5) / scale), special.log_ndtr((z - 0.5) / scale)
    value = np.where(
        y == low, special.log_ndtr((y + 0.5 - loc) / scale), near + np.log(-np.expm1(far - near))
    )
    return np.where(y < low, -INF, value)


def routes(y, z, n, rate):
    leaving = -np.expm1(-(rate + 2) * 0.1)
    return stats.binom.logpmf(y + z, n, leaving) + stats.binom.logpmf(y, y + z, rate / (rate + 2))


def around(mean, deviation):
    return [max(round(mean + z * deviation), 0) for z in (-30, -3, -0.4, 0, 1, 6)]


# Ours, SciPy's, and rows of arguments.
CASES = {
    "uniform": (
        logpdf.uniform,
        lambda y, a, b: stats.uniform.logpdf(y, a, b - a),
        itertools.product([-2, 0, 1, 3], [0, -1], [1, 2, -5]),
    ),
    "normal": (
        logpdf.normal,
        stats.norm.logpdf,
        itertools.product([0, -3, 1e6, INF], [0, 1e6 + 1], [1e-3, 2, 1e4, -1]),
    ),
    "lognormal": (
        logpdf.lognormal,
        lambda y, m, s: stats.lognorm.logpdf(y, s, scale=np.exp(m)),
        itertools.product([-1, 0, 1e-9, 2, 1e7], [0, 3], [0.1, 4]),
    ),
    "exponential": (
        logpdf.exponential,
        lambda y, s: stats.expon.logpdf(y, scale=s),
        itertools.product([-1, 0, 2, 1e7], [1e-3, 5, -1]),
    ),
    "gamma": (
        lambda y, a, s: logpdf.gamma(y, a, rate=s),
        lambda y, a, s: stats.gamma.logpdf(y, a, scale=1 / s),
        [
            *itertools.product([-1, 0, 1e-20, 0.3, 50], [1e-3, 0.5, 1, 7, -1], [0.5, 4]),
            *((y, 4e6, 1) for y in around(4e6, 2e3)),
        ],
    ),
    "gamma_noise": (
        logpdf.gamma_noise,
        lambda y, s, dt: stats.gamma.logpdf(y, dt / s**2, scale=s**2),
        itertools.product([1e-4, 0.01, 1], [0.125, 2], [1 / 256, 1]),
    ),
    "beta": (
        logpdf.beta,
        stats.beta.logpdf,
        [
            *itertools.product([-1, 0, 1e-9, 0.3, 0.999, 1, 2], [0.01, 1, 30], [0.5, 1, 4, 0]),
            (0.2503, 1e6, 3e6),
        ],
    ),
    "student_t": (
        logpdf.student_t,
        stats.t.logpdf,
        itertools.product([0, -2, 1e3, 1e25], [0.1, 1, 5, 1e7, -1], [0, 1], [0.5, 3]),
    ),
    "standard_t": (logpdf.standard_t, stats.t.logpdf, itertools.product([0, -2, 30], [3, INF])),
    "vonmises": (
        logpdf.vonmises,
        lambda y, m, k: stats.vonmises.logpdf(y, k, m),
        itertools.product([0, 3.1, -3.1], [0.001, 3], [1e-6, 1, 19.9, 20.1, 1e6, -1]),
    ),
    "poisson": (
        logpdf.poisson,
        stats.poisson.logpmf,
        [
            *itertools.product([-1, 0, 1, 2.5, 7, 300], [0, 1e-35, 0.3, 250, -1]),
            *((y, 9e6) for y in around(9e6, 3e3)),
        ],
    ),
    "binomial": (
        logpdf.binomial,
        stats.binom.logpmf,
        [
            *itertools.product([-1, 0, 1, 5, 6], [0, 1, 5, 2.5], [0, 1e-12, 0.3, 1, 1.5]),
            *(
                (y, 8e6, p)
                for p in (1e-6, 0.3, 1 - 2**-20)
                for y in around(8e6 * p, (8e6 * p * (1 - p)) ** 0.5)
            ),
        ],
    ),
    "negative_binomial": (
        lambda y, n, p: logpdf.negative_binomial(y, n, p=p),
        stats.nbinom.logpmf,
        itertools.product([-1, 0, 3, 1e6], [0.01, 4, 1e6, -1], [1e-6, 0.5, 0.9, 2]),
    ),
    "negative_binomial, mean": (
        lambda y, n, m: logpdf.negative_binomial(y, n, mean=m),
        lambda y, n, m: np.where(m == 0, np.log(y == 0), stats.nbinom.logpmf(y, n, n / (n + m))),
        [
            *itertools.product([0, 3, 200], [0.5, 40], [0, 0.01, 150]),
            *((y, 1e4, 5e6) for y in around(5e6, 5e4)),
        ],
    ),
    "discretised_normal": (
        logpdf.discretised_normal,
        rounded_normal,
        itertools.product(
            [0, 3, -40, 900, 5e6], [0, 2.25, 5e6 + 700], [0.05, 1, 3.9, 4.1, 50, 2e3]
        ),
    ),
    "discretised_normal, low": (
        lambda y, m, s: logpdf.discretised_normal(y, m, s, low=0),
        lambda y, m, s: rounded_normal(y, m, s, 0),
        itertools.product([-1, 0, 1], [-3, 0, 500], [0.1, 10]),
    ),
    "categorical": (
        lambda y, a, b: logpdf.categorical(y, [a, b, 1]),
        lambda y, a, b: np.log(np.select([y == 0, y == 1, y == 2], [a, b, 1]) / (a + b + 1)),
        itertools.product([-1, 0, 1, 1.5, 2, 3], [0, 0.5], [2]),
    ),
    "euler_multinomial": (
        lambda y, z, n, r: logpdf.euler_multinomial([y, z], n, [r, 2], 0.1),
        routes,
        [
            *itertools.product([0, 2], [0, 3], [0, 4, 30], [0, 0.5, 90]),
            (236_000, 944_500, 5e6 + 333_000, 0.5),
        ],
    ),
    "multivariate_normal": (
        lambda y, z, m, c: logpdf.multivariate_normal([y, z], [m, 1], [[2, c], [c, 1]]),
        np.vectorize(
            lambda y, z, m, c: (
                stats.multivariate_normal.logpdf([y, z], [m, 1], [[2, c], [c, 1]]) if c < 2 else NAN
            )
        ),
        itertools.product([0, -30], [2], [0, 5], [0, -1.25, 3]),
    ),
}
CASES = {
    name: (ours, theirs, np.array(list(rows), float))
    for name, (ours, theirs, rows) in CASES.items()
}


def every_density(rng, *columns):
    return [ours(*columns[: rows.shape[1]]) for ours, _, rows in CASES.values()]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CASES)
def test_against_scipy(device, dtype, name):
    _, theirs, rows = CASES[name]
    columns = list(rows.astype(dtype).astype(float).T)
    found = on_particles(every_density, [*columns, 1, 1][:4], len(CASES), device, dtype)
    with np.errstate(all="ignore"):
        exact = theirs(*columns).astype(dtype)
    # In the millions, SciPy's own sums of log-gammas lose eight digits.
    large = abs(rows).max(1) >= 1e6
    relative, absolute = (
        (2e-5, 2e-5 + 1e-4 * large) if dtype == "float32" else (1e-12, 1e-12 + 1e-7 * large)
    )
    ours = found[list(CASES).index(name)]
    right = np.isclose(ours, exact, relative, absolute, equal_nan=True)
    assert right.all(), np.column_stack([rows, ours, exact])[~right]


@smc.model
class SharedScale:
    scale: float

    def initial(self):
        return 0.0, 0.0

    def transition(self, x):
        def add(i, total):
            return total + logpdf.normal(x[0], x[1] * i, self.scale * i)

        return logpdf.normal(x[0], x[1], self.scale), smc.loop(2, lambda i, c: add(i + 1, c), 0.0)

    def log_likelihood(self):
        return 0.0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_normal_whose_scale_the_particles_share(device, dtype):
    x = np.array([[0, 0], [1, 1], [1.5, -2], [np.nan, 0], [INF, 0]], dtype)
    model = SharedScale(scale=np.array([0.7, 0, -1], dtype))
    found = smc.step(model, x, np.zeros(5, dtype), np.nan, key=0, t=1, device=device).particles
    once, twice = (stats.norm.logpdf(x[:, 0], x[:, 1] * k, 0.7 * k) for k in (1, 2))
    np.testing.assert_allclose(found[0], np.stack([once, once + twice], 1), rtol=1e-6)
    point_masses = [[INF, INF], [INF, NAN], [-INF, -INF], [NAN, NAN], [-INF, -INF]]
    np.testing.assert_array_equal(found[1], point_masses)
    assert np.isnan(found[2]).all()


def test_every_sampler_has_its_density():
    assert {name.partition(",")[0] for name in CASES} == set(logpdf.__all__)


@smc.model
class Sensors:
    cov: smc.Matrix
    state: float = 0.25

    def initial(self):
        return self.state

    def transition(self, x):
        return x

    def log_likelihood(self, y, x):
        return (
            logpdf.multivariate_normal(y[:3], [x, 0, 1], self.cov)
            + logpdf.normal(smc.wrap(y[3] - x), 0, 2)
            + logpdf.poisson(y[4:6], 3 + x).sum()
            + logpdf.euler_multinomial(y[6:], 20, [1, 2 + x], 0.3)
        )


def test_missing_components_are_marginalised(device):
    cov = np.array([[2, 0.5, 0.3], [0.5, 1, -0.4], [0.3, -0.4, 3]])
    whole = np.array([0.1, -1, 2, 7, 4, 0, 3, 5])
    seen = np.array(list(itertools.product([False, True], repeat=8)))
    y = np.where(seen, whole, NAN)[:, None]
    found = smc.filter(Sensors(cov=cov), y, num_particles=3, key=0, device=device).log_likelihood
    chances = np.array([1, 2.25]) / 3.25 * -np.expm1(-3.25 * 0.3)
    for own, value in zip(seen, found, strict=True):
        k, counts, p = own[:3], whole[6:][own[6:]], chances[own[6:]]
        exact = (
            stats.multivariate_normal.logpdf(whole[:3][k], np.array([0.25, 0, 1])[k], cov[k][:, k])
            if k.any()
            else 0
        )
        exact += own[3] * stats.norm.logpdf(6.75 - 2 * np.pi, 0, 2)
        exact += own[4:6] @ stats.poisson.logpmf(whole[4:6], 3.25)
        exact += stats.multinomial.logpmf([*counts, 20 - counts.sum()], 20, [*p, 1 - p.sum()])
        assert value == pytest.approx(exact, abs=1e-12)


def test_nan_from_a_state_is_not_a_missing_observation(device):
    y = np.where(np.arange(8) == 3, 1.0, NAN)[None]
    r = smc.filter(Sensors(cov=np.eye(3), state=[0, NAN]), y, num_particles=3, key=0, device=device)
    assert r.failed_at.tolist() == [-1, 0]
    assert np.isnan(r.log_likelihood[1])


@smc.model
class Averaged(Sensors):
    def log_likelihood(self, y, x, t):
        return logpdf.normal((y - np.log(x)).mean()) + logpdf.normal(y[39 * t], x)


def test_nor_is_it_through_a_loop_or_a_bad_index(device):
    y = np.ones((2, 1, 3, 40))
    y[1, ..., 7] = NAN
    r = smc.filter(Averaged(cov=[[1]], state=[1, -1]), y, num_particles=3, device=device)
    assert r.failed_at.tolist() == [[2, 0], [2, 2]]


def test_outside_a_model(device):
    y, lam = np.array([0, 3, NAN, -1]), np.array([[0.5], [2e6]])
    exact = np.nan_to_num(stats.poisson.logpmf(y, lam), neginf=-INF)
    np.testing.assert_allclose(logpdf.poisson(y, lam), exact, rtol=1e-12)
    assert logpdf.poisson(3, lam=0.5) == pytest.approx(exact[0, 1])
    on_device = logpdf.poisson(torch.tensor(y, device=device), lam)
    torch.testing.assert_close(on_device, torch.tensor(exact, device=device))


def test_arrays_of_any_size_type_and_layout():
    rng = np.random.default_rng(0)
    y, lam = rng.integers(0, 9, (70_001, 2), np.int16).T, rng.random(70_001, np.float32)[::-1]
    exact = stats.poisson.logpmf(y, lam.astype(float))
    np.testing.assert_allclose(logpdf.poisson(y, lam), exact, rtol=1e-12)
    assert logpdf.poisson(y[:0], lam).shape == (0, 70_001)
    np.testing.assert_equal(
        logpdf.poisson([1, None, 1, 0.5], [-1, -1, NAN, 1]), [NAN, 0, NAN, -INF]
    )
    with pytest.raises(ValueError, match=r"y \(2, 70001\), lam \(3,\)"):
        logpdf.poisson(y, lam[:3])
