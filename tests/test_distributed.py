"""Both operators over several processes, against one process and float64."""

import copy
import gc
import pathlib
import pickle
import re
import signal
import weakref

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils.checkpoint import checkpoint

import ranks
from opm_reference import CONVENTIONS, assert_accurate, ours, plain, problem, relative_error
from ranks import on_ranks
from scifuse import smc
from scifuse.nn import OuterProductMean
from scifuse.opm import _sharded
from test_opm_gradients import assert_accurate_gradients, leaves, upstream

# Axes of the alignment, and of the result. None stands for Replicate, and PLAIN for no DTensor.
BATCH, DEPTH, RESIDUE = 0, 1, 2
ROWS, COLUMNS = 1, 2
PLAIN = "plain"


@pytest.fixture(scope="module", autouse=True)
def _end_ranks():
    yield
    ranks.end_all()


_meshes = {}


def mesh_of(device, *shape):
    if (device, shape) not in _meshes:
        _meshes[device, shape] = init_device_mesh(device, shape)
    return _meshes[device, shape]


def placed(axes):
    return tuple(Replicate() if axis is None else Shard(axis) for axis in axes)


def split(tensor, mesh, axes):
    if tensor is None or axes == PLAIN:
        return tensor
    part = distribute_tensor(tensor.detach(), mesh, placed(axes), src_data_rank=None)
    return part.requires_grad_(tensor.requires_grad)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-11)


def check(mesh, inputs, axes, result, convention="alphafold", function=ours):
    """Of float64 `inputs`: the alignment, mask, weights and residual, each split along `axes`."""
    msa, mask, weights, residual = inputs
    alone = leaves((msa, *weights, residual))
    each = (axes[0], *[axes[2]] * len(weights), axes[3])
    own = [split(x, mesh, along) for x, along in zip(leaves(alone), each, strict=True)]
    truth = plain(alone[0], mask, alone[1:-1], convention) + (0 if residual is None else alone[-1])
    z = function(own[0], split(mask, mesh, axes[1]), own[1:-1], convention, residual=own[-1])
    assert (z.shape, z.stride()) == (truth.shape, truth.contiguous().stride())
    assert z.placements == placed(result)
    assert_close(z.to_local(), split(truth, mesh, result).to_local())
    assert z.to_local().untyped_storage().nbytes() == z.to_local().nbytes

    own, alone = ([x for x in given if x is not None] for given in (own, alone))
    found = torch.autograd.grad(z, own, split(upstream(truth), mesh, result))
    assert_close(tuple(map(whole, found)), torch.autograd.grad(truth, alone, upstream(truth)))
    for gradient, given in zip(found, own, strict=True):
        assert getattr(gradient, "placements", None) == getattr(given, "placements", None)


def small(device, shape=(3, 4, 5, 6), residual=False, biases=True):
    msa, mask, weights = problem(device, torch.float64, shape, 3, 4, biases)
    z = torch.randn_like(plain(msa, mask, weights, "boltz").contiguous())
    return msa, mask, weights, z if residual else None


@pytest.mark.parametrize("convention", CONVENTIONS)
@on_ranks(2)
def test_rows_of_uneven_shards(device, convention):
    axes = ([RESIDUE], [RESIDUE], PLAIN, None)
    check(mesh_of(device, 2), small(device), axes, [ROWS], convention)


@pytest.mark.parametrize(
    ("msa", "mask", "weights", "residual", "result"),
    [
        ([RESIDUE], PLAIN, [None], [ROWS], [ROWS]),
        ([RESIDUE], [None], [0], [COLUMNS], [COLUMNS]),
        ([RESIDUE], [DEPTH], PLAIN, [None], [ROWS]),
        ([DEPTH], [DEPTH], PLAIN, None, [ROWS]),
        ([BATCH], PLAIN, PLAIN, None, [BATCH]),
        ([BATCH], [BATCH], [None], [BATCH], [BATCH]),
        ([RESIDUE], [RESIDUE], PLAIN, [BATCH], [BATCH]),
        ([None], [RESIDUE], PLAIN, [ROWS], [ROWS]),
        ([None], PLAIN, PLAIN, None, [None]),
    ],
    ids=str,
)
@on_ranks(2)
def test_placements(device, msa, mask, weights, residual, result):
    inputs = small(device, residual=residual is not None)
    check(mesh_of(device, 2), inputs, (msa, mask, weights, residual), result)


