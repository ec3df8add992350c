"""Padding, `residual=` and `precision="int8"`."""

import numpy as np
import pytest
import torch

from opm_reference import (
    CONVENTIONS,
    DTYPES,
    assert_accurate,
    exact,
    ours,
    plain,
    problem,
    relative_error,
)


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_padding_anywhere_changes_nothing(opm_device, dtype, convention):
    depth, residues = (1100, 600) if opm_device == "cuda" else (40, 140)
    msa, mask, weights = problem(opm_device, dtype, (4, depth, residues, 8), 4, 8)
    mask[0, 1:][torch.rand(depth - 1) < 0.7] = False
    mask[0, :, 41:] = mask[1] = mask[2, 3:] = mask[3, :, 5:] = False
    result = ours(msa, mask, weights, convention)
    assert_accurate(result, msa, mask, weights, convention)
    # Pairs of padding can be a thousand times larger than the rest, which are also checked alone.
    truth, theirs = exact(msa, mask, weights, convention), plain(msa, mask, weights, convention)
    for live in (np.s_[0, :41, :41], np.s_[2], np.s_[3, :5, :5]):
        bound = max(2 * relative_error(theirs[live], truth[live]), torch.finfo(dtype).eps)
        assert relative_error(result[live], truth[live]) <= bound


def test_a_negative_zero_is_padding_and_one_last_cell_is_not(opm_device):
    msa, _, weights = problem(opm_device, torch.bfloat16, (70, 40, 8), 4, 8)
    mask = -torch.zeros_like(msa[..., 0])
    mask[-1, 0] = mask[5, 33] = 1
    assert_accurate(ours(msa, mask, weights, "boltz"), msa, mask, weights, "boltz")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("residues", "c_z"), [(19, 5), (19, 136), (140, 128)])
def test_residual(opm_device, dtype, residues, c_z):
    msa, mask, weights = problem(opm_device, dtype, (2, 3, residues, 8), 4, c_z)
    mask[1, :, 9:] = False
    update = exact(msa, mask, weights, "boltz")
    alone = relative_error(ours(msa, mask, weights, "boltz"), update)
    for kind in {dtype, torch.float32 if dtype.itemsize == 2 else dtype}:
        z = torch.randn_like(update).to(kind)
        before = z.clone()
        result = ours(msa, mask, weights, "boltz", residual=z)
        assert torch.equal(z, before)
        assert result.dtype == kind
        assert relative_error(result, z + update) <= max(alone, torch.finfo(kind).eps)
        assert ours(msa, mask, weights, "boltz", residual=z, inplace=True) is z
        assert torch.equal(z, result)


def test_a_residual_may_be_any_view(device):
    inputs = (*problem(device, torch.float32, (3, 6, 8), 4, 8), "boltz")
    z = torch.randn(6, 6, 8, device=device)
    expected = ours(*inputs, residual=z)
    for view in (
        z.transpose(0, 1).contiguous().transpose(0, 1),
        torch.cat([z.new_zeros(1), z.flatten()])[1:].view(z.shape),
    ):
        assert torch.equal(ours(*inputs, residual=view), expected)
        assert torch.equal(view, z)
        ours(*inputs, residual=view, inplace=True)
        assert torch.equal(view, expected)


def test_a_numpy_residual():
    msa, mask, weights = problem("cpu", torch.float32, (3, 6, 8), 4, 8)
    inputs = (msa.numpy(), mask.numpy(), [w.numpy() for w in weights], "boltz")
    z = np.arange(6 * 6 * 8, dtype=np.float32).reshape(6, 6, 8)
    expected = z + ours(*inputs)
    for form in (z.tolist(), z.astype(int)):
        np.testing.assert_array_equal(ours(*inputs, residual=form), expected)
    for form in (z.copy(), np.asfortranarray(z), z.astype(">f4")):
        np.testing.assert_array_equal(ours(*inputs, residual=form), expected)
        np.testing.assert_array_equal(form, z)
        assert ours(*inputs, residual=form, inplace=True) is form
        np.testing.assert_array_equal(form, expected)
    z.flags.writeable = False
    for unwritable in (z, z.tolist(), z.astype(int), None):
        with pytest.raises(TypeError, match=r"^residual "):
            ours(*inputs, residual=unwritable, inplace=True)


def test_autograd_sees_a_residual_change(device):
    inputs = (*problem(device, torch.float32, (3, 6, 8), 4, 8), "boltz")
    leaf = torch.ones(6, 6, 8, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        ours(*inputs, residual=leaf, inplace=True)
    assert (leaf == 1).all()
    z = leaf.exp()
    with torch.no_grad():
        ours(*inputs, residual=z, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        z.sum().backward()


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("residual", torch.zeros(6, 6, 7), ValueError),
        ("residual", torch.zeros(1, 6, 6, 8), ValueError),
        ("residual", torch.zeros(6, 6, 8, dtype=torch.bfloat16), TypeError),
        ("precision", "fp8", ValueError),
        ("precision", "int8", TypeError),
        ("keep_bytes", -1, ValueError),
        ("keep_bytes", "1 GiB", ValueError),
    ],
)
def test_bad_options_are_named(name, value, error):
    msa, mask, weights = problem("cpu", torch.float32, (3, 6, 8), 4, 8)
    with pytest.raises(error, match=f"^{name} "):
        ours(msa.requires_grad_(), mask, weights, "boltz", **{name: value})


def test_int8_is_only_a_permission(device):
    inputs = (*problem(device, torch.bfloat16, (3, 6, 8), 4, 8), "boltz")
    assert torch.equal(ours(*inputs, precision="int8"), ours(*inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "c_z"),
    [((1, 9, 64), 8), ((2, 97, 45, 64), 128), ((1000, 70, 32), 264), ((7000, 9, 16), 8)],
)
def test_int8_on_noise(hopper, dtype, shape, c_z):
    msa, mask, weights = problem(hopper, dtype, shape, c_z=c_z, biases=False)
    mask[..., 2::3, :] = mask[..., 37:] = False
    inputs = (msa.masked_fill(~mask[..., None], np.nan), mask, weights, "alphafold")
    result = ours(*inputs, precision="int8")
    # Each side rounds to steps of about 3.3 / 127 deviations, an error of 0.75%.
    assert relative_error(result, exact(msa, mask, weights, "alphafold")) < 0.015
    assert shape[0] == 1 or not torch.equal(result, ours(*inputs))


def test_int8_loses_nothing_to_a_large_mean(hopper):
    msa, _, weights = problem(hopper, torch.float16, (500, 20, 32))
    weights[3], weights[5] = weights[3] * 40, weights[5] * 40
    result = ours(msa, None, weights, "boltz", precision="int8")
    assert relative_error(result, exact(msa, None, weights, "boltz")) < 1e-3


def test_int8_keeps_a_nan(hopper):
    msa, _, weights = problem(hopper, torch.bfloat16, (500, 20, 32))
    msa[7, 3, 5] = np.nan
    found = ours(msa, None, weights, "boltz", precision="int8")
    assert torch.equal(found.isnan(), exact(msa, None, weights, "boltz").isnan())


def test_int8_gives_nothing_for_residues_that_share_no_row(hopper):
    msa, _, weights = problem(hopper, torch.bfloat16, (500, 20, 32), biases=False)
    mask = (torch.arange(500)[:, None] % 2 == torch.arange(20) // 10).to(hopper)
    assert not ours(msa, mask, weights, "alphafold", precision="int8")[:10, 10:].any()
