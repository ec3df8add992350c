"""Hopper's backward pass for up to 128 rows in bfloat16, which stores no outer product."""

import itertools

import pytest
import torch

from opm_reference import ours, plain, problem, relative_error
from scifuse import _core
from scifuse._adapters.torch import HOST
from test_opm_gradients import (
    KEEP,
    RECOMPUTE,
    assert_accurate_gradients,
    assert_same_gradients,
    gradients,
    leaves,
    upstream,
    with_strided_gradient,
)


@pytest.mark.parametrize(
    ("shape", "H", "c_z"),
    [
        ((128, 256, 256), 32, 128),
        ((1, 1, 64), 32, 128),
        ((5, 7, 24), 25, 13),
        ((3, 127, 33, 64), 31, 72),
        ((2, 2, 40, 97, 128), 32, 64),
        pytest.param((70, 540, 64), 32, 128, marks=pytest.mark.large),  # more tasks than blocks
        ((173, 9, 20, 32), 32, 128),  # in rounds, of which the last is shorter
    ],
)
def test_error_is_within_twice_pytorchs(hopper, shape, H, c_z):
    assert_accurate_gradients(*problem(hopper, torch.bfloat16, shape, H, c_z), "alphafold")


@pytest.mark.large
@pytest.mark.parametrize("keep_bytes", [KEEP, RECOMPUTE])
def test_one_row_more_is_the_librarys(hopper, keep_bytes):
    inputs = problem(hopper, torch.bfloat16, (2, 129, 450, 32))
    assert_accurate_gradients(*inputs, "esmfold", keep_bytes=keep_bytes)


def test_the_bits_do_not_depend_on_what_else_is_wanted_or_on_strides(hopper):
    msa, mask, weights = problem(hopper, torch.bfloat16, (2, 66, 75, 64), 32, 40)
    expected = gradients(ours, msa, mask, weights, "boltz")
    for name, k in zip(expected, itertools.count()):
        inputs = [x.detach().requires_grad_(n == k) for n, x in enumerate((msa, *weights))]
        z = ours(inputs[0], mask, inputs[1:], "boltz")
        assert torch.equal(torch.autograd.grad(z, inputs[k], upstream(z))[0], expected[name]), name
    weights[6] = weights[6].T.contiguous().T
    assert_same_gradients(gradients(with_strided_gradient, msa, mask, weights, "boltz"), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_nothing_is_kept_until_the_library_needs_it(hopper, compiled):
    def largest_saved(depth):
        msa, mask, weights = problem(hopper, torch.bfloat16, (depth, 64, 8))
        function = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), id):
            function(msa, mask, leaves(weights), "boltz")
        return max(sizes)

    assert largest_saved(128) < 64 * 64 * 2048 <= largest_saved(129)


@pytest.mark.parametrize(("rows", "columns"), [((3, 14), (0, 200)), ((0, 200), (129, 160))])
@pytest.mark.parametrize("depth", [100, 140])
def test_separate_ranges(hopper, rows, columns, depth):
    msa, mask, weights = problem(hopper, torch.bfloat16, (2, depth, 200, 32))

    def block(*inputs):
        return plain(*inputs)[:, slice(*rows), slice(*columns)]

    truth = gradients(block, msa, mask, weights, "boltz", torch.float64)
    theirs = gradients(block, msa, mask, weights, "boltz")
    options = ("boltz", 1e-5, 1e-3, None, False, False, _core.preferred_opm_path())
    gradient = upstream(block(msa, mask, weights, "boltz"))
    found = _core.outer_product_mean_backward(
        HOST, (msa, mask, *weights), options, gradient, [True] * 9, None, rows, columns
    )
    for own, name in zip(found, truth, strict=True):
        assert relative_error(own, truth[name]) <= 2 * relative_error(theirs[name], truth[name])