@pytest.mark.parametrize(
    ("msa", "residual", "result", "shape"),
    [
        ([BATCH, RESIDUE], None, [BATCH, ROWS], (3, 4, 5)),
        ([BATCH, RESIDUE], None, [BATCH, ROWS], (1, 4, 5)),
        ([DEPTH, RESIDUE], None, [ROWS, COLUMNS], (3, 4, 5)),
        ([DEPTH, RESIDUE], None, [ROWS, COLUMNS], (2, 1, 1)),
        ([RESIDUE, RESIDUE], [ROWS, ROWS], [ROWS, ROWS], (3, 4, 5)),
        ([RESIDUE, RESIDUE], None, [ROWS, ROWS], (3, 4, 2)),
        ([RESIDUE, RESIDUE], None, [ROWS, ROWS], (3, 4, 1)),
        ([None, RESIDUE], None, [None, ROWS], (3, 4, 5)),
        ([RESIDUE, None], [COLUMNS, ROWS], [COLUMNS, ROWS], (3, 4, 5)),
    ],
    ids=str,
)
@on_ranks(4)
def test_meshes_of_two_dimensions(msa, residual, result, shape):
    inputs = small("cpu", (*shape, 6), residual is not None)
    check(mesh_of("cpu", 2, 2), inputs, (msa, msa, PLAIN, residual), result)


@on_ranks(1)
def test_one_rank(device):
    axes = ([RESIDUE], [RESIDUE], PLAIN, [ROWS])
    check(mesh_of(device, 1), small(device, residual=True), axes, [ROWS])


@on_ranks(2)
def test_empty_shards(device):
    mesh = mesh_of(device, 2)
    for shape, axis, result in (((2, 70, 1, 6), RESIDUE, ROWS), ((1, 4, 5, 6), BATCH, BATCH)):
        check(mesh, small(device, shape, True), ([axis], [axis], PLAIN, [result]), [result])


@on_ranks(2)
def test_batches_that_broadcast_and_absent_inputs(device):
    mesh = mesh_of(device, 2)
    msa, mask, weights, z = small(device, residual=True, biases=False)
    check(mesh, (msa[0], None, weights, None), ([1], None, PLAIN, None), [0])
    check(mesh, (msa, mask[0], weights, None), ([BATCH], [1], PLAIN, None), [BATCH])
    check(mesh, (msa[:1], mask, weights, None), ([BATCH], [BATCH], PLAIN, None), [BATCH])
    check(mesh, (msa[0], mask, weights, z), ([1], PLAIN, PLAIN, [BATCH]), [BATCH])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@on_ranks(2)
def test_error_is_within_twice_pytorchs(device, dtype):
    mesh = mesh_of(device, 2)

    def sharded(msa, *rest):
        msa = DTensor.from_local(msa, mesh).redistribute(mesh, [Shard(RESIDUE)])
        return ours(msa, *rest).full_tensor()

    for depth in (8, 70):
        inputs = (*problem(device, dtype, (1, depth, 41, 32), 32, 16), "alphafold")
        assert_accurate(sharded(*inputs), *inputs)
        assert_accurate_gradients(*inputs, ours=sharded)


def in_place(*given, residual):
    z = residual.clone()
    ours(*given, residual=z, inplace=True)
    return z


@on_ranks(2)
def test_in_place(device):
    mesh, inputs = mesh_of(device, 2), small(device, residual=True)
    for axis in (ROWS, None):
        check(mesh, inputs, ([RESIDUE], PLAIN, PLAIN, [axis]), [axis], function=in_place)

    msa, mask, weights, residual = inputs
    z = split(residual, mesh, [COLUMNS])
    address, used = z.to_local().data_ptr(), z * z.clone().requires_grad_()
    assert ours(split(msa, mesh, [RESIDUE]), mask, weights, "boltz", residual=z, inplace=True) is z
    assert z.to_local().data_ptr() == address
    assert_close(whole(z), residual + plain(msa, mask, weights, "boltz"))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        used.sum().backward()


@on_ranks(2)
def test_the_gathered_alignment_is_not_kept(device):
    msa, mask, weights, _ = small(device)
    gathered, gather = [], _sharded._Layout.alignment

    def watched(*given):
        found = gather(*given)
        gathered.append(weakref.ref(found.untyped_storage()))
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_sharded._Layout, "alignment", watched)
        msa = split(msa.requires_grad_(), mesh_of(device, 2), [RESIDUE])
        z = ours(msa, mask, weights, "boltz")
    gc.collect()
    assert [storage() for storage in gathered] == [None]
    z.sum().backward()
    assert len(gathered) == 2


