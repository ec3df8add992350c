"""What a model's code may call gives what NumPy and SciPy give."""

import itertools
import operator

import mpmath
import numpy as np
import pytest
from scipy import special, stats

from scifuse import paths, smc
from scifuse.smc._trace.values import UFUNCS
from traced import on_particles

NAMES = sorted(UFUNCS.keys() - {"where", "invert", "bitwise_and", "bitwise_or", "bitwise_xor"})
FUNCTIONS = [getattr(special, n) if n in dir(special) else getattr(np, n) for n in NAMES]
EDGES = [0, 1, -1, 0.5, -0.5, 2, -3, 6, 1e-30, 1e-6, 0.999, 40, -40, 100, -100, 720, -740, 1e6]
EDGES += [-1e9, np.inf, -np.inf, np.nan]


def every_ufunc(rng, a, b):
    return [f(*(a, b)[: f.nin]) for f in FUNCTIONS]


def domain(name, a, b):
    """Where the function is promised."""
    if name == "betaln":
        return (a > 0) & (b > 0) & np.isfinite(a + b)
    if name in ("floor_divide", "remainder", "fmod"):
        return abs(a / b) < 1e6
    return np.full(len(a), True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ufuncs(device, dtype):
    rng = np.random.default_rng(0)
    spread = rng.normal(size=(2, 3000)) * np.repeat([0.01, 1, 10], 1000)
    a, b = np.concatenate([np.array(list(itertools.product(EDGES, EDGES))).T, spread], 1).astype(
        dtype
    )
    found = on_particles(every_ufunc, (a, b), len(NAMES), device, dtype)
    eps, tiny = np.finfo(dtype).eps, np.finfo(dtype).tiny
    a, b, wrong = a.astype(float), b.astype(float), {}
    with np.errstate(all="ignore"):
        exact = np.array(every_ufunc(None, a, b), float)
        # SciPy's betaln cancels for large arguments.
        given = domain("betaln", a, b)
        with mpmath.workdps(60):
            precise = [
                mpmath.log(mpmath.beta(*pair)) for pair in zip(a[given], b[given], strict=True)
            ]
        # Beside a few roundings, allow what a few roundings of each argument would do.
        nudged = [every_ufunc(None, a * (1 + 1e-7), b), every_ufunc(None, a, b * (1 + 1e-7))]
        slope = np.nan_to_num(abs(np.array(nudged, float) - exact) / 1e-7, posinf=0).sum(0)
        exact[NAMES.index("betaln"), given] = precise
        for name, ours, theirs, steep in zip(NAMES, found, exact, slope, strict=True):
            steep = 0 if (theirs == np.round(theirs))[np.isfinite(theirs)].all() else steep
            close = abs(ours - theirs) <= 32 * eps * (abs(theirs) + steep) + 100 * tiny
            same = (ours == theirs.astype(dtype)) | (np.isnan(ours) & np.isnan(theirs))
            bad = np.flatnonzero(~(close | same) & domain(name, a, b))
            if len(bad):
                wrong[name] = [len(bad), *((a[k], b[k], ours[k], theirs[k]) for k in bad[:3])]
    assert not wrong, "\n".join(
        f"{name}: {np.array(v[1:]).tolist()} of {v[0]}" for name, v in wrong.items()
    )


def whole_results(rng, a, k):
    n = k.astype(int)
    signs = np.stack([a - 2.5, k - 1.5, a - k]) > 0
    return a**k, 3 ** (n + 20), special.gamma(n + 1), np.diff(signs).sum(), np.round(a * 1e5, -5)


def test_whole_results_are_exact(device):
    a, k = np.array(list(itertools.product([2, 3, 10], range(12))), float).T
    found = on_particles(whole_results, (a, k), 5, device, "float64")
    np.testing.assert_array_equal(
        found.T, [whole_results(None, *own) for own in zip(a, k, strict=True)]
    )


def sums_of_products(rng, a, b):
    def halve(_, c):
        return c / 2 - b * 4

    halves = halve(1, halve(0, a)) if rng is None else smc.loop(2, halve, a)
    return a * 0.5 + b, b - a / 4, -2 * a - b, a * 3 + b, a * b - b * a, 1 - 0.1 * a, halves


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sums_of_products_are_rounded_as_numpys(device, dtype):
    a, b = np.random.default_rng(0).normal(size=(2, 500)).astype(dtype)
    found = on_particles(sums_of_products, (a, b), 7, device, dtype)
    np.testing.assert_array_equal(found, sums_of_products(None, a, b))


def quotients(rng, a, b):
    return a / b, 1 / b


def test_float32_quotients_are_numpys(device):
    rng = np.random.default_rng(0)
    edges = [*EDGES, -0.0, 3e38, -2e38, 1e-38, 1e-42]
    whole, divisor = rng.integers(1, 4096, (2, 3000))
    spread = rng.normal(size=(2, 3000)) * 10 ** rng.uniform(-15, 15, (2, 3000))
    pairs = np.array(list(itertools.product(edges, edges))).T, [whole * divisor, divisor], spread
    a, b = np.concatenate(pairs, 1).astype("float32")
    found = on_particles(quotients, (a, b), 2, device, "float32")
    with np.errstate(all="ignore"):
        expected = np.array(quotients(None, a, b))
    np.testing.assert_array_equal(found[0, -6000:-3000], whole)
    np.testing.assert_allclose(found, expected, rtol=2**-23, atol=1e-44)
    assert (found != expected)[:, -3000:].sum() <= 1


def random_expression(rng, depth):
    """A function of four numbers that stays finite."""
    if depth == 0:
        choice, number = rng.integers(6), float(rng.normal())
        return (lambda x: x[choice]) if choice < 4 else (lambda x: number if choice == 4 else 2)
    f, g, h = (random_expression(rng, rng.integers(depth)) for _ in range(3))
    combine = [operator.add, operator.sub, operator.mul, np.maximum, np.hypot][rng.integers(5)]
    count = int(rng.integers(4))
    return [
        lambda x: combine(f(x), g(x)),
        lambda x: f(x) / (1 + g(x) ** 2),
        lambda x: np.where((f(x) > g(x)) | ~np.less(h(x), 0.3), np.tanh(g(x)), -h(x)),
        lambda x: smc.loop(
            count, lambda i, c: (c[1], combine(np.sin(c[0] + i), h((*c, *x[2:])))), (f(x), g(x))
        )[1],
        lambda x: smc.loop(count + 1, lambda i, c: c + g((i / 2, *x[1:])), 0),
    ][rng.integers(5)]


def test_random_programs(device):
    """Half their arguments belong to the particle, and half are shared."""
    rng = np.random.default_rng(1)
    expressions = [random_expression(rng, 4) for _ in range(48)]

    @smc.model
    class Random:
        shared: float

        def initial(self, rng):
            return tuple(rng.normal(size=2)) + (0.0,) * len(expressions)

        def transition(self, x, t):
            return (*x[:2], *(f((x[0], t / 2, x[1], self.shared)) for f in expressions))

        def log_likelihood(self):
            return 0

    shared = np.array([[-0.7], [1.3]])
    r = smc.filter(Random(shared=shared[:, 0]), [0, 0, 0], num_particles=37, key=0, device=device)
    x = np.moveaxis(r.particles, -1, 0)
    for f, found in zip(expressions, x[2:], strict=True):
        exact = np.broadcast_to(f((x[0], 1.0, x[1], shared)), found.shape)
        np.testing.assert_allclose(found, exact, rtol=1e-11, atol=1e-12)


def array_results(A, v, long, grid, a, b, k, lookup):
    x = np.stack([a, b, a * b])
    return [
        *(A @ x + v),
        *(x @ A.T),
        *np.concatenate([x[1:], v[:1]]),
        *np.exp(np.array([a, b])),
        *np.cumsum(x),
        *np.outer(x, v)[1],
        *(A * x[:, None]).sum(axis=0),
        *np.clip(x, -0.5, v[0]),
        *np.diag(A),
        *A[:, k],
        np.dot(x, v),
        np.linalg.norm(x),
        np.logaddexp.reduce(x),
        x.max() - x.min() + x.mean() + x.prod(),
        (x > 0).sum() + 4 * (x > 0).any() + 8 * (x > 0).all(),
        x[k] + v[k] + A[k, -1] + v[-1],
        np.sin(long * a).sum(),
        (long[::-2] * b) @ long[1::2],
        np.max(long[5:] - abs(long[:-5] - a)),
        np.interp(a, grid, long),
        np.interp(a, grid, long, left=-1, right=b),
        np.interp(b, [-1, 0, 2], [3, 1, 4]),
        np.searchsorted(grid, a),
        np.searchsorted(grid[3:40], 3 * a),
        np.interp(3 * a, grid[:20], grid[30:50]),
        np.sum([a > 0, a > -1, b > 0]) + np.cumsum(x > 0)[-1] * 4,
        2.0 ** (k - 1) + v[k - 1] + x[k - 2] + np.cumsum(long[:12] * a)[k],
        np.abs(np.diff(long * a)).mean() + np.linalg.norm(x, 1) + A.sum(axis=(0, 1)),
        (np.outer(long[:20], long[20:40]) @ np.sin(a * long[:20]))[7],
        (long[:12] * b).reshape(3, 4).flatten()[5],
        np.select([a > 1, b > 0], [a, b], 7),
        np.round(a, 1) + (3 * a).astype(int),
        lookup(long, 40 * a, outside=-1),
        lookup(long, 40 * a, outside="wrap"),
        lookup(2 * v, 2 * a, outside=b),
        lookup(A, 2 * a, 2 * b, outside="nearest"),
        lookup(A[1], 2 * b, outside=0),
        lookup([[1, 2], [3, 4]], a, b, outside=9),
    ]


def plain_lookup(table, *index, outside):
    table, cell = np.asarray(table), np.floor(index).astype(int)
    if outside == "wrap":
        return table[tuple(cell % table.shape)]
    nearest = cell.clip(0, np.subtract(table.shape, 1))
    return table[tuple(nearest)] if outside == "nearest" or (nearest == cell).all() else outside


@smc.model
class Arrays:
    A: smc.Matrix
    v: smc.Vector
    long: smc.Vector
    grid: smc.Vector

    def initial(self, rng):
        a, b, k = rng.normal(), rng.normal(), rng.categorical([1, 1, 1])
        return a, b, k, *array_results(self.A, self.v, self.long, self.grid, a, b, k, smc.lookup)

    def transition(self, x):
        return x

    def log_likelihood(self):
        return 0


def test_arrays(device):
    rng = np.random.default_rng(2)
    A = rng.normal(size=(3, 3, 2)).T  # two filters, and strided
    v, long, grid = (
        rng.random(3).astype("float32"),
        rng.normal(size=64),
        np.sort(rng.normal(size=64)) / 2,
    )
    model = Arrays(A=A, v=v, long=long, grid=grid)
    particles = smc.filter(model, [], num_particles=100, key=0, device=device).particles
    for own, rows in zip(A, particles, strict=True):
        for a, b, k, *found in rows:
            exact = array_results(own, v.astype(float), long, grid, a, b, int(k), plain_lookup)
            np.testing.assert_allclose(found, np.array(exact, float), rtol=1e-11, atol=1e-12)


@smc.model
class Wide:
    A: smc.Matrix
    exponent: int = -2

    def initial(self, rng):
        return rng.normal(size=len(self.A))

    def transition(self, x, t):
        return self.A @ x * 10**self.exponent + self.A[0, :2][t]

    def log_likelihood(self, y, x):
        return smc.loop(3, lambda i, total: total + smc.logpdf.normal(y[i - 1], x[i]), 0)


def test_a_wide_state(device):
    A, y = np.random.default_rng(0).normal(size=(70, 70)), np.arange(9.0).reshape(3, 3)
    r = smc.filter(
        Wide(A=A), y, num_particles=1100, key=0, ess_threshold=0, keep="history", device=device
    )
    x = r.history.particles
    np.testing.assert_allclose(x[1], x[0] @ A.T / 100 + A[0, 1], atol=1e-13)
    exact = stats.norm.logpdf(np.roll(y[0], 1), x[0, :, :3]).sum(1)
    np.testing.assert_allclose(r.history.log_weights[0], special.log_softmax(exact), atol=1e-12)
    assert r.failed_at == 2  # where t is past the slice


def basics(rng, a):
    return np.exp(a), np.log(abs(a)), a // 3, np.where(a > 0, rng.poisson(1e6) * 0, 1)


@pytest.mark.parametrize("isa", paths.instruction_sets())
def test_every_instruction_set(isa):
    a = np.random.default_rng(3).normal(size=1001) * 300
    with paths.prefer(isa=isa), np.errstate(over="ignore"):
        found = on_particles(basics, (a,), 4, "cpu", "float64")
        np.testing.assert_allclose(
            found, [np.exp(a), np.log(abs(a)), a // 3, a <= 0], rtol=1e-15, atol=1e-307
        )
