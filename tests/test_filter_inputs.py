"""What `smc.filter` accepts and refuses, and how it behaves inside a program."""

import copy
import dataclasses
import signal
import time

import numpy as np
import pandas as pd
import pytest
import torch

from scifuse import smc
from scifuse._adapters.numpy import cuda_index
from series_reference import FINAL, SUMMARIES, fields, random_model, random_series
from smc_reference import assert_same_bits

SCALAR = {"A": 1, "C": 1, "Q": 1, "R": 2, "initial_mean": 0, "initial_cov": 1}


def run(observations=(1, 2, 3), model=None, **options):
    model = smc.LinearGaussian(**SCALAR | (model or {}))
    return smc.filter(model, observations, **{"num_particles": 50, "key": 0} | options)


def test_observations_as_users_have_them(device):
    whole, gap = (run(np.array([[1.0], [y], [3]]), device=device) for y in (2, np.nan))
    for y in (
        [1, 2, 3],
        range(1, 4),
        np.arange(1, 4, dtype=np.uint8),
        pd.Series([1, 2, 3]),
        pd.DataFrame({"y": [1, 2, 3]}),
    ):
        assert_same_bits(fields(run(y, device=device), FINAL), fields(whole, FINAL))
    for y in (
        np.ma.masked_equal([1, 2, 3], 2),
        pd.Series([1, None, 3], dtype="Int64"),
        [1, None, 3],
        np.array([1, None, 3]),
        list(np.ma.masked_equal([[1], [2], [3]], 2)),
        [[own] for own in np.ma.masked_equal([1, 2, 3], 2)],
    ):
        assert_same_bits(fields(run(y, device=device), FINAL), fields(gap, FINAL))


def test_a_table_of_mixed_and_nullable_columns():
    table = pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [0.5, 2], "c": [True, False]})
    model = {"C": np.ones((3, 1)), "R": np.eye(3)}
    assert (
        run(table, model).log_likelihood == run([[1, 0.5, 1], [np.nan, 2, 0]], model).log_likelihood
    )


def test_a_tensor_of_no_axes_is_read_at_every_call(device):
    q = torch.ones((), dtype=torch.float64, device=device, requires_grad=True)
    with torch.no_grad():
        model = copy.copy(dataclasses.replace(smc.LinearGaussian(**SCALAR | {"Q": q}), A=1))
        smc.filter(model, [1], num_particles=5)

    q.data = q.data + 8
    matrix = q.detach().reshape(1, 1).clone().requires_grad_()
    found = smc.filter(model, [1, 2, 3], num_particles=50, key=0).log_likelihood
    expected = run(model={"Q": matrix}).log_likelihood
    assert found == expected
    assert torch.autograd.grad(found, q)[0] == torch.autograd.grad(expected, matrix)[0]
    assert copy.deepcopy(model).Q.tolist() == [[9]]


def test_reading_a_copys_history_leaves_the_original(device):
    result = run(keep="history", device=device)
    assert_same_bits(copy.copy(result).history, result.history)
    np.testing.assert_allclose(np.exp(result.history.log_weights).sum(-1), 1)


def test_a_tensors_key_samples_from_numpys_result():
    assert_same_bits([run().sample(9, key=torch.tensor(4))], [run().sample(9, key=4)])


def test_a_gpu_with_no_index_is_torchs_current_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert [cuda_index(name) for name in ("cuda", "cuda:0", "cpu")] == [3, 0, None]


def test_strided_tensors_equal_numpy(device):
    model, y = random_model(3, 2, controls=0), random_series((2,), 5, 2)
    expected = smc.filter(model, y, num_particles=1500, key=4, device=device)
    view = torch.from_numpy(y).to(device).mT.contiguous().mT
    start = smc.filter(model, view[:, :2], num_particles=1500, key=torch.tensor(4, device=device))
    start.particles = start.particles.mT.contiguous().mT
    result = smc.filter(model, view[:, 2:], start=start)
    assert result.particles.device.type == device
    assert_same_bits([a.cpu().numpy() for a in fields(result, FINAL)], fields(expected, FINAL))


