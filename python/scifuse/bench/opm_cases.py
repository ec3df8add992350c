"""The outer-product mean beside its baselines."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.exc import InductorError

from scifuse import paths
from scifuse.bench import plain_torch
from scifuse.bench.timing import Candidates, compiled, peak_bytes, timed
from scifuse.nn import OuterProductMean

# What each of our candidates sets on the module, and the path that it prefers.
VARIANTS: dict[str, tuple[dict[str, Any], str | None]] = {
    "module": ({}, None),
    "general path": ({}, "general"),
    "int8": ({"precision": "int8"}, None),
    "keeping O": ({"keep_bytes": math.inf}, None),
}


@dataclasses.dataclass(frozen=True)
class OpmCase:
    device: str
    clock: str
    shape: tuple[int, int, int, int]  # S, N, c, c_z
    target: float
    dtype: str = "bfloat16"
    batch: int = 1
    others: dict[str, float | None] = dataclasses.field(default_factory=dict)  # their targets
    live: tuple[int, int] | None = None  # rows, shuffled in, and columns; the rest is padding
    training: bool = False  # forward and backward

    @property
    def name(self) -> str:
        parts = [*self.shape, f"B={self.batch}", self.dtype, self.clock]
        if self.live:
            parts.append(f"{self.live[0]} x {self.live[1]} live")
        return f"opm {'training ' * self.training}{', '.join(map(str, parts))}"

    @property
    def targets(self) -> dict[str, float | None]:
        return {"module": self.target, **self.others}

    def candidates(self) -> tuple[Candidates, Candidates]:
        depth, residues, channels, pair_channels = self.shape
        like: dict[str, Any] = {"device": self.device, "dtype": getattr(torch, self.dtype)}
        module = OuterProductMean(channels, pair_channels).to(**like)
        msa = torch.randn(self.batch, depth, residues, channels, **like)
        mask = torch.ones_like(msa[..., 0])
        if self.live:
            mask[:, torch.randperm(depth)[self.live[0] :]] = mask[..., self.live[1] :] = 0
        weights = tuple(module.parameters())
        plain = plain_torch.outer_product_mean
        baselines = {
            "compiled, divide first": compiled(plain, msa, mask, weights, True),
            "compiled, divide last": compiled(plain, msa, mask, weights, False),
        }
        if self.device == "cpu":
            baselines["eager"] = functools.partial(plain, msa, mask, weights, False)
        ours = {name: _variant(module, name, msa, mask) for name in self.targets}
        if self.training:
            gradient = torch.randn(self.batch, residues, residues, pair_channels, **like)
            for calls in (ours, baselines):
                for name, call in calls.items():
                    calls[name] = with_backward(call, (msa.requires_grad_(), *weights), gradient)
        try:
            theirs = self._timed(baselines)
        except InductorError:  # as torch 2.11 does at some large sizes
            print("torch.compile fails on the next case")
            theirs = {}
        return self._timed(ours), theirs

    def _timed(self, calls: dict[str, Callable[[], Any]]) -> Candidates:
        candidates = timed(calls, self.clock)
        for name, candidate in candidates.items():
            candidate.peak_bytes = peak_bytes(calls[name], self.device)
        return candidates


def _variant(module: OuterProductMean, name: str, *inputs: Any) -> Callable[[], Any]:
    attributes, path = VARIANTS[name]
    if not attributes and not path:
        return functools.partial(module, *inputs)
    own = copy.copy(module)
    vars(own).update(attributes)
    return paths.prefer(opm=path)(functools.partial(own, *inputs))


def with_backward(forward: Callable[[], Any], inputs: Any, gradient: Any) -> Callable[[], Any]:
    def step() -> Any:
        with torch.enable_grad():
            return torch.autograd.grad(forward(), inputs, gradient)

    return step
