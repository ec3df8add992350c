"""The step's values, against float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import smc_reference as reference
from scifuse import paths, smc
from smc_reference import assert_same_bits, problem, public_step

REALS = [torch.float32, torch.float64]


def check_against_float64(inputs, given_draws):
    x = inputs[0]
    filters, count, size = x.shape
    single = x.dtype == torch.float32
    if given_draws:
        normals, uniform = torch.randn_like(x), torch.rand(filters, device=x.device)
        results = reference.run(*inputs, normals, uniform)
    else:
        key, t = 0x1234_5678_9ABC_DEF1, 77
        drawn = [reference.draws(key, t, f, count, size, x.dtype) for f in range(filters)]
        normals, uniform = zip(*drawn, strict=True)
        results = reference.run(*inputs, key=key, t=t)
    particles, log_weights, log_likelihood, ancestors = (result.cpu() for result in results)

    assert (log_weights == torch.tensor(-np.log(count), dtype=x.dtype)).all()
    # A float32 radius near zero is the square root of a logarithm with an absolute error.
    tolerance = (1e-5 if given_draws else 1e-3) if single else 1e-11
    for f in range(filters):
        own = [array[f] for array in inputs[:3]]
        moved, edges, expected = reference.step(*own, *inputs[3:], normals[f], uniform[f])
        reference.assert_systematic(ancestors[f], edges, count * (2e-5 if single else 1e-11))
        error = abs(particles[f].numpy() - moved[ancestors[f].numpy()])
        assert error.max() < tolerance
        assert error.mean() < (2e-6 if single else 1e-13)
        assert log_likelihood[f].item() == pytest.approx(
            expected, rel=2e-6 if single else 1e-11, abs=1e-5 if single else 1e-11
        )


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("given_draws", [False, True])
@pytest.mark.parametrize(
    ("count", "size", "observed", "correlated"),
    [
        (1024, 4, 2, False),
        (1, 1, 1, False),
        (33, 2, 3, True),
        (1025, 3, 1, True),
        (777, 8, 5, False),
        (4096, 16, 8, False),
        (2500, 13, 32, True),
        (16_384, 4, 2, False),
        (40_001, 1, 1, False),
        (300, 2, 33, True),
        (1100, 17, 9, False),
        (130, 53, 36, False),
        (70, 256, 256, True),
    ],
)
def test_matches_float64(smc_device, dtype, given_draws, count, size, observed, correlated):
    check_against_float64(
        problem(smc_device, (2,), count, size, observed, dtype, correlated), given_draws
    )


@given(
    count=st.integers(1, 5000),
    size=st.integers(1, 20),
    missing=st.lists(st.booleans(), min_size=1, max_size=7),
    dtype=st.sampled_from(REALS),
    correlated=st.booleans(),
    given_draws=st.booleans(),
)
def test_any_size_and_missing_components(
    smc_device, count, size, missing, dtype, correlated, given_draws
):
    torch.manual_seed(count)
    inputs = problem(smc_device, (2,), count, size, len(missing), dtype, correlated)
    inputs[2][1, torch.tensor(missing)] = np.nan
    check_against_float64(inputs, given_draws)


def test_reference_generator_gives_the_published_words():
    words = reference.philox((0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), 0x299F31D0_A4093822)
    assert words == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_missing_component_gives_the_marginal_density(smc_device):
    eye = torch.eye(2, device=smc_device)
    x, log_w = torch.zeros(8, 2, device=smc_device), torch.zeros(8, device=smc_device)
    result = public_step(x, log_w, [1, np.nan], eye, eye, eye, eye, t=0)
    assert result.log_likelihood.item() == pytest.approx(-1.418939, abs=1e-6)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(("size", "rank"), [(4, 0), (4, 2), (7, 3), (16, 15), (40, 11)])
def test_singular_noise_has_the_right_covariance(smc_device, dtype, size, rank):
    factor = torch.randn(size, rank, dtype=torch.float64) * torch.logspace(-3, 3, size)[:, None]
    Q = factor @ factor.T
    x, log_w, y, A, C, _, R = problem(smc_device, (), size, size, 1, dtype)
    # Equal weights keep every particle, and unit draws make particle k row k of the factor.
    rows = reference.run(x * 0, log_w * 0, y * np.nan, A, C, Q.to(x), R, torch.eye(size).to(x))[0]
    scale = Q.diagonal().sqrt().clamp(min=1e-30)
    error = (rows.double().cpu().T @ rows.double().cpu() - Q) / scale / scale[:, None]
    assert error.abs().max() < (1e-4 if dtype == torch.float32 else 1e-12)


@pytest.mark.parametrize("count", [50, 3000, 20_000])
@pytest.mark.parametrize(
    ("poison", "expected"), [(-np.inf, -np.inf), (np.nan, np.nan), (np.inf, np.nan)]
)
def test_failure_stays_in_its_row(smc_device, count, poison, expected):
    inputs = problem(smc_device, (3,), count, 4, 2)
    healthy = public_step(*inputs)
    inputs[1][1, slice(None) if poison == -np.inf else -1] = poison
    result = public_step(*inputs)
    np.testing.assert_equal(result.log_likelihood[1].item(), expected)
    assert result.particles[1].isnan().all()
    assert result.log_weights[1].isnan().all()
    assert_same_bits([a[::2] for a in result], [a[::2] for a in healthy])


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(
    ("count", "size"), [(100, 3), (1024, 4), (9000, 16), (16_384, 4), (1 << 20, 2)]
)
def test_bits_depend_on_neither_path_nor_threads_nor_batch(device, dtype, count, size):
    inputs = problem(device, (3,), count, size, 2, dtype, correlated=True)
    first = public_step(*inputs)
    threads = torch.get_num_threads()
    try:
        for path, count in zip(paths.smc_paths() * 2, (1, 3, 2, 1), strict=True):
            torch.set_num_threads(count)
            with paths.prefer(smc=path):
                assert_same_bits(public_step(*inputs), first)
    finally:
        torch.set_num_threads(threads)
    last = public_step(*(array[2] for array in inputs[:3]), *inputs[3:], first_filter=2)
    assert_same_bits(last, [array[2] for array in first])


@pytest.mark.large
def test_wide_states_that_lie_gigabytes_apart(cuda):
    particles, *rest = problem(cuda, (), 2, 20, 2)
    apart = particles.new_empty(2**29 + 20).as_strided((2, 20), (2**29, 1)).copy_(particles)
    assert_same_bits(public_step(apart, *rest), public_step(particles, *rest))


@pytest.mark.parametrize("size", [4, 6, 20])
def test_strided_and_unaligned_inputs_give_the_same_bits(smc_device, size):
    inputs = problem(smc_device, (2, 3), 1500, size, 2, correlated=True)
    expected = public_step(*inputs)

    def reversed_axes(a):
        order = tuple(reversed(range(a.ndim)))
        return a.permute(order).contiguous().permute(order)

    def unaligned(a):
        return torch.cat([a.new_zeros(1), a.flatten()])[1:].view(a.shape)

    def spaced(a):
        return torch.stack([a, a * np.nan], -1)[..., 0]

    for layout in (reversed_axes, unaligned, spaced):
        views = [layout(array) for array in inputs]
        assert_same_bits(public_step(*views), expected)
        assert_same_bits(views, inputs)


@pytest.mark.parametrize("size", [3, 18])
def test_parameters_and_inputs_broadcast(smc_device, size):
    x, log_w, y, A, C, Q, R = problem(smc_device, (), 200, size, 2, correlated=True)
    scales = torch.tensor([0.5, 1.0, 2.0], device=smc_device)[:, None, None]
    A, Q, y = A * scales, Q * scales[:2, None], y * scales[:, 0]
    result = public_step(x, log_w, y, A, C, Q, R)
    assert result.particles.shape == (2, 3, 200, size)
    for i, j in np.ndindex(2, 3):
        alone = public_step(x, log_w, y[j], A[j], C, Q[i, 0], R, first_filter=3 * i + j)
        assert_same_bits(alone, [array[i, j] for array in result])


def test_common_noise_gives_every_filter_the_same_draws(smc_device):
    x, *rest = problem(smc_device, (), 100, 4, 2)
    shared = public_step(x.expand(2, -1, -1), *rest, common_noise=True).particles
    separate = public_step(x.expand(2, -1, -1), *rest).particles
    assert torch.equal(shared[0], shared[1])
    assert not torch.equal(separate[0], separate[1])


def test_empty_batch(smc_device):
    result = public_step(*problem(smc_device, (2, 0), 10, 4, 2))
    assert [array.shape for array in result] == [(2, 0, 10, 4), (2, 0, 10), (2, 0)]


@pytest.mark.large
def test_a_batch_too_large_for_one_round(device):
    inputs = problem(device, (300,), 3, 256, 256)
    with paths.prefer(smc="tiled"):
        whole = public_step(*inputs, dtype="float64")
    last = public_step(*(a[-1] for a in inputs[:3]), *inputs[3:], first_filter=299, dtype="float64")
    assert_same_bits(last, [array[-1] for array in whole])


@pytest.mark.large
def test_the_most_particles_with_offsets_past_32_bits(cuda):
    count, size = 1 << 28, 12
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB")
    _, _, y, A, C, Q, R = problem(cuda, (), 1, size, 2)
    x = torch.rand(count, 1, device=cuda).expand(-1, size)
    result = public_step(x, x.new_zeros(1).expand(count), y * np.nan, A, C, Q, R, t=0)
    assert torch.equal(result.particles, x)
    assert result.log_likelihood.item() == 0


@pytest.mark.parametrize("size", [7, 16, 35])
def test_a_diagonal_transition_matches_float64(smc_device, size):
    inputs = problem(smc_device, (2,), 300, size, 2)
    inputs[3] = torch.diag(torch.randn(size)).to(inputs[3])
    check_against_float64(inputs, given_draws=True)


@pytest.mark.parametrize(("count", "size"), [(1000, 4), (3000, 3), (700, 8)])
def test_a_batch_that_fills_the_device_equals_its_last_filter_alone(smc_device, count, size):
    inputs = problem(smc_device, (1200,), count, size, 2)
    last = public_step(*(array[-1] for array in inputs[:3]), *inputs[3:], first_filter=1199)
    assert_same_bits(last, [array[-1] for array in public_step(*inputs)])


def test_gradients_of_the_transition(device):
    x, log_w, y, A, C, Q, R = problem(device, (2,), 9, 3, 2, torch.float64)

    def resampled(x, A, B, offset, inputs):
        model = smc.LinearGaussian(A=A, C=C, Q=Q, R=R, B=B, state_offset=offset, time_varying="A")
        return smc.step(model, x, log_w, y, inputs=inputs, key=0, t=1).particles

    arguments = (x, torch.stack([-A, A]), C.T, A[0], y)
    assert torch.autograd.gradcheck(resampled, [a.clone().requires_grad_() for a in arguments])


@pytest.mark.parametrize("own", ["", "Q"])
@pytest.mark.parametrize(
    ("filters", "count", "size"), [(9000, 300, 3), (900, 4000, 4), (500, 2100, 12), (60, 70_000, 2)]
)
def test_blocks_that_take_many_tiles_equal_blocks_that_take_one(cuda, own, filters, count, size):
    """Among the filters are failed ones, and ones whose last particle has all the weight."""
    x, log_w, y, A, C, Q, R = problem(cuda, (filters,), count, size, 2, correlated=True)
    log_w[::7], log_w[1::5, -1] = -np.inf, 50
    scale = 1 + torch.rand(filters, 1, 1, device=cuda)

    def run(part):
        arrays = (x[part], log_w[part], y[part], A, C, Q * scale[part] if own else Q, R)
        return public_step(*arrays, first_filter=part.start)

    few = max(100_000 // (count + 1000), 1)
    pieces = [run(slice(first, first + few)) for first in range(0, filters, few)]
    assert_same_bits(run(slice(0, filters)), map(torch.cat, zip(*pieces, strict=True)))


@pytest.mark.parametrize("size", [3, 20])
def test_filters_that_share_a_model_keep_their_own_gaps(smc_device, size):
    x, log_w, y, *model = problem(smc_device, (12,), 9, size, 4, correlated=True)
    y[torch.rand(y.shape) < 0.3] = torch.nan
    whole = public_step(x, log_w, y, *model)
    for k in range(len(y)):
        alone = public_step(x[k], log_w[k], y[k], *model, first_filter=k)
        assert_same_bits(alone, [output[k] for output in whole])
