"""The outer-product mean's values, against float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opm_reference import (
    CONVENTIONS,
    DTYPES,
    assert_accurate,
    exact,
    ours,
    problem,
    random_weights,
    relative_error,
)
from scifuse import _core
from scifuse._adapters.torch import HOST


def assert_close_to_exact(result, msa, mask, weights, convention):
    """For inputs that plain PyTorch gets wrong, and so cannot set the bound for."""
    bound = 1e-14 if result.dtype == torch.float64 else 4 * torch.finfo(result.dtype).eps
    assert relative_error(result, exact(msa, mask, weights, convention)) < bound


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("convention", "expected"),
    [
        ("per_residue", [2, 1.3333, 2, 1]),
        ("alphafold", [1.3329, 1.998, 1.998, 1000]),
        ("boltz", [2, 2, 2, 1]),
        ("esmfold", [1.3333, 2, 2, 1]),
        ("rosettafold", [2, 1.3333, 1.3333, 1]),
    ],
)
def test_conventions_by_hand(opm_device, dtype, convention, expected):
    # Eight equal output channels, so that the fused path serves it too.
    fills = [(4, 0), (4, 1), ((2, 4), 0.25), (2, 0), ((2, 4), 0.25), (2, 0), ((8, 4), 0.25), (8, 1)]
    weights = [torch.ones(shape).to(opm_device, dtype) * value for shape, value in fills]
    msa = torch.randn(3, 3, 4).to(opm_device, dtype)
    z = ours(msa, [[1, 1, 0], [1, 0, 0], [1, 0, 0]], weights, convention)[..., 0]
    found = [z[0, 0].item(), z[0, 1].item(), z[1, 0].item(), z[0, 2].item()]
    assert found == pytest.approx(expected, rel=max(1e-4, torch.finfo(dtype).eps))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "H", "c_z", "convention"),
    [
        ((2, 8, 32, 64), 32, 64, "per_residue"),
        ((1, 131, 64), 32, 128, "alphafold"),
        ((70, 41, 256), 32, 128, "boltz"),
        ((2, 3, 33, 9, 40), 16, 24, "esmfold"),
        ((5, 19, 7), 3, 5, "rosettafold"),
        ((9, 20, 128), 32, 264, "alphafold"),
        ((300, 37, 64), 16, 512, "boltz"),
        ((4, 10, 32), 40, 16, "per_residue"),
    ],
)
def test_error_is_within_twice_pytorchs(opm_device, dtype, shape, H, c_z, convention):
    inputs = (*problem(opm_device, dtype, shape, H, c_z), convention)
    assert_accurate(ours(*inputs), *inputs)


@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 80), st.integers(3, 40), st.integers(8, 70)),
    H=st.integers(2, 34),
    c_z=st.integers(4, 140) | st.sampled_from([8, 64, 120]),
    dtype=st.sampled_from(DTYPES),
    convention=st.sampled_from(CONVENTIONS),
    biases=st.booleans(),
    masked=st.booleans(),
)
def test_any_size(opm_device, sizes, H, c_z, dtype, convention, biases, masked):
    torch.manual_seed(sum(sizes))
    msa, mask, weights = problem(opm_device, dtype, sizes, H, c_z, biases)
    inputs = (msa, mask if masked else None, weights, convention)
    assert_accurate(ours(*inputs), *inputs)


def test_smallest_and_empty(opm_device):
    inputs = (*problem(opm_device, torch.float64, (1, 1, 1), 1, 1), "boltz")
    assert_accurate(ours(*inputs), *inputs)
    assert ours(*problem(opm_device, torch.float16, (0, 3, 5, 8)), "boltz").shape == (0, 5, 5, 128)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_many_blocks_get_the_bias_once(opm_device, dtype):
    """More pairs than one block, or than the fused kernel's first wave, on any path."""
    shape = (2, 40, 270, 32) if opm_device == "cuda" else (2, 2, 135, 8)
    msa, mask, weights = problem(opm_device, dtype, shape, c_z=128 if opm_device == "cuda" else 8)
    assert_close_to_exact(ours(msa, mask, weights, "esmfold"), msa, mask, weights, "esmfold")


