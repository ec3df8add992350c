"""What `outer_product_mean` accepts, and what it refuses."""

import ml_dtypes
import numpy as np
import pytest
import torch

from opm_reference import DTYPES, ours, problem
from scifuse.opm._options import WEIGHTS


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def small(dtype=torch.float32, device="cpu"):
    return problem(device, dtype, (2, 3, 5, 8), 4, 6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_numpy_and_torch_agree(dtype):
    msa, mask, weights = small(dtype)
    expected = ours(msa, mask, weights, "boltz")
    arrays = list(map(to_numpy, weights))
    result = ours(to_numpy(msa), mask.numpy(), arrays, "boltz")
    assert result.dtype == arrays[0].dtype
    np.testing.assert_array_equal(result, to_numpy(expected))
    assert torch.equal(ours(msa, mask.numpy(), arrays, "boltz"), expected)


@pytest.mark.parametrize("convert", [to_numpy, torch.as_tensor])
def test_lists_integers_and_odd_arrays(convert):
    msa, mask, weights = small()
    msa, weights[0] = (3 * msa).round(), torch.ones(8)
    expected = ours(msa, mask, weights, "boltz").numpy()
    given = list(map(convert, weights))
    backwards = np.flip(np.flip(msa.numpy()).copy())
    backwards.flags.writeable = False
    for form in (msa.tolist(), convert(msa.long()), msa.numpy().astype(">f4"), backwards):
        np.testing.assert_array_equal(ours(form, mask.tolist(), given, "boltz"), expected)
    for gain in ([1.0] * 8, convert(torch.ones(8, dtype=torch.int64))):
        result = ours(convert(msa), mask.numpy().astype(np.uint32), [gain, *given[1:]], "boltz")
        np.testing.assert_array_equal(result, expected)
    gain, zeros = convert(torch.ones(8, dtype=torch.int64)), convert(torch.zeros(2, 5, 5, 6).long())
    result = ours(convert(msa), convert(mask), [gain, *given[1:]], "boltz", residual=zeros)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("convert", [to_numpy, torch.as_tensor])
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("msa", torch.zeros(5, 8), ValueError),
        ("msa", torch.zeros(2, 0, 5, 8), ValueError),
        ("msa", torch.zeros(2, 3, 5, 8, dtype=torch.complex64), TypeError),
        ("msa", torch.zeros(()).expand(1, 2**20 + 1, 8), ValueError),
        ("msa", torch.zeros(()).expand(2**24 + 1, 1, 8), ValueError),
        ("msa", torch.zeros((), dtype=torch.int8).expand(2**24, 2**20, 8), ValueError),
        ("msa", None, TypeError),
        ("mask", torch.zeros(2, 5, 3), ValueError),
        ("mask", torch.zeros(2, 1, 5), ValueError),
        ("mask", torch.zeros(3, 3, 5), ValueError),
        ("norm_weight", torch.zeros(7), ValueError),
        ("norm_weight", None, TypeError),
        ("norm_bias", torch.zeros(8, dtype=torch.float64), TypeError),
        ("a_weight", torch.zeros(8, 4), ValueError),
        ("a_bias", torch.zeros(1, 4), ValueError),
        ("b_weight", torch.zeros(5, 8), ValueError),
        ("out_weight", torch.zeros(16, 6), ValueError),
        ("out_weight", torch.zeros(6, 16, dtype=torch.float16), TypeError),
        ("out_bias", torch.zeros(5), ValueError),
    ],
)
def test_bad_arrays_are_named(convert, name, value, error):
    msa, mask, weights = small()
    inputs = dict(zip(("msa", "mask", *WEIGHTS), (msa, mask, *weights), strict=True)) | {
        name: value
    }
    msa, mask, *weights = (array if array is None else convert(array) for array in inputs.values())
    with pytest.raises(error, match=f"^{name} "):
        ours(msa, mask, weights, "boltz")


@pytest.mark.parametrize(
    ("name", "value"),
    [("convention", "openfold"), ("convention", None), ("norm_eps", -1), ("count_eps", np.nan)],
)
def test_bad_options_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        ours(*small(), **{"convention": "boltz", name: value})


def test_mixed_devices_are_named(cuda):
    msa, mask, weights = small(device=cuda)
    with pytest.raises(ValueError, match=r"^mask is on cpu"):
        ours(msa, mask.cpu(), weights, "boltz")
    with pytest.raises(ValueError, match=r"^out_bias is on cpu"):
        ours(msa, mask, [*weights[:7], weights[7].cpu()], "boltz")
