"""The outer-product mean of DTensors.

A rank gathers the alignments of its part of the batch, and computes its own block of pairs. Its
gradients for whatever it gathered are partial sums, which DTensor adds up.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from scifuse._adapters import torch as adapter
from scifuse.opm import _operators, _torch
from scifuse.opm._options import INPUTS, Options


class _Layout(NamedTuple):
    """Of the result."""

    mesh: DeviceMesh
    batch: tuple[int, ...]
    placements: tuple[Placement, ...]

    def span(self, axis: int, size: int) -> tuple[int, int]:
        """This rank's indices. Each dimension of the mesh chunks what those before it left."""
        begin, end = 0, size
        for dimension, placement in enumerate(self.placements):
            if placement.is_shard(axis):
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
        for placement in self.placements:
            axis = placement.dim - len(self.batch) if isinstance(placement, Shard) else 0
            if -len(batch) <= axis < 0 and batch[axis] == self.batch[axis]:
                needed.append(Shard(len(batch) + axis))
                gradient.append(needed[-1])
            else:
                needed.append(Replicate())
                gradient.append(Partial() if placement.is_shard() else Replicate())
        if not isinstance(tensor, DTensor):
            # `from_local` would move it, where the core should say that it is on the wrong device.
            misplaced = tensor.device.type != self.mesh.device_type
            if misplaced or not (batch or adapter.needs_gradient((tensor,))):
                return tensor
            tensor = DTensor.from_local(tensor, self.mesh)
        return tensor.redistribute(self.mesh, needed).to_local(grad_placements=gradient)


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


def _split_axes(name: str, tensor: DTensor) -> list[int | None]:
    """For each dimension of the mesh, counted from the end: -1 is the channels."""
    for placement in tensor.placements:
        if not (placement.is_replicate() or type(placement) is Shard) or placement.is_shard(
            tensor.ndim - 1
        ):
            raise ValueError(
                f"{name} has placements {tensor.placements}; expected each to be Replicate, or "
                "Shard of any axis but the channels"
            )
    return [p.dim - tensor.ndim if isinstance(p, Shard) else None for p in tensor.placements]


def _placements(
    msa: DTensor, residual: DTensor | None, inplace: bool, rank: int
) -> tuple[Placement, ...]:
    """The result is split as the residual is, and elsewhere where the alignment is."""
    axes = _split_axes("msa", msa)
    # Of the depth and the residues, the first that is split stands for rows, the other for columns.
    within = [axis for axis in axes if axis in (-3, -2)]
    axes = [(-3 if axis == within[0] else -2) if axis in within else axis for axis in axes]
    if residual is not None:
        pairs = zip(_split_axes("residual", residual), axes, strict=True)
        axes = [own if inplace or own is not None else axis for own, axis in pairs]
    return tuple([Replicate() if axis is None else Shard(rank + axis) for axis in axes])


def outer_product_mean(
    values: tuple[Any, ...], options: Options, inplace: bool, keep_bytes: int
) -> Any:
    """`values` has a tensor or None for each of `INPUTS`, and some are DTensors."""
    _check_meshes(values)
    msa, mask, *weights, residual = values
    mesh, batch = msa.device_mesh, _checked_batch(msa, mask, residual)
    placements, residues = _placements(msa, residual, inplace, len(batch) + 3), msa.shape[-2]
    layout = _Layout(mesh, batch, placements)
    local = (
        layout.alignment(msa),
        None if mask is None else layout.gathered(mask, mask.shape[:-2]),
        *[None if weight is None else layout.gathered(weight) for weight in weights],
        None if residual is None else residual.redistribute(mesh, placements).to_local(),
    )
    ranges = layout.span(len(batch), residues), layout.span(len(batch) + 1, residues)
    part = _operators.Part(ranges, msa, layout.alignment)
    # Neither autograd nor a compiler sees what is written into a DTensor's local tensor.
    directly = inplace and adapter.can_skip_dispatcher(local)
    block = _torch.outer_product_mean(local, options, directly, keep_bytes, part)
    if directly:
        torch.autograd.graph.increment_version(residual)
        return residual
    whole = torch.empty((*batch, residues, residues, block.shape[-1]), device="meta")
    result = DTensor.from_local(block, mesh, placements, shape=whole.shape, stride=whole.stride())
    return residual.copy_(result) if inplace else result
