"""The outer-product mean's backward pass, against autograd through the plain formula."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from opm_reference import CONVENTIONS, DTYPES, ours, plain, problem, relative_error, remembered
from scifuse import _core, paths
from scifuse._adapters.torch import HOST
from scifuse.opm._options import WEIGHTS

KEEP, RECOMPUTE = 1 << 40, 0


def leaves(tensors, dtype=None):
    return [x if x is None else x.detach().to(dtype).requires_grad_() for x in tensors]


def upstream(z):
    """Values that every type holds exactly, so that all are given the same gradient."""
    seeded = torch.Generator(z.device).manual_seed(1)
    return (torch.randint(-64, 65, z.shape, generator=seeded, device=z.device) / 64).to(z.dtype)


def gradients(function, msa, mask, weights, convention, dtype=None, **options):
    inputs = leaves((msa, *weights), dtype)
    z = function(inputs[0], mask, inputs[1:], convention, **options)
    z.backward(upstream(z))
    pairs = zip(("msa", *WEIGHTS), inputs, strict=True)
    return {name: x.grad for name, x in pairs if x is not None}


def with_strided_gradient(*inputs):
    z = ours(*inputs)
    z.register_hook(lambda gradient: gradient.transpose(1, 3).contiguous().transpose(1, 3))
    return z


@remembered
def _exact_and_plain_gradients(msa, mask, weights, convention, plain):
    inputs = (plain, msa, mask, weights, convention)
    truth = gradients(*inputs, torch.float64)
    return truth, truth if msa.dtype == torch.float64 else gradients(*inputs)


def assert_accurate_gradients(msa, mask, weights, convention, ours=ours, plain=plain, **options):
    """At most twice plain PyTorch's error in the same type, or two units in the last place."""
    inputs = (msa, mask, weights, convention)
    found = gradients(ours, *inputs, **options)
    truth, theirs = _exact_and_plain_gradients(*inputs, plain)
    for name, gradient in found.items():
        assert (gradient.shape, gradient.dtype) == (theirs[name].shape, theirs[name].dtype)
        bound = max(2 * relative_error(theirs[name], truth[name]), 2 * torch.finfo(msa.dtype).eps)
        bound = 1e-13 if msa.dtype == torch.float64 else min(bound, 0.03)
        error = relative_error(gradient, truth[name])
        assert error <= bound, (name, error, bound)


def assert_same_gradients(found, expected):
    for name, gradient in expected.items():
        assert torch.equal(found[name], gradient), name


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_gradcheck(opm_device, convention):
    msa, mask, weights = problem(opm_device, torch.float64, (2, 3, 4, 5), 2, 3)
    inputs = leaves((msa, *weights, msa.new_zeros(2, 4, 4, 3)))

    def function(msa, *rest):
        return ours(msa, mask, rest[:-1], convention, residual=rest[-1])

    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "H", "c_z", "convention", "keep_bytes"),
    [
        ((2, 8, 32, 64), 32, 64, "per_residue", KEEP),
        ((1, 45, 64), 32, 128, "alphafold", KEEP),
        ((70, 21, 136), 32, 136, "boltz", KEEP),
        ((70, 21, 136), 32, 136, "boltz", RECOMPUTE),
        ((2, 3, 66, 9, 40), 16, 24, "esmfold", KEEP),
        ((2, 65, 35, 17), 11, 13, "rosettafold", KEEP),
        ((67, 10, 32), 40, 16, "alphafold", KEEP),
        ((3, 30, 256), 32, 16, "boltz", KEEP),
        ((70, 69, 256), 32, 16, "alphafold", KEEP),
        ((66, 70, 128), 16, 16, "boltz", KEEP),
    ],
)
def test_error_is_within_twice_pytorchs(opm_device, dtype, shape, H, c_z, convention, keep_bytes):
    inputs = problem(opm_device, dtype, shape, H, c_z)
    assert_accurate_gradients(*inputs, convention, keep_bytes=keep_bytes)


@given(
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 90), st.integers(5, 26), st.integers(8, 70)),
    H=st.integers(6, 34),
    c_z=st.integers(6, 40) | st.sampled_from([8, 24]),
    dtype=st.sampled_from([torch.bfloat16, torch.float64]),
    convention=st.sampled_from(CONVENTIONS),
    biases=st.booleans(),
    masked=st.booleans(),
    keep_bytes=st.sampled_from([KEEP, RECOMPUTE]),
)
def test_any_size(opm_device, sizes, H, c_z, dtype, convention, biases, masked, keep_bytes):
    torch.manual_seed(sum(sizes))
    msa, mask, weights = problem(opm_device, dtype, sizes, H, c_z, biases)
    mask = mask if masked else None
    assert_accurate_gradients(msa, mask, weights, convention, keep_bytes=keep_bytes)


