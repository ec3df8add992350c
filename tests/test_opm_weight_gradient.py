"""Hopper's gradient of W at any depth in bfloat16, from outer products that are never stored."""

import pytest
import torch

from opm_reference import ours, problem, relative_error
from test_opm_gradients import (
    KEEP,
    RECOMPUTE,
    assert_accurate_gradients,
    gradients,
    upstream,
)


@pytest.mark.parametrize(
    ("shape", "H", "c_z"),
    [
        ((129, 1, 16), 32, 128),
        ((256, 128, 64), 32, 128),
        ((3, 137, 65, 24), 25, 13),
        ((2, 200, 147, 32), 31, 72),
        ((1000, 60, 16), 32, 64),
        pytest.param((160, 390, 16), 32, 128, marks=pytest.mark.large),  # in two blocks
        pytest.param((110, 130, 33, 8), 32, 8, marks=pytest.mark.large),  # in two rounds
    ],
)
def test_error_is_within_twice_pytorchs(hopper, shape, H, c_z):
    inputs = problem(hopper, torch.bfloat16, shape, H, c_z)
    assert_accurate_gradients(*inputs, "alphafold", keep_bytes=RECOMPUTE)


def test_it_is_the_gradient_from_a_kept_outer_product(hopper):
    inputs = (ours, *problem(hopper, torch.bfloat16, (2, 300, 200, 32)), "boltz")
    found, expected = (gradients(*inputs, keep_bytes=room) for room in (RECOMPUTE, KEEP))
    assert relative_error(found["out_weight"], expected["out_weight"].double()) < 1e-3


def test_it_has_the_same_bits_alone(hopper):
    msa, mask, weights = problem(hopper, torch.bfloat16, (150, 90, 32))
    expected = gradients(ours, msa, mask, weights, "boltz", keep_bytes=RECOMPUTE)
    weights[6] = weights[6].detach().requires_grad_()
    z = ours(msa, mask, weights, "boltz", keep_bytes=RECOMPUTE)
    assert torch.equal(torch.autograd.grad(z, weights[6], upstream(z))[0], expected["out_weight"])
