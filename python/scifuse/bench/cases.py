"""What is measured, and the ratio to the fastest baseline that each case aims for."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from scifuse import smc
from scifuse.bench import plain_torch
from scifuse.bench.timing import Candidate, as_graph
from scifuse.nn import OuterProductMean, ParticleFilterStep

Candidates = dict[str, Candidate]


def _compiled(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    return functools.partial(torch.compile(function, dynamic=False, fullgraph=True), *arguments)


def _timed(calls: dict[str, Callable[[], Any]], clock: str) -> Candidates:
    return {name: as_graph(call) if clock == "graph" else Candidate(call) for name, call in calls.items()}


@dataclasses.dataclass(frozen=True)
class StepCase:
    device: str
    clock: str  # "wall" or "graph"
    filters: int
    particles: int
    target: float
    torch_stream_target: float | None = None
    state: int = 4
    observed: int = 2

    @property
    def name(self) -> str:
        return f"step {self.filters} x {self.particles}, D={self.state}, {self.clock}"

    @property
    def targets(self) -> dict[str, float | None]:
        return {"smc.step": self.target, "module, key": self.target, "module, torch's stream": self.torch_stream_target}

    def candidates(self) -> tuple[Candidates, Candidates]:
        """Ours and the baselines."""
        module = ParticleFilterStep(self.state, self.observed, self.particles).to(self.device)
        x = torch.randn(self.filters, self.particles, self.state, device=self.device)
        log_w = torch.randn(self.filters, self.particles, device=self.device) / 10
        y = torch.randn(self.filters, self.observed, device=self.device)
        q, r = float(module.process_noise), float(module.obs_noise)
        Q = q**2 * torch.eye(self.state, device=self.device)
        R = r**2 * torch.eye(self.observed, device=self.device)
        model = smc.LinearGaussian(A=module.A, C=module.C, Q=Q, R=R)
        ours: dict[str, Callable[[], Any]] = {
            "smc.step": lambda: smc.step(model, x, log_w, y, key=1, t=1),
            "module, key": lambda: module(x, log_w, y, key=1),
            "module, torch's stream": lambda: module(x, log_w, y),
        }

        inputs = [x, log_w, y, module.A, module.C]
        if self.device == "cpu":
            plain = {"eager": functools.partial(plain_torch.step, x, log_w, y, module.A, module.C, q, r)}
            return _timed(ours, self.clock), _timed(dict(plain), self.clock)
        baselines = _timed(
            {
                "compiled, search": _compiled(plain_torch.step, *inputs, q, r, True),
                "compiled, scatter": _compiled(plain_torch.step, *inputs, q, r, False),
            },
            self.clock,
        )
        return _timed(ours, self.clock), baselines | self._jax(inputs, q, r)

    def _jax(self, inputs: list[Any], q: float, r: float) -> Candidates:
        if importlib.util.find_spec("jax") is None:
            return {}
        import jax

        from scifuse.bench import plain_jax

        if jax.default_backend() != "gpu":
            return {}
        jax_clocks = {"jax": 1} | ({"jax, scanned": 50} if self.clock == "graph" else {})
        return {
            name: Candidate(plain_jax.stepper(inputs, q, r, repeats), repeats, jax.block_until_ready)
            for name, repeats in jax_clocks.items()
        }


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
            "compiled, divide first": _compiled(plain_torch.outer_product_mean, msa, mask, weights, True),
            "compiled, divide last": _compiled(plain_torch.outer_product_mean, msa, mask, weights, False),
        }
        if self.device == "cpu":
            baselines["eager"] = lambda: plain_torch.outer_product_mean(msa, mask, weights, False)
        return _timed({"module": lambda: module(msa, mask)}, self.clock), _timed(baselines, self.clock)


CASES: list[StepCase | OpmCase] = [
    StepCase("cuda", "wall", 16, 1024, 3.5, 2),
    StepCase("cuda", "graph", 16, 1024, 4.5),
    StepCase("cuda", "graph", 4096, 1024, 8, 4),
    StepCase("cuda", "graph", 256, 16_384, 6),
    StepCase("cuda", "graph", 1, 4_194_304, 5),
    StepCase("cuda", "graph", 256, 4096, 4, state=16, observed=8),
    OpmCase("cuda", "wall", (8, 32, 64, 64), 8, "float32", batch=2),
    OpmCase("cuda", "graph", (8, 32, 64, 64), 6, "float32", batch=2),
    OpmCase("cuda", "graph", (1, 768, 64, 128), 12),
    OpmCase("cuda", "graph", (128, 256, 64, 128), 2.6),
    OpmCase("cuda", "graph", (128, 256, 256, 128), 2.5),
    OpmCase("cuda", "graph", (128, 256, 256, 128), 2.5, "float32"),
    OpmCase("cuda", "graph", (1000, 391, 64, 128), 1.4),
    OpmCase("cuda", "graph", (1024, 384, 128, 256), 1.4),
    OpmCase("cuda", "graph", (1024, 768, 64, 128), 1.4),
    OpmCase("cuda", "graph", (4096, 384, 64, 128), 1.17),
    StepCase("cpu", "wall", 16, 1024, 20, 3),
    OpmCase("cpu", "wall", (8, 32, 64, 64), 4, "float32", batch=2),
    OpmCase("cpu", "wall", (1, 256, 64, 128), 15, "float32"),
    OpmCase("cpu", "wall", (128, 256, 256, 128), 2, "float32"),
]
