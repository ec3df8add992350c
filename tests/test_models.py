"""Users' models give the right answers, on every path."""

import dataclasses
import pickle
from typing import NamedTuple

import numpy as np
import pytest
import torch
from scipy import special, stats
from statsmodels.datasets import nile

import smc_reference as reference
from scifuse import paths, smc
from scifuse.bench.model_cases import by_hand
from scifuse.smc import models

NILE = nile.load().data["volume"].to_numpy()
FINAL = ("log_likelihood", "failed_at", "particles", "log_weights")


@smc.model
class Level:
    noise: float = 1469.1**0.5

    def initial(self, rng):
        return rng.normal(1000, 100_000**0.5)

    def transition(self, x, t, rng):
        return rng.normal(x, self.noise)

    def log_likelihood(self, y, x, t):
        return smc.logpdf.normal(y, x, 15099**0.5)


@smc.model
class Guided(Level):
    def proposal(self, x, y, t, rng):
        gain = self.noise**2 / (self.noise**2 + 15099)
        centre, spread = x + gain * (y - x), np.sqrt(gain * 15099)
        new = rng.normal(centre, spread)
        return new, smc.logpdf.normal(new, x, self.noise) - smc.logpdf.normal(new, centre, spread)


def assert_likelihood(found, exact, error=0.0):
    """The mean likelihood is unbiased. `error` is that of `exact`."""
    ratios = np.exp(found - exact)
    assert abs(ratios.mean() - 1) < 4 * np.hypot(ratios.std() / len(ratios) ** 0.5, error) < 0.5


def assert_mean(found, exact):
    assert (abs(found.mean(0) - exact) < 5 * found.std(0) / len(found) ** 0.5).all()


def assert_same(first, second, names=FINAL):
    for name in names:
        np.testing.assert_array_equal(getattr(first, name), getattr(second, name), name)