@pytest.mark.parametrize("live_rows", [1024, 1])
def test_float16_neither_overflows_nor_underflows(opm_device, live_rows):
    msa, _, weights = problem(opm_device, torch.float16, (1024, 5, 32), c_z=8)
    size = 8 if live_rows > 1 else 0.05
    for k in (2, 4):
        weights[k], weights[k + 1] = weights[k] * size / 8, torch.full_like(weights[k + 1], size)
    weights[7] = None
    mask = (torch.arange(1024, device=opm_device) < live_rows)[:, None].expand(-1, 5)
    assert_close_to_exact(ours(msa, mask, weights, "boltz"), msa, mask, weights, "boltz")


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_masked_cells_are_ignored_whatever_they_hold(opm_device, dtype, convention):
    msa, mask, weights = problem(opm_device, dtype, (2, 6, 11, 32), c_z=16)
    mask[0, :, 4] = mask[1] = False
    clean = ours(msa, mask, weights, convention)
    assert_close_to_exact(clean, msa, mask, weights, convention)
    factor = 1000 if convention == "alphafold" else 1
    torch.testing.assert_close(
        clean[0, :, 4], (weights[7].float() * factor).to(dtype).expand(11, -1)
    )
    for garbage in (np.nan, np.inf, 1e30):
        assert torch.equal(
            ours(msa.masked_fill(~mask[..., None], garbage), mask, weights, convention), clean
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("channels", [24, 64])
def test_a_live_cell_that_is_not_finite_spoils_its_row_and_column(
    opm_device, dtype, fault, channels
):
    msa, _, weights = problem(opm_device, dtype, (6, 11, channels), c_z=16)
    msa[2, 3, 5] = fault
    expected = exact(msa, None, weights, "boltz").isnan()
    assert expected.sum() == 21 * 16
    assert torch.equal(ours(msa, None, weights, "boltz").isnan(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("which", range(8))
def test_a_nan_in_any_weight_shows(opm_device, dtype, which):
    msa, _, weights = problem(opm_device, dtype, (6, 11, 64), c_z=16)
    # As the device makes one, since its bits differ from NumPy's.
    weights[which].view(-1)[3] = msa.new_zeros(()) / msa.new_zeros(())
    expected = exact(msa, None, weights, "boltz").isnan()
    assert expected.any()
    assert torch.equal(ours(msa, None, weights, "boltz").isnan(), expected)


@pytest.mark.parametrize("channels", [8, 40, 64])
def test_a_large_constant_cell_in_float16(opm_device, channels):
    msa, _, weights = problem(opm_device, torch.float16, (4, 5, channels), c_z=16)
    msa[0, 2] = 512
    assert (
        relative_error(ours(msa, None, weights, "boltz"), exact(msa, None, weights, "boltz")) < 0.01
    )


def test_a_negative_count_does_not_overflow_float16(opm_device):
    msa, _, weights = problem(opm_device, torch.float16, (1024, 5, 32), c_z=8)
    weights[3], weights[5] = weights[3] * 0 + 9, weights[5] * 0 + 9
    mask = torch.tensor([-1, 1, 1, 1, 1]).to(msa).expand(1024, -1)
    assert_close_to_exact(ours(msa, mask, weights, "alphafold"), msa, mask, weights, "alphafold")


def test_a_bfloat16_mask_is_counted_exactly(opm_device):
    # With no products the result is bias / (count + eps), and float32 resolves 4097 from 4096.
    msa, _, weights = problem(opm_device, torch.float32, (4097, 2, 8), 2, 8)
    weights[6], weights[7] = weights[6] * 0, torch.full_like(weights[7], 4097)
    mask = torch.ones(4097, 2, device=opm_device, dtype=torch.bfloat16)
    assert (ours(msa, mask, weights, "esmfold") - 1).abs().max() < 1e-6
    # bfloat16 resolves it once a negative last row has cancelled most of the count.
    mask[-1, 0], weights[7] = -4032, torch.full_like(weights[7], 64)
    halves = [w.bfloat16() for w in weights]
    assert (ours(msa.bfloat16(), mask, halves, "esmfold")[0, 1] == 1).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("convention", ["per_residue", "alphafold"])
def test_masks_that_are_not_binary(opm_device, dtype, convention):
    msa, mask, weights = problem(opm_device, dtype, (60, 28, 32), c_z=32)
    mask = mask.to(dtype)
    mask[:20, :12] = 2 * torch.rand(20, 12) + 0.1
    inputs = (msa, mask, weights, convention)
    assert_accurate(ours(*inputs), *inputs)


def test_a_large_offset_does_not_spoil_the_norm(opm_device):
    msa, mask, weights = problem(opm_device, torch.float32, (4, 12, 96))
    inputs = (msa + 1000, mask, weights, "boltz")
    assert_accurate(ours(*inputs), *inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(2, 5, 18, 64), (2, 60, 41, 128)])
def test_layouts_and_mask_types_give_the_same_bits(opm_device, dtype, shape):
    msa, mask, weights = problem(opm_device, dtype, shape, c_z=16)
    expected = ours(msa, mask, weights, "boltz")
    layouts = (
        lambda a: a.transpose(0, -1).contiguous().transpose(0, -1),
        lambda a: a.transpose(1, 2).contiguous().transpose(1, 2) if a.ndim > 2 else a,
        lambda a: torch.cat([a.new_zeros(1), a.flatten()])[1:].view(a.shape),
        lambda a: torch.stack([a, a], -1)[..., 0],
    )
    for layout in layouts:
        assert torch.equal(
            ours(layout(msa), layout(mask), list(map(layout, weights)), "boltz"), expected
        )
    for kind in (*DTYPES, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
        assert torch.equal(ours(msa, mask.to(kind), weights, "boltz"), expected)
    assert torch.equal(
        ours(msa, mask[0], weights, "boltz"), ours(msa, mask[[0, 0]], weights, "boltz")
    )


def test_bits_do_not_depend_on_threads(opm_device):
    inputs = (*problem(opm_device, torch.bfloat16, (20, 70, 32), c_z=32), "alphafold")
    first, threads = ours(*inputs), torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert torch.equal(ours(*inputs), first)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("convention", ["per_residue", "alphafold"])
def test_the_core_takes_separate_ranges(opm_device, convention):
    msa, mask, weights = problem(opm_device, torch.float16, (2, 7, 50, 32), c_z=16)
    options = (convention, 1e-5, 1e-3, None, False, False, _core.preferred_opm_path())
    arrays = (msa, mask, *weights)
    part = _core.outer_product_mean(HOST, arrays, options, None, False, None, (3, 40), (29, 50))
    assert relative_error(part, exact(msa, mask, weights, convention)[:, 3:40, 29:]) < 2e-3


def test_epsilons_are_used(device):
    msa, mask, weights = problem(device, torch.float64, (3, 4, 8))
    # Scaling the input by 10 and the epsilon by 100 leaves the norm as it was.
    torch.testing.assert_close(
        ours(10 * msa, mask, weights, "boltz", norm_eps=1e-3), exact(msa, mask, weights, "boltz")
    )
    torch.testing.assert_close(
        ours(msa, mask, weights, "alphafold", count_eps=0), exact(msa, mask, weights, "esmfold")
    )


def test_tf32_is_used_only_when_allowed(cuda):
    inputs = (*problem(cuda, torch.float32, (200, 64, 64)), "boltz")
    truth = exact(*inputs)
    assert relative_error(ours(*inputs), truth) < 2e-6
    torch.set_float32_matmul_precision("high")
    try:
        assert 2e-5 < relative_error(ours(*inputs), truth) < 2e-3
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.large
def test_a_result_past_two_billion_elements(opm_device):
    if opm_device == "cpu":
        pytest.skip("takes minutes on a CPU")
    residues = 4200
    msa, mask, _ = problem(opm_device, torch.bfloat16, (2, residues, 32))
    weights = random_weights(opm_device, torch.bfloat16, c=32)
    picked = torch.tensor([0, 1, 2047, 3993, 3994, 3995, residues - 1], device=opm_device)
    part = ours(msa, mask, weights, "boltz")[picked[:, None], picked]
    assert_close_to_exact(part, msa[:, picked], mask[:, picked], weights, "boltz")


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_shallow_alignment_of_whole_and_partial_tiles(opm_device, dtype):
    inputs = (*problem(opm_device, dtype, (3, 150 if opm_device == "cuda" else 9, 32)), "alphafold")
    assert_accurate(ours(*inputs), *inputs)
