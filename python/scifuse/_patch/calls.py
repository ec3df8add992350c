"""Reads a call of each model's module. A reader has the signature of that `forward`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from scifuse._adapters import torch as adapter
from scifuse.opm._options import KEEP_BYTES


class Call(NamedTuple):
    msa: Tensor  # [..., S, N, c]
    mask: Tensor | None  # [..., S, N]
    convention: str
    autocast: torch.dtype | None  # what the products are rounded to, if not the type of all inputs
    result_type: torch.dtype
    count_eps: float = 0.0
    keep_bytes: int = KEEP_BYTES
    obstacle: str | None = None  # why only the model's own code can serve it


def _plain(msa: Tensor, mask: Tensor | None, convention: str) -> Call:
    autocast = None if msa.dtype is torch.float64 else adapter.autocast_type(msa)
    return Call(msa, mask, convention, autocast, autocast or msa.dtype)


def boltz(module: Any, m: Tensor, mask: Tensor, chunk_size: int | None = None) -> Call:
    call = _plain(m, mask, "boltz")
    if chunk_size is None or module.training or module.proj_o.bias is None:
        return call
    # In chunks, the bias is added outside the last layer, where autocast does not round it.
    promoted = torch.promote_types(call.result_type, module.proj_o.bias.dtype)
    return call._replace(result_type=promoted)


def openfold3(
    module: Any,
    m: Tensor,
    mask: Tensor | None = None,
    chunk_size: int | None = None,
    inplace_safe: bool = False,
) -> Call:
    call = _plain(m, mask, "alphafold")
    if m.dtype.itemsize == 2 and call.autocast not in (None, m.dtype):
        return call._replace(obstacle="the alignment's 16-bit type is not autocast's")
    # These models do not convert the mask, so its type reaches the result through the counts.
    counts = m.dtype if mask is None else mask.dtype
    if not counts.is_floating_point:
        counts = torch.get_default_dtype()
    elif call.autocast is None or counts is torch.float64:
        if torch.promote_types(counts, m.dtype) is not m.dtype:
            return call._replace(obstacle="the mask has a wider type than the alignment")
    elif m.is_cuda or m.shape[-3] != 1:  # on a CPU, einsum over one row escapes autocast
        counts = call.autocast
    promoted = torch.promote_types(call.result_type, counts)
    return call._replace(
        # Their linear layers round their own weights for a bfloat16 input.
        autocast=call.autocast or (m.dtype if m.dtype is torch.bfloat16 else None),
        result_type=call.result_type if inplace_safe else promoted,
        count_eps=module.eps,
    )


def openfold(
    module: Any,
    m: Tensor,
    mask: Tensor | None = None,
    chunk_size: int | None = None,
    inplace_safe: bool = False,
) -> Call:
    if not m.is_cuda or adapter.autocast_type(m) is not torch.float16:
        return openfold3(module, m, mask, chunk_size, inplace_safe)
    with torch.autocast("cuda", enabled=False):
        return openfold3(module, m.float(), mask, chunk_size, inplace_safe)


def _residue_major(msa: Tensor, mask: Tensor, convention: str) -> Call:
    return _plain(msa.transpose(-3, -2), mask.transpose(-2, -1), convention)


def esmfold(
    module: Any, m: Tensor, msa_attention_mask: Tensor, rows: tuple[int, int] | None = None
) -> Call:
    convention = "boltz" if module.divide_outer_before_proj else "esmfold"
    call = _residue_major(m, msa_attention_mask, convention)
    return call if rows is None else call._replace(obstacle="it was asked for some rows only")


def transformers_esmfold(module: Any, msa_states: Tensor, msa_attention_mask: Tensor) -> Call:
    return _residue_major(msa_states, msa_attention_mask, "esmfold")


def rosettafold(module: Any, msa: Tensor) -> Call:
    return _plain(msa, None, "rosettafold")


def checkpointed_rosettafold(module: Any, msa: Tensor) -> Call:
    return rosettafold(module, msa)._replace(keep_bytes=0)