@pytest.mark.parametrize("model", [Level(), Guided()], ids=["bootstrap", "guided"])
def test_nile(device, model):
    gaps = np.where((np.arange(100) // 20) % 2, np.nan, NILE)
    y = np.stack([NILE, gaps])[..., None]
    r = smc.filter(model, y, num_particles=2048, replicates=40, key=0, device=device)
    assert_likelihood(r.log_likelihood[:, 0], -639.300724)
    assert_likelihood(r.log_likelihood[:, 1], -387.341789)
    assert_mean(
        r.mean[:, :, [0, 27, 99], 0], [[1104.26, 1133.12, 798.37], [1104.26, 1026.12, 798.32]]
    )
    assert r.log_likelihood_terms[:, 1, 20:40] == pytest.approx(0, abs=1e-12)


def test_a_good_proposal_lowers_the_variance(device):
    plain, guided = (
        smc.filter(cls(noise=600), NILE, num_particles=200, replicates=100, key=0, device=device)
        for cls in (Level, Guided)
    )
    assert guided.log_likelihood.std() < plain.log_likelihood.std() / 4


def on_a_grid(grid, law, move, density, y):
    """The exact log-likelihood and means. move(t) is the transition's matrix, or None."""
    total, means, width = 0, [], grid[1] - grid[0]
    for t, value in enumerate(y):
        law = (law if move(t) is None else width * move(t) @ law) * density(value)
        total += np.log(law.sum() * width)
        law = law / (law.sum() * width)
        means.append(width * law @ grid)
    return total, np.array(means)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_volatility(device, dtype):
    rng, grid = np.random.default_rng(0), np.linspace(-8, 6, 400)
    y = rng.normal(size=60) * np.exp(np.sin(np.arange(60) / 9)) * 0.6
    kernel = stats.norm.pdf(grid[:, None], -1.02 + 0.9702 * (grid + 1.02), 0.178)
    first = stats.norm.pdf(grid, -1.02, 0.178 / np.sqrt(1 - 0.9702**2))
    exact, means = on_a_grid(
        grid, first, lambda t: kernel if t else None, stats.norm(0, np.exp(grid / 2)).pdf, y
    )
    r = smc.filter(
        models.StochasticVolatility(),
        y,
        num_particles=4096,
        replicates=40,
        key=0,
        device=device,
        dtype=dtype,
    )
    assert r.mean.dtype == dtype
    assert_likelihood(r.log_likelihood, exact)
    assert_mean(r.mean[..., 0], means)


def test_the_benchmarks_model_by_hand_is_the_same(device):
    y = torch.randn(3, 20, 1, device=device)
    options = {"key": 1, "ess_threshold": 0, "keep": "likelihood"}
    traced = smc.filter(models.StochasticVolatility(), y, num_particles=500, **options)
    written = by_hand(y, 500, options)()
    torch.testing.assert_close(written.particles, traced.particles, rtol=0, atol=1e-4)
    torch.testing.assert_close(written.log_likelihood, traced.log_likelihood, rtol=0, atol=1e-3)


def test_growth(device):
    y = np.array([1.2, 7.9, 0.3, 4.4, 11.5, 2.0, 0.1, 9.6, 14.2, 0.8])
    grid = np.linspace(-40, 40, 801)
    drift = grid / 2 + 25 * grid / (1 + grid**2)

    def move(t):
        return stats.norm.pdf(grid[:, None], drift + 8 * np.cos(1.2 * (t + 1)), 10**0.5)

    exact, means = on_a_grid(
        grid, stats.norm.pdf(grid, 0, 5**0.5), move, stats.norm(grid**2 / 20).pdf, y
    )
    r = smc.filter(models.Growth(), y, num_particles=20_000, replicates=40, key=0, device=device)
    assert_likelihood(r.log_likelihood, exact)
    assert_mean(r.mean[..., 0], means)


def plain_filter(x, move, density, y, rng):
    total = 0
    for value in y:
        x = move(x)
        log_weights = density(value, x)
        total += special.logsumexp(log_weights) - np.log(len(x))
        weights = special.softmax(log_weights)
        mean = weights @ x
        x = x[np.searchsorted(weights.cumsum(), (np.arange(len(x)) + rng.random()) / len(x))]
    return total, mean


def assert_agree(r, runs):
    totals, means = map(np.array, zip(*runs, strict=True))
    exact = special.logsumexp(totals) - np.log(len(totals))
    assert_likelihood(r.log_likelihood, exact, np.exp(totals - exact).std() / len(totals) ** 0.5)
    error = np.sqrt(r.mean[:, -1].var(0) / len(r.mean) + means.var(0) / len(means))
    assert (abs(r.mean[:, -1].mean(0) - means.mean(0)) < 5 * error).all()


def test_bearings(device):
    rng = np.random.default_rng(0)
    y = np.arctan2(2.5 - 0.1 * np.arange(1, 36), -10) + rng.normal(0, 0.03, 35)  # it crosses pi

    def move(x):
        a = rng.normal(0, 0.01, (len(x), 2))
        return x + np.hstack([x[:, 2:] + a / 2, a])

    def density(y, x):
        return stats.norm.logpdf(np.angle(np.exp(1j * y) / (x[:, 0] + 1j * x[:, 1])), 0, 0.03)

    first = rng.normal([-10, 2.5, 0.05, -0.1], [1, 0.5, 0.03, 0.03], (20, 3000, 4))
    r = smc.filter(
        models.BearingsOnly(),
        y,
        num_particles=3000,
        replicates=40,
        key=0,
        device=device,
        dtype="float32",
    )
    assert_agree(r, [plain_filter(x, move, density, y, rng) for x in first])


def test_sir(device):
    rng, y = np.random.default_rng(0), [15, 41, 90, 260, 420, 700, 610, 330, 190, 75]

    def move(x):
        s, i, r, cases = *x.T[:3], 0
        for _ in range(4):
            new, well = (
                rng.binomial(s, 1 - np.exp(-2 * i / 8000 / 4)),
                rng.binomial(i, 1 - np.exp(-1 / 4)),
            )
            s, i, r, cases = s - new, i + new - well, r + well, cases + new
        return np.stack([s, i, r, cases], 1)

    def density(y, x):
        return stats.nbinom.logpmf(y, 10, 10 / (10 + 0.5 * x[:, 3] + 1e-9))

    model = models.SIR(beta=2, gamma=1, population=8000, infected=10, reporting=0.5, substeps=4)
    r = smc.filter(model, y, num_particles=2000, replicates=40, key=0, device=device)
    first = np.tile([7990, 10, 0, 0], (2000, 1))
    assert_agree(r, [plain_filter(first, move, density, y, rng) for _ in range(20)])


def test_counts_stay_exact_in_any_type(device):
    people = 8_000_000_001
    model = models.SIR(beta=2, gamma=1, population=people, infected=30_000_001)
    r = smc.filter(model, [np.nan] * 3, num_particles=100, key=0, device=device, dtype="float32")
    assert (r.particles[:, :3].sum(1) == people).all()
    assert len(np.unique(r.particles[:, 0] % 4)) == 4


@pytest.mark.parametrize("count", [1, 50, 130, 1000, 2500, 17_000])
@pytest.mark.parametrize("name", ["volatility", "bearings", "sir"])
def test_same_bits_on_every_path_and_in_pieces(device, name, count):
    model, y, dtype = {
        "volatility": (models.StochasticVolatility(), [0.3, np.nan, -1, 2, 0.1], "float32"),
        "bearings": (models.BearingsOnly(), [2.9, 2.91, np.nan, 2.93, 2.94], "float32"),
        "sir": (
            models.SIR(beta=2, gamma=1, population=900, infected=30),
            [70, 130, np.nan, 150, 90],
            None,
        ),
    }[name]
    options = {"num_particles": count, "key": 5, "device": device, "dtype": dtype}
    filters = 3 if count > 1000 or device == "cpu" else 150
    whole = smc.filter(model, y, replicates=filters, keep="history", **options)
    for path in paths.smc_paths():
        with paths.prefer(smc=path):
            r = smc.filter(model, [], first_filter=2, **options)
            for piece in (y[:1], y[1:4], y[4]):
                r = smc.filter(model, piece, start=pickle.loads(pickle.dumps(r)))
            for field in FINAL:
                np.testing.assert_array_equal(getattr(r, field), getattr(whole, field)[2], field)

            # A step from equal weights predicts as the series did.
            history, t = whole.history, 3
            before = np.take_along_axis(
                history.particles[:, t - 1], history.ancestors[:, t, :, None], 1
            )
            s = smc.step(
                model, before, np.zeros(count, before.dtype), np.nan, key=5, t=t, device=device
            )
            np.testing.assert_array_equal(s.particles, history.particles[:, t])


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(7, "float32"), (12, "float32"), (9, "float64"), (19, "float32"), (17, "float64")],
)
def test_wide_rows_stay_whole(smc_device, size, dtype):
    """Each component is the level times a power of two, and so rounds alike."""
    powers = 2.0 ** np.arange(size)

    @smc.model
    class Doublings(Level):
        def initial(self, rng):
            return super().initial(rng) * powers

        def transition(self, x, t, rng):
            return x + rng.normal(0, self.noise) * powers

        def log_likelihood(self, y, x, t):
            return super().log_likelihood(y, x[-1] / powers[-1], t)

    model, options = Doublings(), {"key": 2, "device": smc_device}
    many = 16 if smc_device == "cpu" else 150
    for count, filters in ((100, 150), (1000, 16), (2500, many), (17_000, 3)):
        r = smc.filter(
            model, NILE[:28], num_particles=count, replicates=filters, dtype=dtype, **options
        )
        s = smc.step(model, r.particles, r.log_weights, NILE[28], t=28, **options)
        for rows in (r.particles, r.mean, s.particles):
            np.testing.assert_array_equal(rows, rows[..., :1] * powers)
        # The Kalman filter's means.
        assert r.mean[:, 27, 0].mean() == pytest.approx(1133.12, abs=3)
        assert s.particles[..., 0].mean() == pytest.approx(1037.22, abs=5)


