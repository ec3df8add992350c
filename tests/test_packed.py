"""Many tiny filters, which the CPU takes a round at a time, have the bits of tiled ones."""

import numpy as np
import pytest

from scifuse import paths, smc
from series_reference import FINAL, SUMMARIES, fields, random_model, random_series
from smc_reference import SCHEMES, assert_same_bits

# Enough for a round on each thread that is worth waking, and then part of one.
FILTERS = 32 * 8 + 5


def assert_same_on_every_path(run):
    for isa in paths.instruction_sets():
        runs = []
        for path in paths.smc_paths():
            with paths.prefer(smc=path, isa=isa):
                runs.append(run())
        assert_same_bits(*runs)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("count", "size"), [(1, 1), (2, 2), (3, 3), (5, 4), (12, 1), (2, 7), (4, 9), (7, 5), (2, 18)]
)
@pytest.mark.parametrize("common_noise", [False, True])
def test_steps_and_series(dtype, count, size, common_noise):
    """Neighbours differ in what is missing, whether R is correlated, and whether they fail."""
    R = np.where(np.arange(FILTERS)[:, None, None] % 3, np.eye(2), [[1, 0.5], [0.5, 2]])
    model, y = random_model(size, 2, controls=0, R=R), random_series((FILTERS,), 4, 2)
    y[5, 2] = np.inf
    options = {"key": 1, "dtype": dtype, "first_filter": 7, "common_noise": common_noise}

    def run():
        result = smc.filter(model, y, num_particles=count, keep="history", **options)
        step = smc.step(model, result.particles, result.log_weights, y[:, 0], t=4, **options)
        return [*fields(result, (*FINAL, *SUMMARIES)), *result.history, *step]

    assert_same_on_every_path(run)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_schemes_and_a_model_that_draws_for_itself(scheme):
    model = smc.models.StochasticVolatility()
    y = np.random.default_rng(0).normal(size=(FILTERS, 4, 1))

    def run():
        result = smc.filter(model, y, num_particles=3, key=1, scheme=scheme, ess_threshold=0.9)
        resampled = smc.resample(result.log_weights, key=2, scheme=scheme)
        return [*fields(result, (*FINAL, *SUMMARIES)), *resampled]

    assert_same_on_every_path(run)


def test_a_round_whose_filters_have_different_keys():
    jax = pytest.importorskip("jax")
    model = smc.LinearGaussian(A=0.9, C=1, Q=1, R=1, initial_mean=0, initial_cov=1)

    def run(key):
        y = jax.numpy.ones((50, 3, 1))
        return smc.filter(model, y, num_particles=2, key=key).particles

    with jax.default_device(jax.devices("cpu")[0]):
        keys = jax.random.split(jax.random.key(0), 6)
        np.testing.assert_array_equal(jax.vmap(run)(keys), np.stack([run(key) for key in keys]))