@pytest.mark.parametrize("keep_bytes", [KEEP, RECOMPUTE])
def test_many_blocks_and_rounds(opm_device, keep_bytes):
    if opm_device == "cuda":
        inputs = problem(opm_device, torch.bfloat16, (2, 70, 450, 32))
    else:
        inputs = problem(opm_device, torch.float64, (2, 66, 135, 8), 12, 20)
    assert_accurate_gradients(*inputs, "esmfold", keep_bytes=keep_bytes)


@pytest.mark.parametrize("keep_bytes", [KEEP, RECOMPUTE])
@pytest.mark.parametrize(("batch", "residues", "H"), [(2, 45, 32), (5, 7, 8)])
def test_short_rows_of_pairs_on_the_cpu(keep_bytes, batch, residues, H):
    """They are joined, in several blocks or over several items."""
    inputs = problem("cpu", torch.float64, (batch, 66, residues, 8), H, 90)
    assert_accurate_gradients(*inputs, "esmfold", keep_bytes=keep_bytes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("batch", "residues", "c_z"), [(3, 21, 13), (1, 150, 200), (2, 601, 128)])
def test_a_single_sequence(cuda, dtype, batch, residues, c_z):
    msa, _, weights = problem(cuda, dtype, (batch, 1, residues, 64), 32, c_z)
    inputs = (msa, torch.rand(batch, 1, residues).to(msa) + 0.5, weights, "esmfold")
    assert_accurate_gradients(*inputs)
    assert_same_gradients(gradients(with_strided_gradient, *inputs), gradients(ours, *inputs))
    weights[2].requires_grad_()
    z = ours(*inputs)
    assert torch.equal(
        *torch.autograd.grad(z, weights[2], upstream(z)), gradients(ours, *inputs)["a_weight"]
    )


def test_more_cells_than_are_taken_at_once(device):
    depth = 60_000 if device == "cuda" else 2000
    assert_accurate_gradients(*problem(device, torch.float64, (depth, 5, 64), 4, 4), "boltz")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("keep_bytes", [KEEP, RECOMPUTE])
def test_masked_cells_and_padding_pass_nothing_back(opm_device, dtype, keep_bytes):
    msa, mask, weights = problem(opm_device, dtype, (3, 70, 50, 16), 8, 16)
    mask[0, :, 14:] = mask[0, 1::2] = mask[1] = False
    assert_accurate_gradients(msa, mask, weights, "boltz", keep_bytes=keep_bytes)
    clean = gradients(ours, msa, mask, weights, "boltz", keep_bytes=keep_bytes)
    assert not clean["msa"][~mask].any()
    for garbage in (np.nan, np.inf):
        dirty = msa.masked_fill(~mask[..., None], garbage)
        assert_same_gradients(
            gradients(ours, dirty, mask, weights, "boltz", keep_bytes=keep_bytes), clean
        )


def test_masks_that_are_not_binary_or_broadcast(opm_device):
    msa, _, weights = problem(opm_device, torch.float64, (6, 7, 8), 4, 8)
    assert_accurate_gradients(msa, 2 * torch.rand(3, 6, 7).to(msa), weights, "alphafold")


def test_float16_gradients_do_not_overflow(opm_device):
    msa, mask, weights = problem(opm_device, torch.float16, (1024, 5, 32), 8, 8)
    weights[3], weights[5] = weights[3] * 0 + 9, weights[5] * 0 + 9
    weights[6], weights[7] = weights[6] * 300, None
    mask[:, -1] = False
    found = gradients(ours, msa, mask, weights, "alphafold")
    for name, truth in gradients(plain, msa, mask, weights, "alphafold", torch.float64).items():
        assert relative_error(found[name], truth) < 4e-3, name


def test_a_tiny_gain_keeps_its_digits_in_float16(device):
    msa, mask, weights = problem(device, torch.float16, (9, 20, 64), c_z=16)
    weights[0], weights[2], weights[4] = weights[0] / 4096, weights[2] / 64, weights[4] / 64
    weights[6] = weights[6] * 4096
    assert_accurate_gradients(msa, mask, weights, "boltz")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("depth", [1, 70])
