"""The likelihood's gradient converges to the exact one, or is refused."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from statsmodels.datasets import nile

from scifuse import smc
from scifuse.smc import logpdf
from scifuse.smc._run import DEFAULTS
from scifuse.smc._score import scores

NILE = nile.load().data["volume"].to_numpy()


def leaves(device, copies=(), **values):
    """With `copies`, each filter has its own, and so its own gradient."""
    tensors = {n: torch.tensor(v, dtype=torch.float64, device=device) for n, v in values.items()}
    return {n: t.expand((*copies, *t.shape)).clone().requires_grad_() for n, t in tensors.items()}


def gradients(log_likelihood, given):
    found = torch.autograd.grad(log_likelihood.sum(), list(given.values()))
    return {name: own.cpu().numpy() for name, own in zip(given, found, strict=True)}


def assert_near(estimates, exact, precision):
    """Within the estimates' own error, which must be small enough to tell."""
    error = estimates.std(0) / len(estimates) ** 0.5
    assert (abs(estimates.mean(0) - exact) <= 4.5 * error + 1e-9).all(), (estimates.mean(0), exact)
    assert error.max() < precision * np.abs(exact).max()


def kalman(y, A, C, Q, R, initial_mean, initial_cov, push=None, offset=0):
    """The log-likelihood, which torch differentiates exactly. `A` has a row for each time."""
    mean, cov, total = initial_mean, (initial_cov + initial_cov.T) / 2, 0
    for t, row in enumerate(torch.as_tensor(y)):
        if t > 0:
            mean, cov = A[t] @ mean + (0 if push is None else push[t]), A[t] @ cov @ A[t].T
            cov = cov + (Q + Q.T) / 2
        seen = ~row.isnan()
        if seen.any():
            H, gap = C[seen], (row - C @ mean - offset)[seen]
            spread = H @ cov @ H.T + ((R + R.T) / 2)[seen][:, seen]
            gain = cov @ H.T @ spread.inverse()
            total += -0.5 * (gap @ spread.inverse() @ gap + (2 * math.pi * spread).logdet())
            mean, cov = mean + gain @ gap, cov - gain @ H @ cov
    return total


