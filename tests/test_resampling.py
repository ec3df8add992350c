"""Which particle each slot takes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from scifuse import smc
from smc_reference import SCHEMES, assert_scheme, assert_systematic, uniforms
from smc_reference import resample as resample_in_step

ALMOST_ONE = 1 - 2.0**-24


def resample(log_weights, uniform):
    """The systematic ancestors, on which the step and `smc.resample` must agree."""
    ancestors = smc.resample(log_weights, uniform=uniform).ancestors
    assert torch.equal(ancestors, resample_in_step(log_weights, uniform))
    return ancestors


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
def test_edge_cases(smc_device, dtype, log_weights, uniform, expected):
    log_weights = torch.tensor(log_weights, dtype=dtype, device=smc_device)
    assert resample(log_weights, uniform).tolist() == expected


@pytest.mark.parametrize("uniform", [0, 0.5, ALMOST_ONE, 1 - 2.0**-53])
@pytest.mark.parametrize("count", [3, 1000, 5003, 70_001])
def test_equal_weights_keep_every_particle(smc_device, count, uniform):
    ancestors = resample(torch.full((count,), -3.7, device=smc_device), uniform)
    assert torch.equal(ancestors.cpu(), torch.arange(count, dtype=torch.int32))


@given(
    count=st.integers(1, 16_384) | st.integers(16_385, 60_000),
    spread=st.sampled_from([0.1, 3, 30, 1000]),
    alive=st.sampled_from([1, 0.5, 0.001]),
    uniform=st.sampled_from([0, 0.3, ALMOST_ONE]),
)
def test_uneven_weights(smc_device, count, spread, alive, uniform):
    torch.manual_seed(count)
    log_weights = torch.randn(count, dtype=torch.float64) * spread
    log_weights[torch.rand(count) > alive] = -np.inf
    log_weights[count // 2] = 0
    ancestors = resample(log_weights.to(smc_device), uniform).cpu()
    assert log_weights[ancestors.long()].isfinite().all()
    assert_systematic(ancestors, log_weights.softmax(0).cumsum(0).numpy() * count - uniform, 1e-7)


@pytest.mark.parametrize("heavy", [0, 51_234, 99_999])
def test_one_heavy_particle_among_light_ones(smc_device, heavy):
    log_weights = torch.zeros(100_000, dtype=torch.float64)
    log_weights[heavy] = 16
    edges = log_weights.softmax(0).cumsum(0).numpy() * 100_000 - 0.25
    assert_systematic(resample(log_weights.to(smc_device), 0.25), edges, 1e-5)


@pytest.mark.large
def test_offspring_counts_are_possible_at_sixteen_million_particles(device):
    count = 1 << 24
    log_weights = torch.randn(count, device=device)
    offspring = torch.bincount(resample(log_weights, 0.7), minlength=count)
    expected = log_weights.double().softmax(0) * count
    # A float32 weight is itself only this accurate.
    assert ((offspring - expected).abs() < 1 + 1e-6 * expected).all()


@given(
    count=st.integers(1, 3000) | st.integers(3000, 50_000),
    samples=st.none() | st.integers(1, 40_000),
    scheme=st.sampled_from(SCHEMES),
    spread=st.sampled_from([0.1, 3, 30]),
    alive=st.sampled_from([1, 0.001]),
    drawn=st.booleans(),
)
def test_any_scheme_and_number_of_samples(smc_device, count, samples, scheme, spread, alive, drawn):
    rng = np.random.default_rng(count)
    log_weights = np.where(
        rng.random((2, count)) < alive, rng.normal(0, spread, (2, count)), -np.inf
    )
    log_weights[:, count // 2] = 0
    u = np.stack([uniforms(7, 3, f, samples or count) for f in range(2)])
    draws = {"key": 7, "t": 3} if drawn else {"uniform": u[:, 0] if scheme == "systematic" else u}
    result = smc.resample(
        log_weights, scheme=scheme, num_samples=samples, device=smc_device, **draws
    )
    np.testing.assert_allclose(result.log_total, special.logsumexp(log_weights, 1), atol=1e-10)
    assert result.ancestors.shape == u.shape
    for f in range(2):
        assert_scheme(scheme, result.ancestors[f], log_weights[f], u[f], 1e-10)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("samples", [7, 20])
def test_mean_offspring_is_proportional_to_weight(smc_device, scheme, samples):
    weights, rows = np.array([0.31, 0, 0.02, 0.2, 0.004, 0.366, 0.1]), 40_000
    log_weights = torch.tensor(weights).float().log().to(smc_device).expand(rows, -1)
    ancestors = smc.resample(log_weights, key=0, scheme=scheme, num_samples=samples).ancestors
    mean = torch.bincount(ancestors.flatten(), minlength=7).cpu().numpy() / rows
    assert (abs(mean - samples * weights) <= 4 * np.sqrt(samples * weights / rows)).all()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("u", [0.0, 1.0])
@pytest.mark.parametrize("count", [4, 5000])
def test_extreme_draws_choose_no_dead_particle(smc_device, scheme, u, count):
    log_weights = np.full(count, -np.inf)
    log_weights[count // 2 - 1 : count // 2 + 1] = 0, 1
    uniform = u if scheme == "systematic" else np.full(count, u)
    ancestors = smc.resample(
        log_weights, uniform=uniform, scheme=scheme, device=smc_device
    ).ancestors
    assert np.isfinite(log_weights[ancestors]).all()


@pytest.mark.parametrize("scheme", ["stratified", "residual"])
def test_other_even_schemes_keep_equal_particles(smc_device, scheme):
    ancestors = smc.resample(
        np.full(5003, 0.7, np.float32), key=0, scheme=scheme, device=smc_device
    ).ancestors
    np.testing.assert_equal(ancestors, np.arange(5003))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_failed_row_keeps_its_own_indices(smc_device, scheme):
    log_weights = np.random.default_rng(0).normal(size=(4, 1500))
    healthy = smc.resample(log_weights, key=0, scheme=scheme, device=smc_device)
    log_weights[1], log_weights[2, 1400] = -np.inf, np.nan
    ancestors, total = smc.resample(log_weights, key=0, scheme=scheme, device=smc_device)
    np.testing.assert_equal(total[1:3], [-np.inf, np.nan])
    assert (ancestors[1:3] == np.arange(1500)).all()
    np.testing.assert_equal(ancestors[::3], healthy.ancestors[::3])


def test_the_total_has_the_gradient_of_logsumexp(device):
    log_weights = torch.randn(2, 9, device=device, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: smc.resample(x, key=0).log_total, log_weights)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("log_weights", {"log_weights": 0.0}),
        ("log_weights", {"log_weights": []}),
        ("uniform", {"uniform": 1.5}),
        ("uniform", {"uniform": np.nan}),
        ("uniform", {"uniform": [0.5] * 2, "scheme": "stratified"}),
        ("key", {"key": 0, "uniform": 0.5}),
        ("num_samples", {"num_samples": 0}),
        ("num_samples", {"num_samples": 2**28 + 1}),
        ("scheme", {"scheme": "Systematic"}),
    ],
)
def test_bad_arguments_are_named(name, options):
    with pytest.raises(ValueError, match=f"^{name} "):
        smc.resample(**{"log_weights": [0, 0, 0]} | options)