@on_ranks(2)
def test_weights_that_are_frozen_or_of_several_types(device):
    msa, mask, weights = problem(device, torch.float32, (4, 5, 8), 4, 8)
    weights[2], weights[3] = weights[2].bfloat16(), weights[3].half()
    trained = [w.requires_grad_() for w in weights[1:6]]
    with torch.autocast(device, torch.bfloat16):
        both = [ours(x, mask, weights, "boltz") for x in (split(msa, mesh_of(device, 2), [1]), msa)]
    found, expected = (torch.autograd.grad(whole(z).sum(), trained) for z in both)
    for own, other in zip(found, expected, strict=True):
        assert own.dtype == other.dtype
        assert relative_error(own, other.double()) < torch.finfo(torch.bfloat16).eps


def checkpointed(*given, **options):
    return checkpoint(ours, *given, use_reentrant=False, **options)


@on_ranks(2)
def test_under_checkpointing(device):
    axes = ([RESIDUE], [RESIDUE], PLAIN, [ROWS])
    check(mesh_of(device, 2), small(device, residual=True), axes, [ROWS], function=checkpointed)


@on_ranks(2)
def test_compiled(device):
    compiled = torch.compile(in_place, fullgraph=True, dynamic=True, backend="aot_eager")
    axes = ([RESIDUE], [RESIDUE], PLAIN, [ROWS])
    check(mesh_of(device, 2), small(device, (2, 70, 5, 6), True), axes, [ROWS], function=compiled)


@on_ranks(2)
def test_the_module_under_autocast(device):
    mesh, layer = mesh_of(device, 2), OuterProductMean(16, 8, 4).to(device)
    msa, mask = torch.randn(1, 6, 7, 16, device=device), torch.rand(1, 6, 7, device=device) < 0.8
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(
            whole(layer(split(msa, mesh, [RESIDUE]), mask)), layer(msa, mask)
        )


@on_ranks(2)
def test_the_module_under_fsdp():
    mesh, layer = mesh_of("cpu", 2), OuterProductMean(6, 8, 4).double()
    msa, mask, *_ = small("cpu")
    sharded = fully_shard(copy.deepcopy(layer), mesh=mesh)
    layer(msa, mask).square().sum().backward()
    sharded(split(msa, mesh, [RESIDUE]), mask).square().sum().backward()
    for found, expected in zip(sharded.parameters(), layer.parameters(), strict=True):
        assert_close(whole(found.grad), expected.grad)


@on_ranks(2)
def test_every_rank_refuses_what_is_not_supported():
    mesh, other = mesh_of("cpu", 2), DeviceMesh("cpu", [0])
    msa, mask, weights, z = small("cpu", residual=True)
    rows, pending = split(msa, mesh, [RESIDUE]), DTensor.from_local(msa, mesh, [Partial()])
    strided = DTensor.from_local(msa, mesh, [_StridedShard(RESIDUE, split_factor=2)])
    replicated = [split(w, mesh, [None]) for w in weights]
    for error, message, given, residual in (
        (ValueError, "msa has placements", (split(msa, mesh, [3]), mask, weights), None),
        (ValueError, "msa has placements", (pending, mask, weights), None),
        (ValueError, "msa has placements", (strided, None, weights), None),
        (ValueError, "residual has placements", (rows, mask, weights), split(z, mesh, [3])),
        (TypeError, "norm_weight is a DTensor, but msa is not", (msa, mask, replicated), None),
        (TypeError, "msa is a DTensor, but residual is not", (rows, mask, weights), z),
        (ValueError, "mask is on DeviceMesh", (rows, split(mask, other, [None]), weights), None),
        (ValueError, "msa has shape", (split(msa[0, 0], mesh, [0]), None, weights), None),
        (ValueError, "mask has shape", (rows, mask[:2], weights), None),
        (ValueError, "mask has shape", (rows, mask[..., :3], weights), None),
        # Its shard on rank 1 has the right shape.
        (ValueError, "residual has shape", (rows, mask, weights), split(z[:, :4], mesh, [ROWS])),
        (TypeError, "norm_weight has type", (rows.float(), mask, weights), None),
    ):
        with pytest.raises(error, match=f"^{message}"):
            ours(*given, "boltz", residual=residual)
    total = ours(rows.requires_grad_(), mask, weights, "boltz").sum()
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(total, rows, create_graph=True)
    if distributed.get_rank() == 1:
        with pytest.raises(ValueError, match="expected a mesh that has this rank"):
            ours(split(msa, other, [None]), mask, weights, "boltz")


PANEL = np.random.default_rng(0).normal(size=(3, 12, 1))


