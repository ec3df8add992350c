"""The filter on JAX arrays. Its bits are those of the same call on NumPy's, on the same device."""

# ruff: noqa: F811

import dataclasses
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import stats
from statsmodels.datasets import nile

from jax_helpers import custom_calls, jax_device, run_blocks  # noqa: F401
from scifuse import paths, smc
from series_reference import FINAL, KEY, SUMMARIES, random_inputs, random_model, random_series
from test_process import python

NILE = nile.load().data["volume"].to_numpy()
JAX_KEY = np.array(divmod(KEY, 2**32), np.uint32)


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def real(request):
    with jax.enable_x64(request.param):
        yield "float64" if request.param else "float32"


@smc.model
class Driven:
    """It uses the time and the last observation, and has an angle."""

    pull: float
    angles = (1,)

    def initial(self, rng):
        return rng.normal(), 0.5

    def transition(self, x, t, y_prev, rng):
        return rng.normal(self.pull * x[0] + np.cos(t), 1), x[1] + np.where(
            y_prev[0] > 0, 0.25, -0.5
        )

    def log_likelihood(self, y, x):
        return smc.logpdf.normal(y[0], x[0], 1)


def _square(x):
    return x[0] ** 2


def assert_same(found, expected):
    """But for the rounding of what JAX cannot hold."""
    for own, truth in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert isinstance(own, jax.Array)
        assert own.dtype == jax.dtypes.canonicalize_dtype(truth.dtype)
        np.testing.assert_array_equal(own, np.asarray(truth).astype(own.dtype), strict=True)


def fields(result, names=("log_likelihood", "failed_at", "particles", *SUMMARIES)):
    return [getattr(result, name) for name in names]


def stacked(results):
    return jax.tree.map(lambda *each: np.stack(each), *results)


def test_the_niles_likelihood(jax_device, real):
    model = smc.LinearGaussian(A=1, C=1, Q=1469.1, R=15099, initial_mean=1000, initial_cov=1e5)
    result = smc.filter(model, jnp.asarray(NILE), num_particles=20_000, key=jax.random.key(0))
    assert result.log_likelihood == pytest.approx(-639.300724, abs=0.3)
    assert (result.mean.dtype, result.mean.device) == (real, jax_device)


def test_a_series_with_every_output(jax_device, device, real):
    model = random_model(3, 2, 5, varying=("A", "R"))
    y, u = random_series((2,), 5, 2), random_inputs((), 5)
    options = {"num_particles": 300, "keep": "history", "replicates": 3, "first_filter": 7}
    options |= {"scheme": "residual", "covariance": True, "quantiles": [0.1, 0.5]}
    expected = smc.filter(model, y, inputs=u, key=KEY, device=device, dtype=real, **options)

    def run(model, y, key):
        return smc.filter(model, y, inputs=u, key=key, **options)

    mapped = jax.vmap(jax.jit(run), (None, None, 0))(model, y, JAX_KEY[None])
    for found in (run(model, jnp.asarray(y), KEY), jax.tree.map(lambda x: x[0], mapped)):
        assert_same(fields(found), fields(expected))
        assert_same(found.history[::2], expected.history[::2])
        for name in ("log_weights", "covariance", "quantiles"):
            np.testing.assert_allclose(getattr(found, name), getattr(expected, name), 1e-5, 1e-5)
            assert getattr(found, name).dtype == real
        np.testing.assert_allclose(found.history[1], expected.history[1], 1e-5, 1e-5)
        assert found.sample(5, key=1).shape == (3, 2, 5, 3)


