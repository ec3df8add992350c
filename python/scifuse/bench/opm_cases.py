"""The outer-product mean beside its baselines."""

import dataclasses

import torch

from scifuse.bench import plain_torch
from scifuse.bench.timing import Candidates, compiled, timed
from scifuse.nn import OuterProductMean


@dataclasses.dataclass(frozen=True)
class OpmCase:
    device: str
    clock: str
    shape: tuple[int, int, int, int]  # S, N, c, c_z
    target: float
    dtype: str = "bfloat16"
    batch: int = 1

    @property
    def name(self) -> str:
        sizes = ", ".join(map(str, self.shape))
        return f"opm {sizes}, B={self.batch}, {self.dtype}, {self.clock}"

    @property
    def targets(self) -> dict[str, float | None]:
        return {"module": self.target}

    def candidates(self) -> tuple[Candidates, Candidates]:
        depth, residues, channels, pair_channels = self.shape
        dtype = getattr(torch, self.dtype)
        module = OuterProductMean(channels, pair_channels).to(self.device, dtype)
        msa = torch.randn(self.batch, depth, residues, channels, device=self.device, dtype=dtype)
        mask = torch.ones_like(msa[..., 0])
        weights = tuple(module.parameters())
        baselines = {
            "compiled, divide first": compiled(
                plain_torch.outer_product_mean, msa, mask, weights, True
            ),
            "compiled, divide last": compiled(
                plain_torch.outer_product_mean, msa, mask, weights, False
            ),
        }
        if self.device == "cpu":
            baselines["eager"] = lambda: plain_torch.outer_product_mean(msa, mask, weights, False)
        return timed({"module": lambda: module(msa, mask)}, self.clock), timed(
            baselines, self.clock
        )
