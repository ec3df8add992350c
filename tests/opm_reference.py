"""The outer-product mean in plain PyTorch, in whatever type it is given."""

import functools
import hashlib

import torch
from torch.nn import functional

import scifuse
from scifuse.opm._options import WEIGHTS

CONVENTIONS = ["per_residue", "alphafold", "boltz", "esmfold", "rosettafold"]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
REMEMBERED = {}  # emptied after the last case of each test


def _fingerprint(x):
    if x is None:
        return None
    data = x.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return x.shape, x.dtype, hashlib.sha256(data.numpy()).digest()


def remembered(reference):
    """A test gives every path and instruction set the same inputs, so `reference` runs once."""

    @functools.wraps(reference)
    def recall(msa, mask, weights, *options):
        arrays = (msa, mask, *weights)
        if any(x is not None and (not x.is_cpu or x.requires_grad) for x in arrays):
            return reference(msa, mask, weights, *options)
        key = (reference, torch.is_autocast_enabled("cpu"), *options, *map(_fingerprint, arrays))
        if key not in REMEMBERED:
            REMEMBERED[key] = reference(msa, mask, weights, *options)
        return REMEMBERED[key]

    return recall


def _product(function, *inputs):
    """Most CPUs take ten times as long in 16 bits, for the same sums in float32, rounded once."""
    if inputs[0].is_cuda or inputs[0].itemsize > 2 or torch.is_autocast_enabled("cpu"):
        return function(*inputs)
    return function(*(x if x is None else x.float() for x in inputs)).to(inputs[0].dtype)


def _outer(a, b):
    return torch.einsum("...sih,...sjk->...ijhk", a, b).flatten(-2)


def plain(msa, mask, weights, convention):
    gain, shift, a_weight, a_bias, b_weight, b_bias, out_weight, out_bias = weights
    mask = torch.ones_like(msa[..., 0]) if mask is None else mask.to(msa.dtype)
    x = functional.layer_norm(msa, msa.shape[-1:], gain, shift)
    a = _product(functional.linear, x, a_weight, a_bias) * mask[..., None]
    b = _product(functional.linear, x, b_weight, b_bias) * mask[..., None]
    z = _product(functional.linear, _product(_outer, a, b), out_weight)
    n = torch.einsum("...si,...sj->...ij", mask, mask)[..., None]
    bias = 0 if out_bias is None else out_bias
    if convention == "per_residue":
        return z / mask.sum(-2).clamp(min=1)[..., None, None] + bias
    if convention == "alphafold":
        return (z + bias) / (n + 1e-3)
    if convention == "boltz":
        return z / n.clamp(min=1) + bias
    if convention == "esmfold":
        return (z + bias) / n.clamp(min=1)
    return z / msa.shape[-3] + bias


@remembered
def exact(msa, mask, weights, convention):
    return plain(msa.double(), mask, [w if w is None else w.double() for w in weights], convention)


def ours(msa, mask, weights, convention, **options):
    named = scifuse.OpmWeights(**dict(zip(WEIGHTS, weights, strict=True)))
    return scifuse.outer_product_mean(msa, mask, named, convention=convention, **options)


def random_weights(device, dtype, c=64, H=32, c_z=128, biases=True):
    weights = []
    for shape in ((c,), (H, c), (H, c), (c_z, H * H)):
        weight = 1 + torch.randn(c) / 4 if len(shape) == 1 else torch.randn(shape) / shape[1] ** 0.5
        weights += [weight, torch.randn(shape[0]) / 2 if biases else None]
    return [w if w is None else w.to(device, dtype) for w in weights]


def problem(device, dtype, shape, H=32, c_z=128, biases=True):
    """(msa, mask, weights). The mask is ragged, but every pair shares the first row."""
    mask = torch.rand(shape[:-1]) < 0.8
    mask[..., 0, :] = True
    weights = random_weights(device, dtype, shape[-1], H, c_z, biases)
    return torch.randn(shape).to(device, dtype), mask.to(device), weights


def relative_error(result, truth):
    return ((result.double() - truth).norm() / truth.norm()).item()


@remembered
def _error_of_plain(*inputs):
    return relative_error(plain(*inputs), exact(*inputs))


def assert_accurate(result, msa, mask, weights, convention):
    """At most twice plain PyTorch's error in the same type, or one unit in the last place."""
    truth = exact(msa, mask, weights, convention)
    assert (result.shape, result.dtype, result.device) == (truth.shape, msa.dtype, msa.device)
    bound = 1e-14
    if msa.dtype != torch.float64:
        theirs = _error_of_plain(msa, mask, weights, convention)
        bound = max(2 * theirs, torch.finfo(msa.dtype).eps)
    error = relative_error(result, truth)
    assert error <= bound < 0.1, (error, bound)
