"""A series, against float64, and the ways of running it that must give the same bits."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scifuse import paths, smc
from series_reference import (
    FINAL,
    KEY,
    SUMMARIES,
    VARYING,
    check_history,
    fields,
    random_inputs,
    random_model,
    random_series,
)
from smc_reference import SCHEMES, assert_same_bits

REALS = ["float32", "float64"]


def assert_is_last_row(last, whole, names=SUMMARIES):
    assert_same_bits(fields(last, FINAL), fields(whole, FINAL))
    assert_same_bits(fields(last, names), [array[:, -1:] for array in fields(whole, names)])


def check(device, model, count, length, dtype, scheme="systematic", threshold=0.7):
    y, inputs = random_series((2,), length, model.C.shape[-2]), random_inputs((2,), length)
    options = {
        "num_particles": count,
        "key": KEY,
        "inputs": inputs,
        "device": device,
        "dtype": dtype,
    }
    options |= {"scheme": scheme, "ess_threshold": threshold}
    result = smc.filter(model, y, keep="history", **options)
    for f in range(2):
        check_history(model, y, inputs, result, f, scheme, threshold)
    cheapest = smc.filter(model, y, keep="likelihood", **options)
    assert_same_bits(fields(cheapest, FINAL), fields(result, FINAL))
    assert (cheapest.mean, cheapest.history) == (None, None)
    assert_is_last_row(smc.filter(model, y, keep="last", **options), result)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(
    ("count", "size", "observed", "correlated"),
    [
        (1024, 4, 2, False),
        (1, 1, 1, False),
        (33, 2, 3, True),
        (1025, 3, 1, True),
        (4096, 4, 2, True),
        (777, 8, 5, False),
        (2000, 16, 8, False),
        (500, 13, 32, True),
        (9000, 4, 2, False),
        (40_001, 1, 1, False),
        (300, 2, 33, True),
        (1100, 17, 9, True),
    ],
)
def test_every_step_matches_float64(smc_device, dtype, count, size, observed, correlated):
    check(smc_device, random_model(size, observed, correlated=correlated), count, 5, dtype)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("count", [50, 2500, 35_000])
def test_schemes(smc_device, scheme, count):
    check(smc_device, random_model(2, 2), count, 4, "float64", scheme, threshold=1)


def test_the_largest_state(device):
    check(device, random_model(256, 256), 40, 2, "float64")


def test_a_series_longer_than_one_run_of_draws(smc_device):
    check(smc_device, random_model(1, 1), 100, 70, "float64", threshold=0.9)


@given(
    count=st.integers(1, 3000),
    size=st.integers(1, 18),
    observed=st.integers(1, 5),
    length=st.integers(1, 4),
    varying=st.sets(st.sampled_from(VARYING)),
    flags=st.tuples(st.booleans(), st.booleans()),
    dtype=st.sampled_from(REALS),
    scheme=st.sampled_from(SCHEMES),
    threshold=st.sampled_from([0, 0.6, 1]),
)
def test_any_model(
    smc_device, count, size, observed, length, varying, flags, dtype, scheme, threshold
):
    torch.manual_seed(count)
    model = random_model(
        size, observed, length, sorted(varying), flags[0], starts_before_data=flags[1]
    )
    check(smc_device, model, count, length, dtype, scheme, threshold)


@pytest.mark.parametrize("scheme", ["systematic", "residual"])
@pytest.mark.parametrize(("count", "size"), [(100, 3), (3000, 4), (40_000, 2), (1500, 20)])
def test_a_series_in_pieces_equals_one_run(smc_device, scheme, count, size):
    model = random_model(size, 2, 9, ("A", "R"))
    y, inputs = random_series((3,), 9, 2), random_inputs((), 9)
    options = {
        "num_particles": count,
        "key": 3,
        "scheme": scheme,
        "device": smc_device,
        "dtype": "float32",
    }
    whole = smc.filter(model, y, inputs=inputs, **options)
    pieces = [smc.filter(model, y[:, :0], inputs=inputs[:0], **options)]
    for begin, end in ((0, 1), (1, 4), (4, 4), (4, 6), (6, 9)):
        start = pieces[-1]
        if begin == 4:  # looking at the weights, and storing the result, change nothing
            np.testing.assert_allclose(np.exp(start.log_weights).sum(-1), 1, rtol=1e-5)
            start = pickle.loads(pickle.dumps(start))
        pieces.append(smc.filter(model, y[:, begin:end], inputs=inputs[begin:end], start=start))
    assert pieces[-1].t == 9
    assert_same_bits(fields(pieces[-1], FINAL), fields(whole, FINAL))
    joined = [np.concatenate([getattr(piece, name) for piece in pieces], 1) for name in SUMMARIES]
    assert_same_bits(joined, fields(whole, SUMMARIES))


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(
    ("count", "size"), [(100, 3), (1024, 4), (2049, 16), (3500, 4), (150_000, 2)]
)
def test_bits_depend_on_neither_path_nor_threads_nor_batch(device, dtype, count, size):
    model, y = random_model(size, 2, controls=0), random_series((5,), 6, 2)
    options = {"num_particles": count, "key": 1, "device": device, "dtype": dtype}
    first = smc.filter(model, y, **options)
    threads = torch.get_num_threads()
    try:
        for path, used in zip(paths.smc_paths() * 2, (1, 3, 2, 1), strict=True):
            torch.set_num_threads(used)
            with paths.prefer(smc=path):
                again = smc.filter(model, torch.from_numpy(y), **options)
            assert_same_bits([a.cpu().numpy() for a in fields(again, FINAL)], fields(first, FINAL))
    finally:
        torch.set_num_threads(threads)
    last = smc.filter(model, y[4], first_filter=4, **options)
    assert_same_bits(
        fields(last, FINAL + SUMMARIES), [a[4, ...] for a in fields(first, FINAL + SUMMARIES)]
    )


@pytest.mark.large
@pytest.mark.parametrize(
    ("filters", "count", "length"),
    [(100_000, 32, 3), (700, 5000, 3), (1, 3_000_000, 4), (3, 1000, 50_001)],
)
def test_many_filters_particles_or_steps_equal_their_parts(device, filters, count, length):
    model, y = random_model(2, 1, controls=0), random_series((filters,), length, 1)
    options = {"num_particles": count, "key": 1, "device": device, "dtype": "float32"}
    whole = smc.filter(model, y, **options)
    start = smc.filter(model, y[-1, :2], first_filter=filters - 1, **options)
    last = smc.filter(model, y[-1, 2:], start=start)
    assert_same_bits(fields(last, FINAL), [array[-1, ...] for array in fields(whole, FINAL)])
    assert_same_bits(fields(last, SUMMARIES), [array[-1, 2:] for array in fields(whole, SUMMARIES)])


@pytest.mark.large
def test_the_most_particles(cuda):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB")
    model = smc.LinearGaussian(A=1, C=1, Q=1, R=1, initial_mean=0, initial_cov=1)
    result = smc.filter(
        model, [1, 2], num_particles=1 << 28, key=0, ess_threshold=1, device=cuda, dtype="float32"
    )
    np.testing.assert_allclose(result.mean[:, 0], [0.5, 1.4], atol=3e-4)
    np.testing.assert_allclose(result.variance[:, 0], [0.5, 0.6], atol=3e-4)


@pytest.mark.parametrize("count", [700, 20_000])
def test_resampling_at_every_step_equals_a_loop_of_steps(smc_device, count):
    model = random_model(3, 2, 4, ("A", "state_offset", "R"))
    y, inputs = random_series((2,), 4, 2), random_inputs((2,), 4)
    options = {"key": 9, "device": smc_device, "dtype": "float32"}
    first = smc.filter(model, y[:, :0], inputs=inputs[:, :0], num_particles=count, **options)
    whole = smc.filter(model, y, inputs=inputs, start=first, ess_threshold=1)
    x, log_w = first.particles, np.full(count, -np.log(count))
    for t in range(4):
        x, log_w, term = smc.step(model, x, log_w, y[:, t], inputs=inputs[:, t], t=t, **options)
        np.testing.assert_allclose(term, whole.log_likelihood_terms[:, t], rtol=0, atol=1e-6)
    assert np.isin(x, whole.particles).all()


@pytest.mark.parametrize("scheme", ["systematic", "residual"])
@pytest.mark.parametrize("count", [50, 3000, 40_000])
@pytest.mark.parametrize(("name", "expected"), [("y", -np.inf), ("inputs", np.nan)])
def test_failure_is_visible_and_stays_in_its_row(smc_device, scheme, count, name, expected):
    model = random_model(2, 1)
    data = {"y": random_series((3,), 5, 1, missing=0), "inputs": random_inputs((3,), 5)}
    options = {
        "num_particles": count,
        "key": 2,
        "keep": "history",
        "scheme": scheme,
        "device": smc_device,
    }
    healthy = smc.filter(model, data["y"], inputs=data["inputs"], **options)
    data[name][1, 2] = expected
    result = smc.filter(model, data["y"], inputs=data["inputs"], **options)
    later = smc.filter(model, data["y"][:, :2], inputs=data["inputs"][:, :2], start=result)

    for run in (result, later):
        assert run.failed_at.tolist() == [-1, 2, -1]
        np.testing.assert_equal(run.log_likelihood[1], expected)
        assert np.isnan([*run.particles[1].ravel(), *run.log_weights[1]]).all()
    np.testing.assert_equal(result.log_likelihood_terms[1, 2:], [expected, np.nan, np.nan])
    timed = [[*fields(run, SUMMARIES[1:]), *run.history[:2]] for run in (result, healthy, later)]
    for found, wanted, after in zip(*timed, strict=True):
        assert np.isnan(found[1, 2:]).all()
        assert np.isnan(after[1]).all()
        assert_same_bits([found[::2], found[1, :2]], [wanted[::2], wanted[1, :2]])


@pytest.mark.parametrize("name", ["Q", "R", "initial_cov"])
def test_a_bad_covariance_on_the_card_fails_at_time_zero(cuda, name):
    good = torch.eye(2, device=cuda)
    arrays = dict.fromkeys(("A", "C", "Q", "R", "initial_cov"), good) | {
        name: torch.stack([good, -good])
    }
    result = smc.filter(smc.LinearGaussian(**arrays, initial_mean=good[0]), good, num_particles=99)
    assert result.failed_at.tolist() == [-1, 0]


@pytest.mark.parametrize("count", [900, 5000])
def test_moments_of_a_narrow_state_far_from_zero(smc_device, count):
    model = smc.LinearGaussian(A=1, C=1, Q=0, R=1, initial_mean=1e5, initial_cov=900)
    result = smc.filter(
        model, [1e5 + 20], num_particles=count, key=0, device=smc_device, dtype="float32"
    )
    x, weights = result.particles[:, 0].astype(float), np.exp(result.log_weights.astype(float))
    assert result.variance.item() == pytest.approx(np.cov(x, aweights=weights, ddof=0), rel=1e-5)


@pytest.mark.parametrize("count", [100, 2500])
def test_edits_between_runs_are_used(smc_device, count):
    model = smc.LinearGaussian(A=1, C=1, Q=0, R=1, initial_mean=0, initial_cov=1)
    result = smc.filter(
        model, [0.3], num_particles=count, key=0, device=smc_device, ess_threshold=0
    )
    result.particles[:2], result.particles[2:] = [[4], [8]], np.inf
    result.log_weights[:2], result.log_weights[2:] = np.log([3, 1]), -np.inf
    after = smc.filter(model, np.nan, start=result, ess_threshold=1)
    assert after.mean.item() == pytest.approx(5)
    assert after.log_likelihood == pytest.approx(result.log_likelihood)

    result.particles, result.log_weights = [[1], [2], [6]], [0, 0, 0]
    assert smc.filter(model, np.nan, start=result).mean.item() == pytest.approx(3)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize("keep", ["likelihood", "summaries", "history"])
def test_covariance_and_quantiles(device, monkeypatch, convert, keep):
    monkeypatch.setattr("scifuse.smc._filter._PIECE", 4000)
    model, y, levels = random_model(3, 2, controls=0), random_series((2,), 7, 2), [0, 0.05, 0.5, 1]
    options = {"num_particles": 200, "key": 0, "device": device}
    full = smc.filter(model, y, keep="history", **options)
    result = smc.filter(model, convert(y), keep=keep, covariance=True, quantiles=levels, **options)
    names = (*FINAL, *(() if keep == "likelihood" else SUMMARIES))
    covariance, quantiles, *rest = (
        np.asarray(torch.as_tensor(array).cpu())
        for array in fields(result, ("covariance", "quantiles", *names))
    )
    assert_same_bits(rest, fields(full, names))
    assert (result.history is None) == (keep != "history")
    for index in np.ndindex(2, 7):
        x, weights = full.history.particles[index], np.exp(full.history.log_weights[index])
        np.testing.assert_allclose(
            covariance[index], np.cov(x.T, aweights=weights, ddof=0), atol=1e-12
        )
        np.testing.assert_equal(
            quantiles[index], np.quantile(x, levels, 0, method="inverted_cdf", weights=weights)
        )


@pytest.mark.parametrize("count", [50, 700, 3000])
@pytest.mark.parametrize("length", [0, 1, 2, 7])
def test_keeping_the_last_step(smc_device, count, length):
    """Filters fail at the first step, at the last and in between."""
    model, y = random_model(3, 2, controls=0), random_series((4,), length, 2)
    y[0, :1], y[1, -1:], y[2, 3:4] = np.inf, np.inf, np.inf
    options = {"num_particles": count, "key": 0, "device": smc_device, "ess_threshold": 0.3}
    options |= {"covariance": True, "quantiles": [0.1, 0.5]}
    last, whole = (smc.filter(model, y, keep=keep, **options) for keep in ("last", "summaries"))
    assert_is_last_row(last, whole, (*SUMMARIES, "covariance", "quantiles"))


@pytest.mark.large
def test_keeping_the_last_step_of_a_run_in_ranges(device):
    model, y = random_model(2, 1, controls=0), random_series((2,), 100_001, 1)
    y[0, 5] = np.inf
    options = {"num_particles": 1100, "key": 0, "device": device, "dtype": "float32"}
    assert_is_last_row(
        smc.filter(model, y, keep="last", **options), smc.filter(model, y, **options)
    )


def test_batches_broadcast_and_replicates_come_first(smc_device):
    Q, y = np.array([0.5, 1, 2])[:, None, None], random_series((2, 1), 4, 1)
    options = {"num_particles": 64, "key": 0, "device": smc_device}

    def model(Q):
        return smc.LinearGaussian(A=0.9, C=1, Q=Q, R=1, initial_mean=0, initial_cov=Q)

    result = smc.filter(model(Q), y, replicates=4, **options)
    assert result.mean.shape == (4, 2, 3, 4, 1)
    for index, (r, i, j) in enumerate(np.ndindex(4, 2, 3)):
        alone = smc.filter(model(Q[j]), y[i, 0], first_filter=index, **options)
        assert alone.log_likelihood == result.log_likelihood[r, i, j]
    shared = smc.filter(model(Q), y, replicates=2, common_noise=True, **options)
    np.testing.assert_equal(shared.particles[0], shared.particles[1])
    assert smc.filter(model(Q), y[:0], **options).mean.shape == (0, 3, 4, 1)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(("count", "size"), [(5, 1), (17, 3), (32, 4), (64, 2), (128, 7)])
def test_tiny_filters_side_by_side_equal_tiled_ones(device, dtype, count, size):
    """Neighbours differ in what is missing, whether R is correlated, and whether they fail."""
    R = np.where(np.arange(37)[:, None, None] % 3, np.eye(2), [[1, 0.5], [0.5, 2]])
    model, y = random_model(size, 2, controls=0, R=R), random_series((37,), 6, 2)
    y[5, 3] = np.inf
    options = {"key": 1, "device": device, "dtype": dtype}
    runs = []
    for path in paths.smc_paths():
        with paths.prefer(smc=path):
            result = smc.filter(model, y, num_particles=count, keep="history", **options)
            step = smc.step(model, result.particles, result.log_weights, y[:, 0], t=6, **options)
        runs.append((result, [*fields(result, (*FINAL, "ess")), *result.history, *step]))
    assert_same_bits(runs[0][1], runs[1][1])
    np.testing.assert_allclose(runs[0][0].mean, runs[1][0].mean, atol=1e-5)
    np.testing.assert_allclose(runs[0][0].variance, runs[1][0].variance, atol=1e-5)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("count", [100, 1025, 3000])
def test_moments_survive_huge_log_weights(smc_device, dtype, count):
    model = smc.LinearGaussian(A=1, C=1, Q=1, R=1e-30, initial_mean=100, initial_cov=1)
    result = smc.filter(model, [100.5], num_particles=count, key=0, device=smc_device, dtype=dtype)
    nearest = result.particles[abs(result.particles - 100.5).argmin()]
    np.testing.assert_allclose(result.mean[0], nearest, atol=1e-4)


_NARROW = {
    "scalar": smc.models.StochasticVolatility(),
    "four": smc.models.BearingsOnly(obs_noise=0.5),
    "built-in": smc.LinearGaussian(
        A=0.9,
        C=1,
        Q=1,
        R=np.linspace(1, 2, 70)[:, None, None],
        time_varying="R",
        initial_mean=0,
        initial_cov=1,
    ),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "float32") for name in _NARROW), ("scalar", "float64"), ("built-in", "float64")],
)
def test_a_large_batch_has_the_bits_of_a_small_one(cuda, name, dtype):
    """Only a large one keeps each filter in one block."""
    y = np.random.default_rng(0).normal(2.9, 0.3, size=(1100, 70, 1))
    y[0, 33], y[1, 5], y[2, 31] = np.nan, np.inf, np.inf
    for count, threshold in ((800, 0.5), (1024, 1), (1025, 0.9), (2800, 0), (4096, 1), (8100, 0.5)):
        options = {"key": 1, "device": cuda, "dtype": dtype, "ess_threshold": threshold}
        few = smc.filter(_NARROW[name], y[:4], num_particles=count, **options)
        first = smc.filter(_NARROW[name], y[:, :3], num_particles=count, **options)
        many = smc.filter(_NARROW[name], y[:, 3:], start=first)
        for field in FINAL:
            np.testing.assert_array_equal(getattr(many, field)[:4], getattr(few, field), field)
        for field in SUMMARIES:
            np.testing.assert_array_equal(
                getattr(many, field)[:4], getattr(few, field)[:, 3:], field
            )
        assert_is_last_row(smc.filter(_NARROW[name], y[:, 3:], start=first, keep="last"), many)


@pytest.mark.parametrize(
    ("name", "count"), [("scalar", 16_384), ("built-in", 12_288), ("four", 8192)]
)
@pytest.mark.parametrize(("steps", "threshold"), [(0, 1), (5, 0), (5, 1)])
def test_the_largest_filters_that_one_block_holds(cuda, name, count, steps, threshold):
    y = np.random.default_rng(0).normal(2.9, 0.3, size=(200, steps, 1))
    model = _NARROW[name]
    if name == "built-in":
        model = smc.LinearGaussian(A=0.9, C=1, Q=1, R=1, initial_mean=0, initial_cov=1)
    options = {"key": 1, "device": cuda, "dtype": "float32", "keep": "likelihood"}
    many, few = (
        smc.filter(model, own, num_particles=count, ess_threshold=threshold, **options)
        for own in (y, y[:4])
    )
    assert_same_bits([own[:4] for own in fields(many, FINAL)], fields(few, FINAL))


@pytest.mark.parametrize(
    ("size", "dtype"), [(7, "float32"), (16, "float32"), (3, "float64"), (8, "float64")]
)
@pytest.mark.parametrize("keep", ["likelihood", "last", "history"])
def test_a_large_batch_of_wide_states_equals_tiled_ones(cuda, size, dtype, keep):
    """Only a large one is predicted in place."""
    model, y = random_model(size, 2, controls=0), random_series((200,), 9, 2)
    y[1, 4] = np.inf
    for count, threshold in ((130, 0.5), (1024, 1), (1025, 0.3), (2800, 0), (5000, 0.5)):
        options = {"key": 1, "device": cuda, "dtype": dtype, "ess_threshold": threshold}
        runs = []
        for path in paths.smc_paths():
            with paths.prefer(smc=path):
                result = smc.filter(model, y, num_particles=count, keep=keep, **options)
            runs.append(fields(result, FINAL))
            if keep != "likelihood":
                runs[-1] += [*fields(result, SUMMARIES), *(result.history or ())]
        assert_same_bits(*runs)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(("size", "scheme"), [(17, "systematic"), (70, "residual")])
def test_a_wide_filter_has_the_same_bits_on_many_blocks_as_on_one(cuda, dtype, size, scheme):
    model, y = random_model(size, 35, controls=0), random_series((500,), 5, 35)
    options = {"key": 1, "device": cuda, "dtype": dtype, "scheme": scheme, "num_particles": 1300}
    many, few = (smc.filter(model, own, **options) for own in (y, y[:2]))
    names = (*FINAL, *SUMMARIES)
    assert_same_bits([own[:2] for own in fields(many, names)], fields(few, names))
