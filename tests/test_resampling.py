"""Which particle each slot takes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from smc_reference import assert_systematic, resample

ALMOST_ONE = 1 - 2.0**-24


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("log_weights", "uniform", "expected"),
    [
        ([0, 0, 0, -np.inf], ALMOST_ONE, [0, 1, 2, 2]),
        ([-np.inf, 0, 0, -np.inf], 0, [1, 1, 2, 2]),
        ([-1e7] * 4, 0.5, [0, 1, 2, 3]),
        ([-1e7, -1e7 + 1, -1e7, -1e7], 0.5, [0, 1, 1, 3]),
        ([3e38, -3e38, 3e38, 0], 0.5, [0, 0, 2, 2]),
        ([-3e38] * 3, 0.5, [0, 1, 2]),
    ],
)
def test_edge_cases(step_device, dtype, log_weights, uniform, expected):
    log_weights = torch.tensor(log_weights, dtype=dtype, device=step_device)
    assert resample(log_weights, uniform).tolist() == expected


@pytest.mark.parametrize("uniform", [0, 0.5, ALMOST_ONE, 1 - 2.0**-53])
@pytest.mark.parametrize("count", [3, 1000, 5003, 70_001])
def test_equal_weights_keep_every_particle(step_device, count, uniform):
    ancestors = resample(torch.full((count,), -3.7, device=step_device), uniform)
    assert torch.equal(ancestors.cpu(), torch.arange(count, dtype=torch.int32))


@given(
    count=st.integers(1, 16_384) | st.integers(16_385, 60_000),
    spread=st.sampled_from([0.1, 3, 30, 1000]),
    alive=st.sampled_from([1, 0.5, 0.001]),
    uniform=st.sampled_from([0, 0.3, ALMOST_ONE]),
)
def test_uneven_weights(step_device, count, spread, alive, uniform):
    torch.manual_seed(count)
    log_weights = torch.randn(count, dtype=torch.float64) * spread
    log_weights[torch.rand(count) > alive] = -np.inf
    log_weights[count // 2] = 0
    ancestors = resample(log_weights.to(step_device), uniform).cpu()
    assert log_weights[ancestors.long()].isfinite().all()
    assert_systematic(ancestors, log_weights.softmax(0).cumsum(0).numpy() * count - uniform, 1e-7)


@pytest.mark.parametrize("heavy", [0, 51_234, 99_999])
def test_one_heavy_particle_among_light_ones(step_device, heavy):
    log_weights = torch.zeros(100_000, dtype=torch.float64)
    log_weights[heavy] = 16
    edges = log_weights.softmax(0).cumsum(0).numpy() * 100_000 - 0.25
    assert_systematic(resample(log_weights.to(step_device), 0.25), edges, 1e-5)


@pytest.mark.large
def test_offspring_counts_are_possible_at_sixteen_million_particles(device):
    count = 1 << 24
    log_weights = torch.randn(count, device=device)
    offspring = torch.bincount(resample(log_weights, 0.7), minlength=count)
    expected = log_weights.double().softmax(0) * count
    # A float32 weight is itself only this accurate.
    assert ((offspring - expected).abs() < 1 + 1e-6 * expected).all()
