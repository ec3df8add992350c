"""The outer-product mean of DTensors.

A rank gathers the alignments of its part of the batch, and computes its own block of pairs. Its
gradients for whatever it gathered are partial sums, which DTensor adds up.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.fx.experimental.symbolic_shapes import guard_scalar

from scifuse._adapters import torch as adapter
from scifuse.opm import _operators, _torch
from scifuse.opm._options import INPUTS, Options

_ROWS, _COLUMNS = -3, -2  # of the result, where the alignment has its depth and its residues


class _Layout(NamedTuple):
    """Of the result."""

    mesh: DeviceMesh
    batch: tuple[int, ...]
    axes: list[int | None]  # that each dimension of the mesh splits, counted from the end

    def placements(self) -> list[Placement]:
        rank = len(self.batch) + 3
        return [Replicate() if axis is None else Shard(rank + axis) for axis in self.axes]

    def span(self, axis: int, size: int) -> tuple[int, int]:
        """This rank's indices. Each dimension of the mesh chunks what those before it left."""
        begin, end = 0, size
        for dimension, split in enumerate(self.axes):
            if split == axis:
                ranks = self.mesh.size(dimension)
                chunk = (end - begin + ranks - 1) // ranks
                begin = min(begin + chunk * self.mesh.get_local_rank(dimension), end)
                end = min(begin + chunk, end)
        return begin, end

    def alignment(self, msa: Tensor) -> Tensor:
        return self.gathered(msa, msa.shape[:-3])

    def gathered(self, tensor: Tensor, batch: tuple[int, ...] = ()) -> Tensor:
        """All that this rank needs of an input whose batch axes are `batch`."""
        needed: list[Placement] = []
        gradient: list[Placement] = []
        for split in self.axes:
            axis = 0 if split is None else split - _ROWS  # from the end of the batch
            if -len(batch) <= axis < 0 and batch[axis] == self.batch[axis]:
                needed.append(Shard(len(batch) + axis))
                gradient.append(needed[-1])
            else:
                needed.append(Replicate())
                gradient.append(Replicate() if split is None else Partial())
        if not isinstance(tensor, DTensor):
            # `from_local` would move it, where the core should say that it is on the wrong device.
            misplaced = tensor.device.type != self.mesh.device_type
            is_cut = True in [placement.is_shard() for placement in needed]
            if misplaced or not (is_cut or adapter.needs_gradient((tensor,))):
                return tensor
            tensor = DTensor.from_local(tensor, self.mesh)
        return tensor.redistribute(self.mesh, needed).to_local(grad_placements=gradient)

    def weights(self, given: list[Any]) -> list[Any]:
        """Whole. Those that are trained pass through one tensor, to share one all-reduce."""
        whole = [w.full_tensor() if isinstance(w, DTensor) else w for w in given]
        trained = [k for k, w in enumerate(whole) if adapter.needs_gradient((w,))]
        if trained:
            joined = self.gathered(torch.cat([whole[k].flatten() for k in trained]))
            pieces = joined.split([whole[k].numel() for k in trained])
            for k, piece in zip(trained, pieces, strict=True):
                whole[k] = piece.view(whole[k].shape).to(whole[k].dtype)
        return whole


def _check_meshes(values: tuple[Any, ...]) -> None:
    msa, residual = values[0], values[-1]
    for name, value in zip(INPUTS, values, strict=True):
        if not isinstance(value, DTensor):
            continue
        # A plain alignment may be the whole one or, as under FSDP, this rank's own.
        if not isinstance(msa, DTensor):
            raise TypeError(f"{name} is a DTensor, but msa is not; expected a DTensor for msa too")
        if value.device_mesh != msa.device_mesh:
            raise ValueError(
                f"{name} is on {value.device_mesh}; expected the mesh of msa, {msa.device_mesh}"
            )
    if residual is not None and not isinstance(residual, DTensor):
        raise TypeError("msa is a DTensor, but residual is not; expected a DTensor")
    if msa.device_mesh.get_coordinate() is None:
        raise ValueError(f"msa is on {msa.device_mesh}; expected a mesh that has this rank")


def _checked_batch(msa: Tensor, mask: Tensor | None, residual: Tensor | None) -> tuple[int, ...]:
    """The core sees only a rank's own shapes, and might refuse some ranks while others wait."""
    if msa.ndim < 3:
        raise ValueError(f"msa has shape {tuple(msa.shape)}; expected [..., S, N, c]")
    try:
        batch = _operators.batch_shape(msa, mask)
    except RuntimeError:
        assert mask is not None
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; expected batch axes that broadcast with those of "
            f"msa, {tuple(msa.shape[:-3])}"
        ) from None
    pairs = (*batch, *_operators.pair_shape(msa))
    if residual is not None and residual.shape[:-1] != pairs:
        raise ValueError(f"residual has shape {tuple(residual.shape)}; expected {pairs} and c_z")
    return batch


def _split_axes(name: str, tensor: Any) -> list[int | None]:
    axes = [p.dim - tensor.ndim if p.is_shard() else None for p in tensor.placements]
    if -1 in axes or False in [p.is_shard() or p.is_replicate() for p in tensor.placements]:
        raise ValueError(
            f"{name} has placements {tensor.placements}; expected each to be Replicate, or "
            "Shard of any axis but the channels"
        )
    return axes


def _result_axes(msa: DTensor, residual: DTensor | None, inplace: bool) -> list[int | None]:
    """The result is split as the residual is, and elsewhere where the alignment is."""
    axes = _split_axes("msa", msa)
    # Of the depth and the residues, the first that is split stands for rows, the other for columns.
    within = [axis for axis in axes if axis in (_ROWS, _COLUMNS)]
    axes = [(_ROWS if axis == within[0] else _COLUMNS) if axis in within else axis for axis in axes]
    if residual is None:
        return axes
    pairs = zip(_split_axes("residual", residual), axes, strict=True)
    return [own if inplace or own is not None else axis for own, axis in pairs]


def outer_product_mean(
    values: tuple[Any, ...], options: Options, inplace: bool, keep_bytes: int
) -> Any:
    """`values` has a tensor or None for each of `INPUTS`, and some are DTensors."""
    _check_meshes(values)
    msa, mask, *weights, residual = values
    mesh, batch = msa.device_mesh, _checked_batch(msa, mask, residual)
    layout = _Layout(mesh, batch, _result_axes(msa, residual, inplace))
    placements, residues = layout.placements(), msa.shape[-2]
    local = (
        layout.alignment(msa),
        None if mask is None else layout.gathered(mask, mask.shape[:-2]),
        *layout.weights(weights),
        None if residual is None else residual.redistribute(mesh, placements).to_local(),
    )
    ranges = layout.span(_ROWS, residues), layout.span(_COLUMNS, residues)
    part = _operators.Part(ranges, msa, layout.alignment)
    # Neither autograd nor a compiler sees what is written into a DTensor's local tensor.
    directly = inplace and adapter.can_skip_dispatcher(local)
    block = _torch.outer_product_mean(local, options, directly, keep_bytes, part)
    if directly:
        torch.autograd.graph.increment_version(residual)
        return residual
    # torch.compile mistraces `from_local` with symbolic sizes, so it is made to fix them.
    shape = [int(guard_scalar(size)) for size in (*batch, residues, residues, block.shape[-1])]
    stride = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    result = DTensor.from_local(block, mesh, placements, shape=torch.Size(shape), stride=stride)
    return residual.copy_(result) if inplace else result