def test_a_nan_in_the_gradient_is_passed_back(opm_device, dtype, depth):
    msa, _, weights = problem(opm_device, dtype, (depth, 9, 64), c_z=16)
    inputs = leaves((msa, *weights))
    z = ours(inputs[0], None, inputs[1:], "boltz")
    gradient = upstream(z)
    gradient[2, 4, 7] = np.nan
    found = torch.autograd.grad(z, inputs, gradient)
    assert found[0][:, [2, 4]].isnan().all()
    assert all(own.isnan().any() for own in found)


def test_pairs_whose_counts_cancel_have_gradients_in_float16(opm_device):
    msa, _, weights = problem(opm_device, torch.float16, (2, 9, 32), c_z=16)
    mask = torch.ones(2, 9).to(msa)
    mask[1, 0] = -1
    assert_accurate_gradients(msa, mask, weights, "boltz")


def test_a_tiny_count_eps_does_not_overflow_float16(opm_device):
    msa, mask, weights = problem(opm_device, torch.float16, (1, 9, 64), c_z=16)
    mask[0, 8] = False
    bias = weights[7].zero_().requires_grad_()
    z = ours(msa, mask, weights, "alphafold", count_eps=1e-6)[:8, :8]
    torch.testing.assert_close(*torch.autograd.grad(z.sum(), bias), torch.full_like(bias, 64))


def test_a_checkpoint_adds_to_the_residual_once(device):
    msa, mask, weights = problem(device, torch.float32, (3, 4, 8), 4, 4)
    inputs, options = (
        (msa, mask, leaves(weights), "boltz"),
        {"inplace": True, "keep_bytes": np.int64(0)},
    )
    z = checkpoint(ours, *inputs, residual=msa.new_zeros(4, 4, 4), **options, use_reentrant=False)
    z.square().sum().backward()
    assert torch.equal(z, ours(*inputs))


def test_a_checkpoint_may_repeat_outside_a_dispatch_mode(device):
    msa, mask, weights = problem(device, torch.float32, (3, 4, 8), 4, 4)
    inputs = (*leaves([msa]), mask, weights, "boltz")
    with FlopCounterMode(display=False):
        z = checkpoint(ours, *inputs, use_reentrant=False)
    assert torch.equal(
        *torch.autograd.grad(z, inputs[0], upstream(z)), gradients(ours, *inputs)["msa"]
    )