class Tracked(NamedTuple):
    clock: float
    previous: float
    covariate: float
    turns: int
    odd: bool


@smc.model
class Clocked:
    """It records what it is given. The inputs are two calendar times."""

    times: smc.Vector
    values: smc.Vector

    def initial(self):
        return Tracked(0, 0, 0, 0, False)

    def transition(self, x, u, y_prev, t):
        steps = np.ceil((u[1] - u[0]) * 365.25)
        dt = (u[1] - u[0]) / steps

        def body(i, carry):
            time, total = carry
            return time + dt, total + np.interp(time, self.times, self.values) * (1 + 0 * x.clock)

        end, total = smc.loop(steps, body, (u[0], 0))
        return Tracked((end - 2020) * 1e3, y_prev, total / steps, 1.0 * steps, x.odd ^ (t % 2 == 1))

    def log_likelihood(self, y):
        return 0

    def observe(self, x, y_prev, rng):
        return 2 * y_prev + 1


@smc.model
class Turns:
    count: int

    def initial(self, rng):
        return rng.random(), 0.0

    def transition(self, x, t):
        def body(i, total):
            return total + np.where(i % 2 == 0, np.sin(i + self.count), np.sqrt(i + t)) * x[0]

        return x[0], smc.loop(self.count * t, body, 0)

    def log_likelihood(self):
        return 0