def level(Q=1):
    return smc.LinearGaussian(A=1, C=1, Q=Q, R=1, initial_mean=0, initial_cov=1)


@on_ranks(2)
def test_batches_of_filters_have_the_bits_of_one_process(device):
    noise, options = np.linspace(1, 2, 5).reshape(5, 1, 1, 1), {"key": 4, "device": device}
    begin, end = [(0, 2), (2, 5)][distributed.get_rank()]

    def outputs(model, **more):
        first = smc.filter(model, PANEL[:, :5], num_particles=50, **options, **more)
        last = smc.filter(model, PANEL[:, 5:], start=first)
        return last.log_likelihood, last.mean, last.particles

    for own, expected in (
        (outputs(level(noise[begin:end]), first_filter=3 * begin), outputs(level(noise))),
        (
            outputs(level(), replicates=end - begin, first_filter=3 * begin),
            outputs(level(), replicates=5),
        ),
    ):
        parts = [None, None]
        distributed.all_gather_object(parts, own)
        np.testing.assert_equal(tuple(map(np.concatenate, zip(*parts, strict=True))), expected)


@on_ranks(2)
def test_the_manual():
    page = (pathlib.Path(__file__).parent.parent / "docs/distributed.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distributed, "init_process_group", lambda backend: None)
        exec("\n".join(blocks), {})


def fit(y=PANEL, **options):
    options = {"priors": {"Q": stats.expon()}, "num_particles": 20, "num_draws": 5} | options
    first = {} if "start" in options else {"num_chains": 5, "num_warmup": 42, "key": 1}
    return smc.pmmh(level(), y, **first | options)


def assert_same_fit(found, expected):
    np.testing.assert_equal(vars(found), vars(expected))


@pytest.mark.parametrize("num_chains", [5, 1])
@on_ranks(2)
def test_chains_have_the_bits_of_one_process(device, num_chains):
    options = {"num_chains": num_chains, "device": device}
    sizes, run = [], smc._pmmh.filter

    def counted(model, **given):
        result = run(model, **given)
        sizes.append(len(result.log_likelihood))
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(smc._pmmh, "filter", counted)
        found = fit(group=distributed.group.WORLD, **options)
    assert_same_fit(found, fit(**options))
    assert set(sizes[1:]) == {(num_chains + distributed.get_rank()) // 2}


@on_ranks(2)
def test_the_first_rank_draws_the_key():
    np.random.seed(distributed.get_rank())
    found = fit(key=None, num_warmup=0, group=distributed.group.WORLD)
    np.random.seed(0)
    assert_same_fit(found, fit(key=None, num_warmup=0))


def prior_that(act, call):
    """On rank 1 only."""
    calls = iter(range(10_000))

    def prior(value):
        if next(calls) == call and distributed.get_rank() == 1:
            act()
        return stats.expon.logpdf(value)

    return {"priors": {"Q": prior}, "transforms": {"Q": (0.0, np.inf)}}


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(("act", "call"), [(press_ctrl_c, 25), (raise_interrupt, 45)])
@on_ranks(2)
def test_an_interrupt_on_one_rank_stops_all_and_they_go_on_as_one(act, call):
    world = distributed.group.WORLD
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.warns(UserWarning, match="start="):
        part = fit(group=world, **prior_that(act, call))
    assert part.interrupted
    assert part._chains["z"].shape[1] == call
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    expected = fit()
    for group in (world, None):
        assert_same_fit(fit(start=pickle.loads(pickle.dumps(part)), group=group), expected)


@on_ranks(2)
def test_every_rank_learns_of_a_mistake():
    world, rank = distributed.group.WORLD, distributed.get_rank()
    for call in (0, 3):
        with pytest.raises([RuntimeError, ZeroDivisionError][rank], match="division by zero"):
            fit(group=world, **prior_that(lambda: 1 / 0, call))
    for message, options in (
        ("key is 0 on rank 0, but 1 on rank 1", {"key": rank}),
        ("num_draws is 0 on rank 0", {"num_draws": rank}),
        ("start's iterations is 1 on", {"start": fit(num_warmup=0, num_draws=rank)}),
        ("the checksum of the observations", {"y": PANEL[rank]}),
        ("the log-likelihood of the model and observations", {"ess_threshold": rank}),
    ):
        with pytest.raises(ValueError, match=f"^{message}"):
            fit(group=world, **options)
    with pytest.raises(TypeError, match=r"^group is DeviceMesh"):
        fit(group=mesh_of("cpu", 2))