def test_keeping_the_last_step(jax_device, device):
    y = random_series((2,), 5, 1, missing=0).astype(np.float32)
    options = {"num_particles": 300, "key": KEY, "covariance": True, "expect": _square}

    @jax.jit
    def run(y):
        result = smc.filter(Driven(pull=0.5), y, keep="last", **options)
        return result.covariance, fields(result, (*SUMMARIES, "expectation"))

    covariance, found = run(jnp.asarray(y))
    whole = smc.filter(Driven(pull=0.5), y, device=device, **options)
    for own, truth in zip(found, fields(whole, (*SUMMARIES, "expectation")), strict=True):
        np.testing.assert_allclose(own, truth[:, -1:], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(covariance, whole.covariance[:, -1:], atol=1e-5)


def test_every_kind_of_key(jax_device, device):
    weights = np.random.default_rng(0).normal(size=50).astype("float32")
    expected = smc.resample(weights, key=5, t=3, device=device)
    for key in (jax.random.key(5), jax.random.PRNGKey(5), jnp.array(5)):
        assert_same(smc.resample(weights, key=key, t=3), expected)
        assert_same(jax.jit(lambda k, t: smc.resample(weights, key=k, t=t))(key, 3), expected)
    others = [jax.random.key(seed, impl="rbg") for seed in (0, 1)]
    assert len({smc.resample(weights, key=key).ancestors.tobytes() for key in others}) == 2
    draws = smc.resample(jnp.array([0, 0, 0, -jnp.inf]), uniform=jnp.array(1 - 2**-24))
    np.testing.assert_array_equal(draws.ancestors, [0, 1, 2, 2])


# A warp, a block, a cluster and tiles for each filter, and the model of run-time size.
SIZES = [(20, 2, None), (700, 4, None), (3000, 4, None), (3000, 4, "tiled"), (100, 17, None)]


@pytest.mark.parametrize(("count", "size", "path"), SIZES)
def test_vmap_equals_a_loop(jax_device, device, count, size, path):
    """Keys and times vary along the outer axis, a parameter along the inner, and each call has a
    batch of its own."""
    model, y = random_model(size, 2, controls=0), random_series((2,), 3, 2)
    particles = np.random.default_rng(0).normal(size=(count, size))
    seeds, times, scales = np.array([3, 4, 3]), np.array([0, 9, 2]), np.array([1, 0.5])

    def run(key, t, scale, **options):
        own = dataclasses.replace(model, A=scale * model.A)
        options |= {"key": key, "dtype": "float32"}
        step = smc.step(own, particles, np.zeros(count), y[:, 0], t=t, first_filter=t, **options)
        series = smc.filter(own, y, num_particles=count, **options)
        return step, fields(series), smc.resample(particles[:, 0], t=t, **options)

    mapped = jax.vmap(jax.vmap(run, (None, None, 0)), (0, 0, None))
    arguments = jax.vmap(jax.random.key)(seeds), times, scales
    with paths.prefer(smc=path):
        pairs = zip(seeds, times, strict=True)
        expected = [stacked([run(*pair, s, device=device) for s in scales]) for pair in pairs]
        assert_same(jax.jit(mapped)(*arguments), stacked(expected))
        assert custom_calls(mapped, *arguments) == 3


def test_many_keys(jax_device, device):
    """More filters than a GPU has blocks, for which it has other kernels and launches."""
    model, count = random_model(4, 2, controls=0), 3000 if device == "cuda" else 30
    arrays = [np.zeros(shape, "float32") for shape in ((1024, 4), 1024, 2)]
    y = random_series((), 4, 2)

    def run(key, **options):
        options |= {"key": key, "dtype": "float32"}
        step = smc.step(model, *arrays, t=key % 3, **options)
        series = smc.filter(model, y[:0], num_particles=2048, ess_threshold=1, **options)
        for piece in (y[:2], y[2:]):
            series = smc.filter(model, piece, start=series)
        return step, fields(series)

    found = jax.jit(jax.vmap(run))(jnp.arange(count))
    for seed in (0, count // 2 + 1, count - 1):
        assert_same(jax.tree.map(lambda x, k=seed: x[k], found), run(seed, device=device))


@pytest.mark.parametrize("built_in", [True, False])
def test_a_scan_of_steps(jax_device, device, built_in):
    model = random_model(2, 1, 4, ("A", "Q"), controls=0) if built_in else Driven(pull=0.5)
    y = random_series((), 5, 1, missing=0).astype("float32")

    def advance(state, row, key=JAX_KEY, **options):
        t, now, before = row
        options |= {"y_prev": None if built_in else before, "dtype": "float32"}
        result = smc.step(model, *state, now, key=key, t=t, **options)
        return result[:2], result

    state = first = np.zeros((200, 2), "float32"), np.zeros(200, "float32")
    rows, expected = (np.arange(4), y[1:], y[:-1]), []
    for row in zip(*rows, strict=True):
        state, result = advance(state, row, KEY, device=device)
        expected.append(result)
    assert_same(jax.lax.scan(advance, first, rows)[1], stacked(expected))


@pytest.mark.parametrize(("count", "size", "path"), [*SIZES[:4], (200, None, None)])
def test_a_scan_of_pieces_equals_one_run(jax_device, device, count, size, path):
    """Under `vmap`, from a result that has seen nothing, and with a filter that fails."""
    model = random_model(size, 1, 6, ("C",), controls=0) if size else Driven(pull=0.5)
    y = random_series((2,), 6, 1).astype("float32")
    y[1, 3] = 1e30
    options = {"num_particles": count, "keep": "likelihood", "dtype": "float32"}

    def in_pieces(model, y, key):
        first = smc.filter(model, y[:0], key=key, ess_threshold=1, **options)
        pieces = y.reshape(3, 2, 1)
        return jax.lax.scan(lambda r, own: (smc.filter(model, own, start=r), None), first, pieces)[
            0
        ]

    names = FINAL[:3]
    with paths.prefer(smc=path):
        found = jax.jit(jax.vmap(in_pieces, (None, 0, 0)))(model, y, jnp.arange(2))
        options |= {"ess_threshold": 1, "device": device}
        whole = [fields(smc.filter(model, y[k], key=k, **options), names) for k in range(2)]
    assert_same(fields(found, names), stacked(whole))
    np.testing.assert_array_equal([found.t, found.failed_at], [[6, 6], [-1, 3]])


def test_float64_goes_on_exactly_without_x64(jax_device, device):
    model, y = random_model(2, 1, controls=0), random_series((), 6, 1)
    options = {"num_particles": 100, "dtype": "float64"}
    first = smc.filter(model, y[:3], key=jax.random.key(1), **options)
    found = jax.jit(lambda start: smc.filter(model, y[3:], start=start))(first)
    expected = smc.filter(model, y, key=1, device=device, **options)
    assert_same(fields(found, FINAL[:3]), fields(expected, FINAL[:3]))
    copied = smc.filter(model, y[3:], start=pickle.loads(pickle.dumps(first)))
    assert_same(copied.particles, expected.particles)
    on_host = smc.filter(model, y[3:], start=jax.device_get(first), device=device)
    np.testing.assert_equal(fields(on_host, FINAL), fields(expected, FINAL))


def test_a_result_can_be_steered_and_is_not_changed_by_reading(jax_device):
    model = smc.LinearGaussian(A=1, C=1, Q=0, R=1, initial_mean=0, initial_cov=1)
    result = smc.filter(model, jnp.zeros(2), num_particles=50, key=0)
    structure = jax.tree.structure(result)
    jax.jit(lambda: result.log_weights)()
    assert np.exp(result.log_weights).sum() == pytest.approx(1, abs=1e-5)
    assert jax.tree.structure(result) == structure

    @jax.jit
    def steered(result):
        result.particles = jnp.arange(50.0)[:, None]
        result.log_weights = jnp.where(jnp.arange(50) == 3, 0, -jnp.inf)
        return smc.filter(model, 3.0, start=result)

    found = steered(result)
    assert found.mean[0, 0] == 3
    assert found.log_likelihood_terms[0] == pytest.approx(-0.918939, abs=1e-6)


def test_a_users_model(jax_device, device, real):
    y = random_series((), 6, 1).astype(real)

    def run(model, key, **options):
        result = smc.filter(model, y, num_particles=200, key=key, **options)
        return fields(result, (*FINAL[:3], "ess")), result.mean

    found = jax.vmap(run, (0, None))(Driven(pull=jnp.array([0.5, 0.25])), jax.random.key(2))
    expected = stacked([run(Driven(pull=pull), 2, device=device) for pull in (0.5, 0.25)])
    assert_same(found[0], expected[0])
    np.testing.assert_allclose(found[1], expected[1], 1e-5, 1e-5)


def test_other_values_compile_nothing():
    y, events = jnp.zeros((6, 1)), []
    smc.filter(Driven(pull=0.5), y, num_particles=200, key=0)

    def listen(name, *_, **__):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        smc.filter(Driven(pull=0.7), y, num_particles=200, key=1, first_filter=2)
        assert not events
        smc.filter(Driven(pull=0.7), y, num_particles=199, key=1)
        assert events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_simulate_smooth_and_logpdf(jax_device, device):
    model = random_model(2, 2, 8, ("C",), controls=0)
    options = {"dtype": "float32", "num_paths": 3}

    def run(key, **where):
        past = smc.simulate(model, 5, key=key, dtype="float32", **where)
        start = smc.filter(
            model, np.zeros((5, 2)), num_particles=50, key=key, dtype="float32", **where
        )
        return past, smc.simulate(model, 3, key=key, start=start, **options, **where)

    found, expected = jax.jit(run)(jax.random.key(4)), run(4, device=device)
    assert_same(found[0].states, expected[0].states)
    for own, truth in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(own, truth, 1e-5, 1e-5)

    y = found[0].observations
    smoothed = smc.smooth(model, y, num_particles=2000, key=jax.random.key(0))
    truth = smc.smooth(
        model, np.asarray(y), num_particles=2000, key=0, dtype="float32", device=device
    )
    assert isinstance(smoothed.paths, jax.Array)
    np.testing.assert_allclose(smoothed.mean, truth.mean, atol=0.02)
    with pytest.raises(TypeError, match="outside jax"):
        jax.jit(lambda y: smc.smooth(model, y, num_particles=10, key=0))(y)

    densities = jax.jit(jax.vmap(smc.logpdf.poisson))(jnp.array([0, 2]), jnp.array([1.0, 3.0]))
    np.testing.assert_allclose(densities, [-1, math.log(4.5) - 3], 1e-6)


@pytest.mark.parametrize("t", [0, 2])
def test_a_steps_gradients_equal_torchs(jax_device, device, t):
    model = random_model(3, 2)
    given = {name: getattr(model, name) for name in ("A", "B", "state_offset")}
    given |= {"x": np.random.default_rng(0).normal(size=(2, 40, 3)), "u": np.array([0.3, -1])}

    def loss(given, t):
        own = dataclasses.replace(
            model, **{name: given[name] for name in ("A", "B", "state_offset")}
        )
        arrays = given["x"], np.zeros(40), [0.1, 0.2]
        moved = smc.step(own, *arrays, inputs=given["u"], key=1, t=t, dtype="float32").particles
        return (moved**3).sum() + smc.resample(given["x"][..., 0], key=0).log_total.sum()

    leaves = {name: torch.tensor(x, device=device, requires_grad=True) for name, x in given.items()}
    exact = torch.autograd.grad(loss(leaves, t), list(leaves.values()), materialize_grads=True)
    found = jax.jit(jax.grad(loss))(given, t)
    for name, truth in zip(given, exact, strict=True):
        np.testing.assert_allclose(found[name], truth.cpu(), 1e-4, 1e-4)


def test_the_niles_score(jax_device):
    def log_likelihood(noises, key):
        model = smc.LinearGaussian(A=1, C=1, initial_mean=1000, initial_cov=1e5, **noises)
        return smc.filter(model, NILE, num_particles=8000, key=key).log_likelihood

    keys = jax.random.split(jax.random.key(0), 32)
    found = jax.jit(jax.vmap(jax.grad(log_likelihood), (None, 0)))({"Q": 3e3, "R": 1e4}, keys)
    for name, kalmans in {"Q": 3.752243e-4, "R": 9.816645e-4}.items():
        error = found[name].std() / 32**0.5
        assert abs(found[name].mean() - kalmans) < 4.5 * error < kalmans / 2


@smc.model
class Level:
    start: float
    noise: float

    def initial(self, rng):
        return rng.normal(self.start, self.noise)

    def transition(self, x):
        return x

    def log_likelihood(self, y, x):
        return smc.logpdf.normal(y, x, 1)


def test_the_gradient_by_a_users_model(jax_device):
    """One filter has a draw with no spread, which needs the second estimate, and one fails."""

    def loss(model):
        y = jnp.array([2.0, 2.0, 1e30])[:, None]
        run = jax.vmap(lambda own, y: smc.filter(own, y, num_particles=20_000, key=0))
        return run(model, y).log_likelihood[:2].sum()

    model = Level(start=jnp.array([0.5] * 3), noise=jnp.array([1.0, 0, 1]))
    found = jax.jit(jax.grad(loss))(model)
    np.testing.assert_allclose(found.start, [0.75, 1.5, 0], atol=0.03)
    np.testing.assert_allclose(found.noise, [1.5**2 / 4 - 0.5, 0, 0], atol=0.05)

    def eagerly(model):
        result = smc.filter(model, 2.0, num_particles=20_000, key=0)
        return result.log_likelihood, result

    found, result = jax.grad(eagerly, has_aux=True)(Level(start=0.5, noise=0.0))
    assert (found.start, result.mean[0, 0]) == pytest.approx((1.5, 0.5))


def test_other_gradients_are_refused():
    def model(**changes):
        return smc.LinearGaussian(
            **{"A": 1, "C": 1, "Q": 1, "R": 1, "initial_mean": 0, "initial_cov": 1} | changes
        )

    def series(model, y=(0.0,), **options):
        return smc.filter(model, jnp.asarray(y), num_particles=8, key=0, **options)

    def step(model):
        return smc.step(model, jnp.zeros((8, 1)), np.zeros(8), [0.0], key=0, t=1)

    cases = [
        lambda a: series(model(A=a)).mean,
        lambda a: series(model(A=a)).particles,
        lambda a: series(model(), a).log_likelihood,
        lambda a: series(model(A=a), a).log_likelihood,
        lambda a: series(model(A=a), start=series(model())).log_likelihood,
        lambda a: series(model(), start=series(model(A=a), dtype="float64")).log_likelihood,
        lambda a: step(model(R=a)).log_likelihood,
        lambda a: step(model(Q=a)).particles,
        lambda a: smc.step(Level(start=a, noise=1), [[0.0]], [0], 0.0, key=0, t=1).particles,
    ]
    for case in cases:
        with pytest.raises(NotImplementedError, match="has no gradient"):
            jax.eval_shape(jax.grad(lambda a, case=case: case(a).sum()), 0.5)


def test_bad_input_is_refused_while_tracing():
    model, key = random_model(2, 2, 3, ("A",), controls=0), jax.random.key(0)
    cases = [
        (ValueError, r"observations has shape \[3, 5\]", (3, 5), {}),
        (ValueError, "A varies over 3 times; expected at least 4", (4, 2), {}),
        (ValueError, "scheme is 'best'", (3, 2), {"scheme": "best"}),
        (ValueError, "first_filter is -1", (3, 2), {"first_filter": -1}),
        (TypeError, "key is required", (3, 2), {"key": None}),
        (TypeError, "key has type float32", (3, 2), {"key": jnp.zeros(2)}),
        (ValueError, r"key has shape \(2,\)", (3, 2), {"key": jax.random.split(key)}),
        (ValueError, "jax.device_put", (3, 2), {"device": "cpu"}),
    ]
    for error, message, shape, options in cases:
        with pytest.raises(error, match=message):
            jax.eval_shape(
                lambda y, own=options: smc.filter(model, y, num_particles=8, **{"key": key} | own),
                jnp.zeros(shape),
            )
    empty = smc.filter(model, jnp.zeros((0, 3, 2)), num_particles=8, key=key)
    assert empty.mean.shape == (0, 3, 2)


def test_a_bad_covariance(jax_device, device):
    def run():
        model = smc.LinearGaussian(A=1, C=1, Q=1, R=jnp.array(-1.0), initial_mean=0, initial_cov=1)
        return int(smc.filter(model, [0], num_particles=8, key=0).failed_at)

    if device == "cuda":
        assert run() == 0
        return
    with pytest.raises(jax.errors.JaxRuntimeError, match="INVALID_ARGUMENT: R "):
        run()


def test_jax_imported_last_on_two_devices():
    program = """
import sys, numpy as np, scifuse
from scifuse import smc
model = smc.LinearGaussian(A=1., C=1., Q=1., R=1., initial_mean=0., initial_cov=1.)
weights = scifuse.OpmWeights(norm_weight=np.ones(3), a_weight=np.eye(3), b_weight=np.eye(3),
                             out_weight=np.ones((2, 9)).cumsum(1))
assert not {"torch", "jax"} & set(sys.modules)
import jax
jax.config.update("jax_num_cpu_devices", 2)
assert len(jax.tree.leaves((model, weights))) == 10
assert not any("scifuse" in repr(finder) for finder in sys.meta_path)

def split(run, *specs):
    mesh, each = jax.sharding.Mesh(jax.devices("cpu"), "x"), jax.P("x")
    return jax.jit(jax.shard_map(run, mesh=mesh, in_specs=(each, *specs), out_specs=each))

def run(y, first=0):
    return smc.filter(model, y, num_particles=50, key=0, first_filter=first).particles

y = np.random.default_rng(0).normal(size=(4, 5, 3)).astype("float32")
parts = split(lambda y: run(y, 2 * jax.lax.axis_index("x")))(y[..., :1])
np.testing.assert_array_equal(parts, run(y[..., :1]))

def opm(msa, weights):
    return scifuse.outer_product_mean(msa, None, weights, convention="boltz")

found = [jax.grad(lambda w: f(y[:, None], w).sum())(weights) for f in (opm, split(opm, jax.P()))]
np.testing.assert_allclose(found[0].a_weight, found[1].a_weight, 1e-4, 1e-3)
"""
    python("-c", program)


def test_fitting_takes_jax_arrays():
    model = smc.LinearGaussian(A=0.5, C=1, Q=1, R=1, initial_mean=0, initial_cov=1)
    options = {"priors": {"A": stats.uniform()}, "num_particles": 20, "dtype": "float32"}
    options |= {"num_chains": 2, "num_warmup": 0, "num_draws": 10}
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        found = smc.pmmh(model, jnp.ones(5), key=jax.random.key(3), **options)
    expected = smc.pmmh(model, np.ones(5), key=3, **options)
    np.testing.assert_array_equal(found.posterior["A"], expected.posterior["A"])


def test_the_manual():
    run_blocks("The filter", "The outer", "Gradients")


def test_a_traced_time_keeps_a_varying_parameters_digits(jax_device):
    offsets = {"state_offset": np.full((6, 1), 1e8 + 3), "observation_offset": -1e8 - 3}
    first = {"initial_mean": 0, "initial_cov": 1, "starts_before_data": True}
    model = smc.LinearGaussian(A=0, C=1, Q=1, R=1, time_varying="state_offset", **offsets, **first)
    options = {
        "num_particles": 64,
        "key": jax.random.key(0),
        "dtype": "float64",
        "keep": "likelihood",
    }

    def scanned(y):
        empty = smc.filter(model, y[:0], **options)
        return jax.lax.scan(lambda r, row: (smc.filter(model, row[None], start=r), 0), empty, y)[0]

    y = jnp.arange(7.0) / 4
    assert scanned(y[:6]).log_likelihood == smc.filter(model, y[:6], **options).log_likelihood
    assert scanned(y).failed_at == 6


def test_explicit_sharding():
    program = """
import jax, numpy as np, scifuse
from scifuse import smc
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_platforms", "cpu")
rng = np.random.default_rng(0)
msa = rng.normal(size=(2, 3, 4, 5)).astype("float32")
shapes = {"norm_weight": (5,), "a_weight": (2, 5), "b_weight": (2, 5), "out_weight": (3, 4)}
weights = scifuse.OpmWeights(**{n: rng.normal(size=s).astype("float32") for n, s in shapes.items()})
slope = jax.grad(lambda x: scifuse.outer_product_mean(x, None, weights, convention="boltz").sum())
model = smc.LinearGaussian(A=1, C=1, Q=1, R=1, initial_mean=0, initial_cov=1)
run = jax.vmap(lambda key: smc.filter(model, [1, 2], num_particles=9, key=key).log_likelihood)
keys = jax.random.split(jax.random.key(0), 2)
expected = slope(msa), run(keys)
with jax.set_mesh(jax.make_mesh((2,), ("d",))):
    found = slope(jax.device_put(msa, jax.P("d"))), run(jax.device_put(keys, jax.P("d")))
print([np.array_equal(*pair) for pair in zip(found, expected)])
"""
    assert python("-c", program).strip() == "[True, True]"