def test_loops_of_any_length(device):
    counts = [0, 1, 16, 17, 50]
    x = smc.filter(Turns(count=counts), [0] * 3, num_particles=9, device=device).particles
    for count, own in zip(counts, x, strict=True):
        np.testing.assert_allclose(
            own[:, 1], Turns(count=count).transition(own.T, 2)[1], rtol=1e-13
        )


def test_inputs_covariates_and_irregular_steps(device):
    edges = 2020 + np.array([0, 1e-5, 0.004, 0.005, 0.1])
    u, y = np.stack([edges[:-1], edges[1:]], 1), np.array([5.0, 6, 7, 8])
    model = Clocked(times=2020 + np.array([0, 0.001, 0.0045, 0.02]), values=[0, 1, -1, 3])
    options = {"num_particles": 5, "key": 0, "device": device, "dtype": "float32"}
    r = smc.filter(model, y, inputs=u, **options)
    assert r.mean.dtype == "float32"
    for t in (1, 2, 3):
        steps = int(np.ceil(np.diff(u[t])[0] * 365.25))
        covariate = np.interp(
            np.linspace(*u[t], steps, endpoint=False), model.times, model.values
        ).mean()
        np.testing.assert_allclose(
            r.mean[t], [(u[t, 1] - 2020) * 1e3, y[t - 1], covariate, steps, t < 3], 1e-6
        )

    first = smc.filter(model, y[:2], inputs=u[:2], **options)
    assert_same(smc.filter(model, y[2:], inputs=u[2:], start=first), r)
    assert_same(smc.filter(model, y, inputs=u, covariance=True, **options), r, (*FINAL, "mean"))
    s = smc.step(
        model,
        first.particles,
        first.log_weights,
        7,
        inputs=u[2],
        y_prev=6,
        t=2,
        device=device,
        dtype="float32",
    )
    np.testing.assert_array_equal(s.particles[0], r.mean[2])
    backwards = smc.filter(model, y, inputs=u[:, ::-1], **options)
    assert np.isnan(backwards.mean[[1, 3], 0]).all()

    # A simulation feeds back its own observations, from the last real one.
    ahead = smc.simulate(model, 2, inputs=u[2:], start=first, num_paths=3)
    np.testing.assert_array_equal(ahead.observations[..., 0], [[13, 27]] * 3)
    np.testing.assert_array_equal(ahead.states[..., 1], [[6, 13]] * 3)
    fresh = smc.simulate(model, 3, inputs=u[:3], y_prev=0, device=device, dtype="float32")
    np.testing.assert_array_equal(fresh.observations[:, 0], [1, 3, 7])


class Pose(NamedTuple):
    distance: float
    heading: float


@smc.model
class Compass:
    spread: float
    angles = ("heading",)

    def initial(self, rng):
        return Pose(rng.normal(2), smc.wrap(rng.normal(np.pi, self.spread)))

    def transition(self, x):
        return x

    def log_likelihood(self, y, x):
        return smc.logpdf.normal(y, x.distance)

    def moments(self, x):
        return x.distance**2, x.distance > 2 * self.spread