def local_level(Q, R):
    return smc.LinearGaussian(A=1, C=1, Q=Q, R=R, initial_mean=1000, initial_cov=1e5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_niles_score(device, dtype):
    exact, errors = {"Q": 3.752243e-4, "R": 9.816645e-4}, []
    for count in (500, 8000):
        given = leaves(device, (64,), Q=[[3000.0]], R=[[10_000.0]])
        result = smc.filter(local_level(**given), NILE, num_particles=count, key=0, dtype=dtype)
        found = gradients(result.log_likelihood, given)
        errors.append([np.sqrt(((found[n] - exact[n]) ** 2).mean()) for n in exact])
    for name in exact:
        assert_near(found[name], exact[name], 0.1)
    assert (np.divide(*errors) > 2.5).all()


def test_every_parameter_of_the_built_in_model(device):
    rng = np.random.default_rng(0)
    y, u = rng.normal(size=(4, 2)), rng.normal(size=(4, 1))
    y[1, 0] = y[2] = np.nan
    values = {
        "A": 0.5 * rng.normal(size=(4, 2, 2)),
        "C": [[1, 0.5], [-0.3, 0.8]],
        "Q": [[0.5, 0.2], [0.2, 0.4]],
        "R": [[1, -0.3], [-0.3, 0.7]],
        "initial_mean": [0.2, -0.5],
        "initial_cov": [[1, 0.4], [0.4, 0.8]],
        "B": [[1.0], [-0.5]],
        "state_offset": [0.3, 0.1],
        "observation_offset": [-0.2, 0.4],
    }
    one = leaves("cpu", **values)
    *core, B, drift, offset = one.values()
    exact = gradients(kalman(y, *core, torch.tensor(u) @ B.T + drift, offset), one)
    given = leaves(device, (32,), **values)
    model = smc.LinearGaussian(**given, time_varying="A")
    result = smc.filter(model, y, inputs=u, num_particles=16_000, key=0)
    for name, found in gradients(result.log_likelihood, given).items():
        assert_near(found, exact[name], 0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_singular_process_noise(device, dtype):
    y, shape = np.random.default_rng(1).normal(size=(8, 1)).cumsum(0), [[0.09, 0.21], [0.21, 0.49]]
    fixed = {"A": [[1, 1], [0, 1]], "C": [[1, 0]], "R": [[1]], "initial_mean": [0, 0]}
    fixed = {n: torch.tensor(v).double() for n, v in (fixed | {"initial_cov": np.eye(2)}).items()}
    one, given = leaves("cpu", q=[[0.7]]), leaves(device, (32,), q=[[0.7]])
    every = fixed | {"A": fixed["A"].expand(8, 2, 2), "Q": one["q"] * torch.tensor(shape)}
    Q = (given["q"] * torch.tensor(shape, device=device)).to(dtype)
    model = smc.LinearGaussian(**{n: v.numpy() for n, v in fixed.items()}, Q=Q)
    result = smc.filter(model, y, num_particles=4000, key=0, dtype=dtype)
    exact = gradients(kalman(y, **every), one)["q"]
    assert_near(gradients(result.log_likelihood, given)["q"], exact, 0.05)


@smc.model
class Substeps:
    """An autoregression of two steps, in loops, with a guide, that adds its noise by itself."""

    a: float
    s: float
    start: float

    def initial(self):
        return self.start

    def transition(self, x, rng):
        def outer(_, x):
            return self.s * rng.normal() + smc.loop(2, lambda _, x: np.sqrt(self.a) * x, x)

        return smc.loop(2, outer, x)

    def proposal(self, x, y, rng):
        mean, scale = self.a**2 * x, self.s * np.sqrt(1 + self.a**2)
        new = rng.normal((mean + y) / 2, scale)
        return new, logpdf.normal(new, mean, scale) - logpdf.normal(new, (mean + y) / 2, scale)

    def log_likelihood(self, y, x):
        return logpdf.normal(y, x, 1.0)


def test_loops_proposals_and_a_start_without_noise(device):
    y, values = np.array([0.3, 1.2, np.nan, -0.4, np.nan, 2.0]), {"a": 0.8, "s": 0.6, "start": 1.0}
    one, given = leaves("cpu", **values), leaves(device, (32,), **values)
    (a, s, start), unit = one.values(), torch.ones(1, 1).double()
    Q = s**2 * (1 + a**2) * unit
    exact = kalman(y[:, None], a**2 * unit.expand(6, 1, 1), unit, Q, unit, start[None], 0 * unit)
    result = smc.filter(Substeps(**given), y, num_particles=32_000, key=0, scheme="stratified")
    found = np.stack(list(gradients(result.log_likelihood, given).values()), 1)
    assert_near(found, np.array(list(gradients(exact, one).values())), 0.02)


# Each draws from `rng`, beside the same law from SciPy.
LAWS = [
    (lambda rng, a: rng.normal(a, a * a), lambda a: stats.norm(a, a * a)),
    (lambda rng, a: 1 - rng.normal(0, 2) / a, lambda a: stats.norm(1, 2 / a)),
    (lambda rng, a: rng.uniform(-a, 3 * a), lambda a: stats.uniform(-a, 4 * a)),
    (lambda rng, a: rng.exponential(a), lambda a: stats.expon(scale=a)),
    (lambda rng, a: rng.gamma(a, scale=a), lambda a: stats.gamma(a, scale=a)),
    (lambda rng, a: rng.beta(a, 2), lambda a: stats.beta(a, 2)),
    (lambda rng, a: rng.student_t(2 * a, a), lambda a: stats.t(2 * a, a)),
    (lambda rng, a: rng.vonmises(0, a), lambda a: stats.vonmises(a)),
    (lambda rng, a: rng.poisson(a), lambda a: stats.poisson(a)),
    (lambda rng, a: rng.binomial(4, a), lambda a: stats.binom(4, a)),
    (lambda rng, a: rng.binomial(1, a), lambda a: stats.bernoulli(a)),
    (lambda rng, a: rng.negative_binomial(2, p=a), lambda a: stats.nbinom(2, a)),
    (
        lambda rng, a: rng.categorical([1, a, a * a]),
        lambda a: stats.rv_discrete(values=([0, 1, 2], a ** np.arange(3) / (1 + a + a * a))),
    ),
    (
        lambda rng, a: rng.euler_multinomial(5, [a, 1], 0.5)[0],
        lambda a: stats.binom(5, -np.expm1(-(a + 1) / 2) * a / (a + 1)),
    ),
]


@smc.model
class Drawn:
    a: smc.Vector
    which: int

    def initial(self, rng):
        draws = [draw(rng, self.a[k]) for k, (draw, _) in enumerate(LAWS)]
        return np.select([self.which == k for k in range(len(LAWS))], draws)

    def transition(self, x):
        return x

    def log_likelihood(self, x):
        return -np.log1p(x * x)


def test_every_kind_of_draw(device):
    given, which = leaves(device, (32, len(LAWS)), a=[0.7] * len(LAWS)), np.arange(len(LAWS))
    result = smc.filter(Drawn(**given, which=which), [0.0], num_particles=16_000, key=0)
    found = gradients(result.log_likelihood, given)["a"]
    means = np.array(
        [[law(a).expect(lambda x: 1 / (1 + x * x)) for _, law in LAWS] for a in (0.701, 0.699)]
    )
    assert_near(found.diagonal(0, 1, 2), np.log(means[0] / means[1]) / 0.002, 0.02)


TABLE = np.array([0.3, 1.0, 0.2, 0.9])
FUNCTIONS = [
    *(np.arccos, np.arcsin, np.arcsinh, np.arctan, np.arctanh, np.cbrt, np.cos, np.cosh, np.exp),
    *(np.exp2, np.expm1, np.log, np.log10, np.log1p, np.log2, np.sin, np.sinh, np.sqrt, np.tan),
    *(np.tanh, special.erf, special.erfc, special.ndtri, special.logit, special.gamma),
    lambda a: np.arccosh(1 + a) + np.arctan2(a, 1 - a * a) + np.copysign(-a, 1 - a) + abs(-2 * a),
    lambda a: a ** (3 * a) + np.hypot(a, 2 * a) + np.logaddexp(a, -a) + np.clip(a, 0, 0.5),
    lambda a: special.gammaln(50 * a) + special.betaln(a, 3 * a) + special.gammaln(-a),
    lambda a: special.log_ndtr(-a) + special.log_ndtr(-100 * a) + (7 * a) % 2,
    lambda a: special.i0e(-a) + special.i0e(50 * a) + special.i0(a),
    lambda a: np.interp(a, [0, 0.3, 0.5, 1], TABLE * a),
    # These have a tie at 0.41.
    lambda a: special.log_expit(0.41 - a) + np.logaddexp(2 * a, 0.82) + np.hypot(a, 0.41),
    lambda a: special.xlogy(a - 0.41, 3) + np.interp(a, [0, 0.41, 0.82], [0, 1, 2]),
]
DENSITIES = [
    (lambda a: logpdf.gamma(2, 3 * a, rate=a), lambda a: stats.gamma.logpdf(2, 3 * a, scale=1 / a)),
    (lambda a: logpdf.beta(0.3, a, 5 * a), lambda a: stats.beta.logpdf(0.3, a, 5 * a)),
    (lambda a: logpdf.student_t(2, 5 * a, a, a), lambda a: stats.t.logpdf(2, 5 * a, a, a)),
    (lambda a: logpdf.vonmises(1, a, 4 * a), lambda a: stats.vonmises.logpdf(1, 4 * a, a)),
    (
        lambda a: logpdf.vonmises(1, 0, a - 0.13),
        lambda a: (a - 0.13) * np.cos(1) - np.log(2 * np.pi * np.i0(a - 0.13)),
    ),
    (lambda a: logpdf.poisson(0, a) + logpdf.poisson(0, 0 * a), lambda a: -a),
    (lambda a: logpdf.binomial(3, 9, a), lambda a: stats.binom.logpmf(3, 9, a)),
    (
        lambda a: logpdf.negative_binomial(4, 3 * a, p=a),
        lambda a: stats.nbinom.logpmf(4, 3 * a, a),
    ),
    (
        lambda a: logpdf.discretised_normal(2, a, 9 * a),
        lambda a: np.log(stats.norm.cdf(2.5, a, 9 * a) - stats.norm.cdf(1.5, a, 9 * a)),
    ),
]
TERMS = [(function, function) for function in FUNCTIONS] + DENSITIES


@smc.model
class Computed:
    a: float
    which: int

    def initial(self):
        return 0.0

    def transition(self, x):
        return x

    def log_likelihood(self):
        terms = [ours(self.a) for ours, _ in TERMS]
        return np.select([self.which == k for k in range(len(TERMS))], terms)


def test_every_functions_derivative(device):
    points, step = np.array([0.13, 0.41, 0.77]), 1e-6
    given = leaves(device, (len(TERMS),), a=points)
    model = Computed(**given, which=np.arange(len(TERMS))[:, None])
    found = gradients(smc.filter(model, [0.0], num_particles=2, key=0).log_likelihood, given)["a"]
    exact = [[(f(a + step) - f(a - step)) / (2 * step) for a in points] for _, f in TERMS]
    np.testing.assert_allclose(found, exact, rtol=1e-6)


def branches(x, a, b, c, d):
    """Where a maximum is 0, its root has an infinite slope."""
    root = np.sqrt(np.maximum(x, 0)) * a + np.maximum(x, -1) ** 2 * b
    smooth = np.tanh(x * c) / (1 + np.exp(x * d)) + np.log1p((x - a) ** 2 / b**2)
    return smooth + np.sqrt(np.maximum(x * d, 0)) + np.sqrt(np.maximum(x, 0) * np.exp(c)) * root


@smc.model
class Branching:
    a: float
    b: float
    c: float
    d: float

    def initial(self):
        return self.a * self.b + self.c * self.d

    def transition(self, x):
        return x * self.a - self.d

    def log_likelihood(self, x):
        return branches(x, self.a, self.b, self.c, self.d)


def test_several_parameters_through_a_states_branches(device):
    """The likelihood's derivatives are then taken backwards."""

    def exact(a, b, c, d):
        x = a * b + c * d
        return branches(x, a, b, c, d) + branches(x * a - d, a, b, c, d)

    points, step = np.random.default_rng(0).normal(size=(4, 40)), 1e-6
    given = leaves(device, **dict(zip("abcd", points, strict=True)))
    found = gradients(smc.filter(Branching(**given), [0, 0], num_particles=2).log_likelihood, given)
    for name, shift in zip("abcd", step * np.eye(4)[..., None], strict=True):
        slope = (exact(*(points + shift)) - exact(*(points - shift))) / (2 * step)
        np.testing.assert_allclose(found[name], slope, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_long_derivative_with_infinite_slopes_of_constants(device, dtype):
    """Its products are first taken without care, which fails here for some particles only."""

    @smc.model
    class Roots:
        a: float
        b: float

        def initial(self, rng):
            return rng.normal(0, 1)

        def transition(self, x):
            return x

        def log_likelihood(self, x):
            roots = (np.sqrt(np.maximum(x + k, 0) * self.a) for k in range(1, 9))
            return sum(np.sin(self.b * root) for root in roots)

    given = leaves(device, a=0.7, b=0.4)
    result = smc.filter(Roots(**given), [0], num_particles=2000, key=0, dtype=dtype)
    x = result.particles.detach().double() + torch.arange(1, 9, device=device)
    weights = (given["b"] * given["a"].sqrt() * x.clamp(min=0).sqrt()).sin().sum(-1)
    found, exact = (gradients(own, given) for own in (result.log_likelihood, weights.logsumexp(0)))
    for name in given:
        np.testing.assert_allclose(
            found[name], exact[name], rtol=1e-4 if dtype == "float32" else 1e-9
        )


def two_steps(move, weigh):
    @smc.model
    class TwoSteps:
        a: float

        def initial(self, rng):
            return rng.normal(self.a, 1)

        def transition(self, x, rng):
            return move(self.a, x, rng)

        def log_likelihood(self, x, t):
            return np.where(t > 0, weigh(self.a, x), 0)

    return TwoSteps


def test_a_jump_that_the_parameters_do_not_move(device):
    model = two_steps(lambda a, x, rng: rng.normal(np.where(x > 0, a, -a)), lambda a, x: x)
    given, exact = leaves(device, (32,), a=0.4), leaves("cpu", a=0.4)
    result = smc.filter(model(**given), [0, 0], num_particles=32_000, key=0)
    a, above = exact["a"], torch.special.ndtr(exact["a"])
    total = (above * a.exp() + (1 - above) * (-a).exp()).log()
    assert_near(gradients(result.log_likelihood, given)["a"], gradients(total, exact)["a"], 0.01)


def test_narrow_noise(device):
    y, noise = np.random.default_rng(2).normal(size=(6, 1)), np.array([1e-12, 1e-6, 1.0])
    one, given = leaves("cpu", A=[[0.9]]), leaves(device, (32, 3), A=[[0.9]])
    model = smc.LinearGaussian(
        **given, C=1, Q=noise[:, None, None], R=1, initial_mean=1, initial_cov=1
    )
    found = gradients(smc.filter(model, y, num_particles=4000, key=0).log_likelihood, given)["A"]
    unit = torch.ones(1, 1).double()
    for k, Q in enumerate(noise):
        exact = kalman(y, one["A"].expand(6, 1, 1), unit, Q * unit, unit, unit[0], unit)
        assert_near(found[:, k], gradients(exact, one)["A"], 0.02)


@smc.model
class Awkward:
    """The mean of its weights has a closed form, by `which`."""

    a: float
    which: int

    def initial(self, rng):
        a, z = self.a, rng.normal()
        invalid = rng.binomial(1, np.where(z > 0, a, -a))
        gamma = rng.gamma(2, rate=a)
        return np.select(
            [self.which == k for k in range(4)],
            [
                -(rng.normal(a, abs(z)) ** 2),
                np.where(z > 0, invalid, 0),
                logpdf.gamma(gamma, 2, rate=1 + a) - logpdf.gamma(gamma, 2, rate=a) - gamma,
                logpdf.poisson(1, np.where(z > 0, 1, a - 0.5)),
            ],
        )

    def transition(self, x):
        return x

    def log_likelihood(self, x):
        return x


def test_awkward_draws(device):
    def spread(a):
        return stats.norm.expect(
            lambda z: np.exp(-a * a / (1 + 2 * z * z)) / np.sqrt(1 + 2 * z * z)
        )

    means = [spread, lambda a: 1 + a * (math.e - 1) / 2, lambda a: ((1 + a) / (2 + a)) ** 2]
    given = leaves(device, (32, 4), a=0.5)
    result = smc.filter(Awkward(**given, which=np.arange(4)), [0.0], num_particles=16_000, key=0)
    found = gradients(result.log_likelihood, given)["a"]
    assert_near(found[:, :3], np.array([np.log(f(0.501) / f(0.499)) / 0.002 for f in means]), 0.02)
    # The particles whose weight is zero would gain some.
    assert result.log_likelihood.isfinite().all()
    assert np.isnan(found[:, 3]).all()


JUMPS = {
    "threshold": (lambda a, x, rng: np.where(x > a, 1.0, 0.0), lambda a, x: x),
    "chance": (lambda a, x, rng: 1.0 * (rng.random() < a), lambda a, x: x),
    "rounding": (lambda a, x, rng: np.floor(a * x), lambda a, x: x),
    "remainder": (lambda a, x, rng: (a + x) % 1, lambda a, x: x),
    "atom": (lambda a, x, rng: np.maximum(x - a, 0), lambda a, x: np.where(x == 0, 1, 0)),
    "table": (lambda a, x, rng: a * x, lambda a, x: smc.lookup(TABLE, x, outside=0)),
    "range": (lambda a, x, rng: x, lambda a, x: logpdf.uniform(0, x - a, x + a)),
    "shifted range": (lambda a, x, rng: x, lambda a, x: logpdf.exponential(x - a)),
    "bearing": (lambda a, x, rng: np.arctan(1 / (x + a)), lambda a, x: x),
    "sign": (lambda a, x, rng: (x - a) / abs(x - a), lambda a, x: x),
    "domain": (lambda a, x, rng: 1.0 * np.isnan(np.sqrt(x - a)), lambda a, x: x),
    "rounded parameter": (lambda a, x, rng: np.rint(100 * a), lambda a, x: x),
    "long vector": (
        lambda a, x, rng: x,
        lambda a, x: logpdf.normal(np.sign(x - a * np.arange(40))).sum(),
    ),
}


@pytest.mark.parametrize("name", JUMPS)
def test_a_jump_that_they_move_is_refused(name):
    model = two_steps(*JUMPS[name])(**leaves("cpu", a=0.4))
    settings = DEFAULTS | {"key": 0}
    with pytest.raises(NotImplementedError, match=r"no unbiased gradient(.|\n)*test_score\.py"):
        scores(
            model, ["a"], ([0, 0], None, None), settings, (10, 1), torch.zeros(()), torch.ones(())
        )


def test_shared_parameters_weights_and_failures(device):
    y = torch.tensor(NILE[:20], device=device).repeat(3, 1)[..., None]
    y[1, 5] = torch.inf
    weights = torch.tensor([2.0, 0, -1], device=device)
    own, shared = (leaves(device, shape, Q=[[3000.0]], R=[[1e4]]) for shape in ((3,), ()))
    each = smc.filter(local_level(**own), y, num_particles=500, key=0).log_likelihood
    both = smc.filter(local_level(**shared), y, num_particles=500, key=0, covariance=True)
    alone, total = gradients(each, own), gradients((weights * both.log_likelihood)[::2], shared)
    for name in own:
        assert np.isnan(alone[name][1])
        np.testing.assert_allclose(total[name], 2 * alone[name][0] - alone[name][2], rtol=1e-12)


def test_the_same_bits_on_any_number_of_threads():
    found, before = [], torch.get_num_threads()
    for threads in (1, 2):
        torch.set_num_threads(threads)
        given = leaves("cpu", Q=3000.0, R=1e4)
        result = smc.filter(local_level(**given), NILE[:5], num_particles=200_000, key=0)
        found.append(gradients(result.log_likelihood, given))
    torch.set_num_threads(before)
    assert found[0] == found[1]


def test_under_torch_compile(device):
    def likelihood(Q, R):
        one = torch.ones(1, 1, device=device, dtype=Q.dtype)
        model = smc.LinearGaussian(A=one, C=one, Q=Q, R=R, initial_mean=y[:1], initial_cov=R)
        return smc.filter(model, y, num_particles=500, key=3).log_likelihood

    y, given = torch.tensor(NILE[:9], device=device), leaves(device, Q=[[3000.0]], R=[[1e4]])
    compiled = torch.compile(likelihood, fullgraph=True, backend="aot_eager")
    assert gradients(compiled(**given), given) == gradients(likelihood(**given), given)


def test_other_gradients_are_refused(device):
    given = leaves(device, Q=3000.0, R=1e4)
    model, y = local_level(**given), torch.tensor(NILE[:5], device=device)
    result = smc.filter(model, y, num_particles=100)
    for output in (result.mean, smc.filter(model, y, start=result).log_likelihood):
        with pytest.raises(NotImplementedError, match="Only log_likelihood"):
            output.sum().backward()
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(result.log_likelihood, given["Q"], create_graph=True)
    with pytest.raises(NotImplementedError, match="by observations"):
        smc.filter(model, y.clone().requires_grad_(), num_particles=100).log_likelihood.backward()
    y += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        result.log_likelihood.backward()


@smc.model
class Lagged:
    sigma: float

    def initial(self, rng):
        return rng.normal()

    def transition(self, x, rng, y_prev):
        return rng.normal(np.where(np.isnan(y_prev), 0, y_prev) - x / 2, self.sigma)

    def log_likelihood(self, y, x):
        return logpdf.normal(y, x)


@pytest.mark.parametrize("built_in", [False, True])
def test_a_graph_holds_a_gradient(cuda, built_in):
    sigma, y = torch.ones((), device=cuda, requires_grad=True), torch.randn(20, device=cuda)

    def gradient():
        rest = {"A": 1, "C": 1, "R": 1, "initial_mean": 0, "initial_cov": 1}
        model = smc.LinearGaussian(Q=sigma, **rest) if built_in else Lagged(sigma=sigma)
        result = smc.filter(model, y, num_particles=200, key=0, keep="likelihood")
        return torch.autograd.grad(result.log_likelihood, sigma)[0]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = gradient()
    # It compiles for seconds, during which a call from JAX's threads would end a global capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        found = gradient()
    graph.replay()
    assert found == expected