def test_a_shape_with_two_meanings_shows_both():
    with pytest.raises(
        ValueError, match=r"^observations .*4 rows of 7 .*series of 7 .*\(4, 7, 1\)"
    ):
        run(np.zeros((4, 7)))
    with pytest.raises(ValueError, match=r"^observations .*\(1, 2\).*\(2, 1\)"):
        run(np.zeros(2), {"C": np.ones((2, 1)), "R": np.eye(2)})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_particles", None),
        ("num_particles", 0),
        ("num_particles", 2**28 + 1),
        ("num_particles", 10.5),
        ("scheme", "best"),
        ("scheme", 1),
        ("ess_threshold", 1.5),
        ("ess_threshold", np.nan),
        ("ess_threshold", "half"),
        ("keep", "all"),
        ("quantiles", [5, 95]),
        ("replicates", -1),
        ("start", np.zeros(3)),
        ("inputs", [1, 2, 3]),
        ("observations", [["a"]]),
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        run(**{name: value})


@pytest.mark.parametrize(
    ("name", "model", "inputs"),
    [
        ("initial_mean", {"initial_mean": None}, None),
        ("initial_mean", {"initial_mean": [0, 0]}, None),
        ("initial_cov", {"initial_cov": -1}, None),
        ("initial_cov", {"initial_cov": torch.tensor(-1.0)}, None),
        ("state_offset", {"state_offset": [1, 2]}, None),
        ("inputs", {"B": 1}, None),
        ("inputs", {"B": 1}, [1, 2]),
        ("inputs", {"B": [[1, 2]]}, np.ones((3, 3))),
        ("A", {"A": np.ones((2, 1, 1)), "time_varying": "A"}, None),
        ("A", {"time_varying": ["A"]}, None),
        ("R", {"R": torch.tensor([1.0, 1, 0])[:, None, None], "time_varying": "R"}, None),
        ("time_varying", {"time_varying": ["initial_mean"]}, None),
    ],
)
@pytest.mark.parametrize("covariance", [False, True])
def test_bad_models_are_named(name, model, inputs, covariance):
    with pytest.raises(ValueError, match=f"^{name} "):
        run(model=model, inputs=inputs, covariance=covariance)


def test_a_start_that_disagrees_is_named():
    with pytest.raises(ValueError, match=r"^num_particles "):
        run(start=run(), num_particles=51)
    with pytest.raises(ValueError, match=r"^replicates "):
        run(start=run(), replicates=2)
    start = run()
    start.particles = start.particles[:20]
    with pytest.raises(ValueError, match=r"^start.log_weights "):
        run(start=start, num_particles=None)


def test_a_history_too_large_is_refused_with_its_size(device):
    with pytest.raises(MemoryError, match=r"^keep='history' needs 2e\+04 GiB"):
        run(np.zeros(1 << 20), num_particles=1_024_000, keep="history", device=device)


def test_sample_draws_by_weight(device):
    result = run([3], replicates=2, device=device)
    draws = result.sample(40_000, key=1)
    assert draws.shape == (2, 40_000, 1)
    assert np.isin(draws[1], result.particles[1]).all()
    assert (
        abs(draws.mean(1) - result.mean[:, 0]) < 4 * np.sqrt(result.variance[:, 0] / 40_000)
    ).all()
    assert np.isnan(run([np.inf], device=device).sample(70)).all()


def test_progress_bar(device, capsys):
    shown = run(np.zeros(37), progress=True, device=device)
    assert "37/37" in capsys.readouterr().err
    assert shown.log_likelihood == run(np.zeros(37), device=device).log_likelihood


@pytest.mark.large
@pytest.mark.parametrize(
    ("length", "count", "size"), [(10_000_000, 2000, 1), (10_000, 400_000, 200)]
)
def test_a_long_run_answers_an_interrupt(device, length, count, size):
    model, y = random_model(size, 1, controls=0), np.zeros(length, np.float32)
    options = {"keep": "likelihood", "device": device, "dtype": "float32"}
    smc.filter(model, y[:1], num_particles=5, **options)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    start = time.monotonic()
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            smc.filter(model, y, num_particles=count, **options)
    finally:
        signal.signal(signal.SIGALRM, before)
    # The whole run would take minutes.
    assert time.monotonic() - start < 10


@pytest.mark.parametrize("count", [500, 9000])
def test_graph_replays_draw_fresh_noise(cuda, count):
    y = torch.ones(5, device=cuda)
    model = smc.LinearGaussian(**SCALAR)
    smc.filter(model, y, num_particles=count)
    graph, key = torch.cuda.CUDAGraph(), torch.tensor(0, device=cuda)
    with torch.cuda.graph(graph):
        result = smc.filter(model, y, num_particles=count, key=key)
    for value in (1, 2):
        key.fill_(value)
        graph.replay()
        expected = smc.filter(model, y, num_particles=count, key=value)
        assert_same_bits(fields(result, FINAL + SUMMARIES), fields(expected, FINAL + SUMMARIES))