def test_angles_and_expectations(device):
    model = Compass(spread=0.5)
    options = {"num_particles": 50_000, "key": 0, "device": device, "expect": model.moments}
    r = smc.filter(model, [np.nan, 0], covariance=True, quantiles=[0.16, 0.84], **options)
    assert (r.particles.shape, r.mean.shape) == ((50_000, 2), (2, 2))
    np.testing.assert_allclose(abs(r.mean), [[2, np.pi], [1, np.pi]], atol=0.02)
    np.testing.assert_allclose(r.variance, [[1, 0.25], [0.5, 0.25]], atol=0.02)
    np.testing.assert_allclose(r.covariance[:, 1, 1], 0.25, atol=0.01)
    np.testing.assert_allclose(np.diff(r.quantiles[..., 1]), 1, atol=0.03)
    np.testing.assert_allclose(r.expectation, [[5, stats.norm.cdf(1)], [1.5, 0.5]], rtol=0.02)

    r.particles, r.log_weights = (
        np.array([[0, np.radians(179)], [0, np.radians(-179)]]),
        np.zeros(2),
    )
    moved = smc.filter(model, np.nan, start=r, expect=model.moments)
    assert abs(np.degrees(moved.mean[0, 1])) == pytest.approx(180)
    assert np.degrees(moved.variance[0, 1] ** 0.5) == pytest.approx(1, rel=1e-3)
    stored = pickle.loads(pickle.dumps(moved))
    assert_same(stored, moved, (*FINAL, "mean", "variance", "expectation"))
    assert_same(
        smc.filter(model, 1, start=stored, keep="likelihood"),
        smc.filter(model, 1, start=moved, expect=model.moments),
    )


def test_batches_tensors_and_failure(device):
    rho = torch.tensor([0.9, 1.5, 0.5], device=device)
    model, y = models.StochasticVolatility(rho=rho), torch.randn(2, 1, 30, 1, device=device)
    r = smc.filter(model, y, num_particles=300, key=0)
    assert (r.mean.shape, r.mean.dtype, r.mean.device) == ((2, 3, 30, 1), torch.float32, y.device)
    assert r.failed_at.tolist() == [[-1, 0, -1]] * 2
    alone = smc.filter(
        dataclasses.replace(model, rho=np.float32(0.5)),
        y[1, 0].cpu().numpy(),
        num_particles=300,
        key=0,
        first_filter=5,
        device=device,
    )
    np.testing.assert_array_equal(r.mean[1, 2].cpu(), alone.mean)
    rho[1] = 0.7  # tensors are read at every call
    assert smc.filter(model, y, num_particles=300, key=0).failed_at.max() == -1

    learned = models.StochasticVolatility(rho=rho.requires_grad_())
    with pytest.raises(NotImplementedError, match="biased"):
        smc.filter(learned, y, num_particles=300, key=0).mean.sum().backward()


