"""Both operators as one would write them in PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def step(
    x: Tensor,
    log_w: Tensor,
    y: Tensor,
    A: Tensor,
    C: Tensor,
    q: float,
    r: float,
    search: bool = True,
) -> tuple[Tensor, Tensor]:
    """One step on `[B, P, D]`. Ancestors come from a search, or a scatter and a running sum."""
    filters, count, size = x.shape
    moved = x @ A.T + q * torch.randn_like(x)
    misfit = (y[:, None] - moved @ C.T).square().sum(-1)
    cumulative = torch.softmax(log_w - misfit / (2 * r * r), -1).cumsum(-1)
    u = torch.rand(filters, 1, device=x.device)
    if search:
        positions = (torch.arange(count, device=x.device, dtype=x.dtype) + u) / count
        ancestors = torch.searchsorted(cumulative, positions)
    else:
        ends = (cumulative * count - u).ceil().clamp(0, count).long()
        marks = torch.zeros(filters, count + 1, device=x.device, dtype=torch.int32)
        marks.scatter_add_(1, ends, torch.ones_like(ends, dtype=torch.int32))
        ancestors = marks[:, :count].cumsum(-1)
    chosen = ancestors.clamp(max=count - 1)[..., None].expand(-1, -1, size)
    return moved.gather(1, chosen), torch.full_like(log_w, -math.log(count))


def resample(log_w: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    """The ancestors and the log-total of `[B, P]`."""
    count = log_w.shape[-1]
    u = torch.rand_like(log_w[:, :1] if scheme == "systematic" else log_w)
    if scheme != "multinomial":
        u = (u + torch.arange(count, device=u.device)) / count
    return torch.searchsorted(log_w.softmax(-1).cumsum(-1), u), log_w.logsumexp(-1)


def outer_product_mean(
    msa: Tensor, mask: Tensor, weights: tuple[Any, ...], divide_first: bool = True
) -> Tensor:
    """The `per_residue` convention on `[B, S, N, c]`, dividing before or after the last product."""
    gain, shift, a_weight, a_bias, b_weight, b_bias, out_weight, out_bias = weights
    x = functional.layer_norm(msa, msa.shape[-1:], gain, shift)
    a = functional.linear(x, a_weight, a_bias) * mask[..., None]
    b = functional.linear(x, b_weight, b_bias) * mask[..., None]
    outer = torch.einsum("bsih,bsjk->bijhk", a, b).flatten(-2)
    count = mask.sum(1).clamp(min=1)[:, :, None, None]
    if divide_first:
        return functional.linear(outer / count, out_weight, out_bias)
    result: Tensor = functional.linear(outer, out_weight) / count + out_bias
    return result