def test_layouts_and_threads_give_the_same_bits(opm_device):
    msa, mask, weights = problem(opm_device, torch.bfloat16, (2, 66, 18, 64), 16, 16)
    expected = gradients(ours, msa, mask, weights, "boltz")
    by_residue = msa.transpose(1, 2).contiguous().transpose(1, 2)
    assert_same_gradients(gradients(ours, by_residue, mask, weights, "boltz"), expected)

    assert_same_gradients(gradients(with_strided_gradient, msa, mask, weights, "boltz"), expected)
    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert_same_gradients(gradients(ours, msa, mask, weights, "boltz"), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("depth", [2, 66])
def test_each_input_alone_has_the_same_gradient(opm_device, depth):
    msa, mask, weights = problem(opm_device, torch.float32, (depth, 9, 16), 8, 8)
    expected = gradients(ours, msa, mask, weights, "boltz", keep_bytes=RECOMPUTE)
    for name, k in zip(expected, itertools.count()):
        inputs = [x.detach().requires_grad_(n == k) for n, x in enumerate((msa, *weights))]
        z = ours(inputs[0], mask, inputs[1:], "boltz", keep_bytes=RECOMPUTE)
        assert torch.equal(torch.autograd.grad(z, inputs[k], upstream(z))[0], expected[name]), name


@pytest.mark.parametrize(("residues", "H"), [(9, 32), (33, 20), (131, 8), (257, 3)])
def test_the_outer_product_is_kept_within_the_budget_and_used(device, residues, H):
    msa, mask, weights = problem(device, torch.bfloat16, (129, residues, 8), H, 8)
    weights = leaves(weights)

    def kept(**options):
        z = ours(msa, mask, weights, "boltz", **options)
        return z, z.grad_fn.saved_tensors[0]

    z, outer = kept()
    assert kept(keep_bytes=outer.numel() - 1)[1] is None
    outer.data.zero_()
    assert not torch.autograd.grad(z.sum(), weights[6])[0].any()
    weights[6] = weights[6].detach()
    assert kept()[1] is None


def test_a_batch_that_both_inputs_broadcast_to(opm_device):
    msa, _, weights = problem(opm_device, torch.float32, (2, 1, 65, 32, 8), 8, 8)
    assert_accurate_gradients(msa, torch.rand(3, 65, 32).to(opm_device), weights, "boltz")


def test_room_too_small_to_keep_the_outer_product_is_not_read(opm_device, monkeypatch):
    monkeypatch.setattr("scifuse.opm._torch._room_to_keep", lambda *_: 64)
    assert_accurate_gradients(*problem(opm_device, torch.float32, (65, 9, 8), 8, 8), "boltz")


def test_settings_may_change_between_the_passes(opm_device):
    inputs = (*problem(opm_device, torch.float32, (70, 12, 16), 16, 8), "boltz")
    msa, *weights = leaves((inputs[0], *inputs[2]))
    z = ours(msa, inputs[1], weights, "boltz")
    for path in paths.opm_paths(opm_device):
        with paths.prefer(opm=path):
            found = torch.autograd.grad(z, weights[6], upstream(z), retain_graph=True)[0]
        assert torch.equal(found, gradients(ours, *inputs)["out_weight"])


def test_an_empty_batch_gives_zeros(opm_device):
    found = gradients(ours, *problem(opm_device, torch.float32, (0, 3, 5, 8), 4, 8), "boltz")
    assert found.pop("msa").shape == (0, 3, 5, 8)
    assert not any(gradient.any() for gradient in found.values())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_under_autocast(opm_device, dtype):
    inputs = (*problem(opm_device, torch.float32, (70, 12, 24), 16, 16), "boltz")
    truth = gradients(plain, *inputs, torch.float64)
    found, theirs = (
        gradients(torch.autocast(opm_device, dtype)(f), *inputs) for f in (ours, plain)
    )
    for name, gradient in found.items():
        assert gradient.dtype == torch.float32
        bound = max(2 * relative_error(theirs[name], truth[name]), torch.finfo(torch.float32).eps)
        assert relative_error(gradient, truth[name]) <= bound, name


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(device, reentrant):
    inputs = (*problem(device, torch.bfloat16, (70, 12, 24), 16, 16), "boltz")

    def checkpointed(msa, mask, weights, convention):
        return checkpoint(
            lambda msa, *w: ours(msa, mask, w, convention), msa, *weights, use_reentrant=reentrant
        )

    assert_same_gradients(gradients(checkpointed, *inputs), gradients(ours, *inputs))


def test_adding_in_place_while_training(opm_device):
    inputs = (*problem(opm_device, torch.float32, (70, 6, 8), 4, 8), "boltz")

    def two_layers(add):
        def function(msa, *rest):
            return add(ours(msa.flip(0), *rest).sin(), msa, *rest).square()

        return gradients(function, *inputs)

    expected = two_layers(lambda z, *given: z + ours(*given))
    for add in (
        lambda z, *given: z.add_(ours(*given)),
        lambda z, *given: ours(*given).add_(z),
        lambda z, *given: ours(*given, residual=z),
        lambda z, *given: ours(*given, residual=z, inplace=True),
        lambda z, *given: (ours(*given, residual=z[:], inplace=True), z)[1],
    ):
        torch.testing.assert_close(two_layers(add), expected)


def test_missing_gradients_are_errors(device):
    msa, mask, weights = problem(device, torch.bfloat16, (3, 5, 8), 4, 8)
    msa.requires_grad_()
    with pytest.raises(NotImplementedError, match="mask"):
        ours(msa, mask.float().requires_grad_(), weights, "boltz").sum().backward()
    (first,) = torch.autograd.grad(ours(msa, mask, weights, "boltz").sum(), msa, create_graph=True)
    with pytest.raises(NotImplementedError, match="second"):
        first.square().sum().backward()
    with pytest.raises(ValueError, match=r"^precision "):
        ours(msa, mask, weights, "boltz", precision="int8").sum().backward()


def test_the_core_takes_separate_ranges(opm_device):
    msa, mask, weights = problem(opm_device, torch.float64, (2, 7, 50, 8), 4, 8)
    truth = gradients(lambda *x: plain(*x)[:, 3:40, 29:], msa, mask, weights, "boltz")
    options = ("boltz", 1e-5, 1e-3, None, False, False, _core.preferred_opm_path())
    gradient = upstream(msa.new_empty(2, 37, 21, 8))
    found = _core.outer_product_mean_backward(
        HOST, (msa, mask, *weights), options, gradient, [True] * 9, None, (3, 40), (29, 50)
    )
    torch.testing.assert_close(found, list(truth.values()))