def test_cuda_graph(cuda):
    model, y = models.StochasticVolatility(), torch.randn(30, device=cuda)
    smc.filter(model, y, num_particles=300, key=0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        r = smc.filter(model, y, num_particles=300, key=1)
    y.mul_(2)
    graph.replay()
    torch.testing.assert_close(
        r.mean, smc.filter(model, y, num_particles=300, key=1).mean, rtol=0, atol=0
    )


def test_under_torch_compile(device):
    def likelihood(y):
        return (
            smc.filter(
                models.StochasticVolatility(), 2 * y, num_particles=300, key=1
            ).log_likelihood
            + 1
        )

    y = torch.randn(30, device=device)
    assert torch.compile(likelihood, backend="eager")(y) == likelihood(y)


@smc.model
class Noise:
    """Normals in a group of four, in a shared group, in a loop and at the start."""

    def initial(self, rng):
        return tuple(rng.normal(size=8))

    def transition(self, x, rng):
        looped = smc.loop(12, lambda i, c: (c[1], rng.normal()), (0, 0))
        return (*rng.normal(size=5), *looped, by_inversion(rng))

    def log_likelihood(self):
        return 0


def by_inversion(rng):
    return special.ndtri(rng.random())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_noise_is_independent(device, dtype):
    r = smc.filter(
        Noise(),
        [0] * 3,
        num_particles=128 * 400,
        replicates=2,
        key=0,
        ess_threshold=0,
        keep="history",
        device=device,
        dtype=dtype,
    )
    z = r.history.particles
    assert stats.kstest(z.ravel()[::7], "norm").pvalue > 1e-4
    # Across filters, times, components, and the particles that share a draw.
    columns = z.reshape(2, 3, 400, 4, 32, 8).transpose(0, 1, 3, 5, 2, 4).reshape(192, -1)
    for values in (columns, columns**2):
        assert abs(np.corrcoef(values) - np.eye(192)).max() < 5.5 / 12_800**0.5


def test_the_first_four_normals_are_the_built_in_models(device):
    r = smc.filter(Noise(), [0, 0], num_particles=70, key=9, ess_threshold=0, device=device)
    # The loop comes first, and takes twelve groups.
    normals, _ = reference.draws(9, 1, 0, 70, 52, torch.float64)
    np.testing.assert_allclose(r.particles[:, :4], normals[:, 48:], atol=1e-12)


def test_a_filter_with_a_simulations_key_does_not_know_its_path(device):
    built_in = smc.LinearGaussian(A=1, C=1, Q=1, R=1, initial_mean=0, initial_cov=1)
    for model in (models.StochasticVolatility(), built_in):
        s = smc.simulate(model, 5, key=0, device=device)
        r = smc.filter(
            model, s.observations, num_particles=200, key=0, keep="history", device=device
        )
        assert not np.isin(s.states, r.history.particles).any()


def test_simulate(device):
    model = models.StochasticVolatility(mu=[0, -2], rho=0.8, sigma=0.6)
    s = smc.simulate(model, 3, num_paths=50_000, key=0, device=device)
    assert s.states.shape == s.observations.shape == (2, 50_000, 3, 1)
    x, y = s.states[1, ..., 0], s.observations[1, ..., 0]
    np.testing.assert_allclose(
        np.cov(x.T), 0.8 ** abs(np.arange(3)[:, None] - np.arange(3)), atol=0.03
    )
    assert stats.kstest((y / np.exp(x / 2)).ravel(), "norm").pvalue > 1e-4
    assert smc.simulate(model, 4, device=device).states.shape == (2, 4, 1)

    r = smc.filter(model, [3, 4], num_particles=5000, key=0, device=device)
    ahead = smc.simulate(model, 2, start=r, num_paths=50_000, key=0).states[..., 0].mean(1)
    mu = np.array([[0], [-2]])
    np.testing.assert_allclose(ahead, mu + (r.mean[:, -1] - mu) * [0.8, 0.64], atol=0.03)


@pytest.mark.parametrize("tensors", [False, True])
def test_simulate_the_built_in_model(device, tensors):
    R = np.array([[[1, 0.5], [0.5, 2]]]) * np.arange(1, 5)[:, None, None]
    C = torch.tensor([[1.0], [2]], device=device).double() if tensors else [[1], [2]]
    model = smc.LinearGaussian(
        A=0.5,
        C=C,
        Q=1,
        R=R,
        observation_offset=[0, 3],
        initial_mean=4,
        initial_cov=2,
        time_varying="R",
    )
    r = smc.filter(model, np.full((2, 2), np.nan), num_particles=100_000, key=0, device=device)
    for start, t in ((None, 1), (r, 3)):
        x, y = (
            torch.as_tensor(a[:, 1]).cpu().numpy()
            for a in smc.simulate(model, 2, num_paths=100_000, start=start, key=0, device=device)
        )
        assert x.mean() == pytest.approx(4 / 2**t, abs=0.02)
        joint = np.cov(np.hstack([x, y - x * [1, 2] - [0, 3]]).T)
        np.testing.assert_allclose(joint[1:], np.hstack([[[0], [0]], R[t]]), rtol=0.03, atol=0.04)


@pytest.mark.parametrize("threshold", [0.6, 1])
def test_few_filters_of_a_heavy_model_have_the_bits_of_resident_ones(cuda, threshold):
    """They are advanced in spans, on more blocks than there are tiles."""
    model = models.SIR(beta=0.9, gamma=0.3, population=5000, infected=20, substeps=8)
    y = smc.simulate(model, 7, num_paths=3, key=0).observations.astype(float)
    y[1, 4] = -1

    def run():
        options = {"key": 1, "device": cuda, "ess_threshold": threshold, "keep": "history"}
        r = smc.filter(model, y, num_particles=2100, **options)
        s = smc.step(model, r.particles, r.log_weights, y[:, -1], key=2, t=7, device=cuda)
        return [*(getattr(r, name) for name in (*FINAL, "mean", "variance")), *r.history, *s]

    with paths.prefer(smc="resident"):
        expected = run()
    np.testing.assert_equal(run(), expected)
