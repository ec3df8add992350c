"""The particle filter beside its baselines."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.exc import InductorError

from scifuse import smc
from scifuse.bench import plain_torch
from scifuse.bench.timing import Candidate, Candidates, compiled, timed
from scifuse.nn import ParticleFilterStep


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
        return {
            "smc.step": self.target,
            "module, key": self.target,
            "module, torch's stream": self.torch_stream_target,
        }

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
            plain = {
                "eager": functools.partial(plain_torch.step, x, log_w, y, module.A, module.C, q, r)
            }
            return timed(ours, self.clock), timed(dict(plain), self.clock)
        baselines = _compiled_steps((*inputs, q, r), self.clock)
        return timed(ours, self.clock), baselines | self._jax(inputs, q, r)

    def _jax(self, inputs: list[Any], q: float, r: float) -> Candidates:
        if not has_jax(self.device):
            return {}
        from scifuse.bench import plain_jax

        return {"jax": plain_jax.stepper(inputs, q, r)}


@dataclasses.dataclass(frozen=True)
class SeriesCase:
    """Wall time for each step of one call, with resampling at every step."""

    device: str
    filters: int
    particles: int
    length: int
    target: float

    @property
    def name(self) -> str:
        return f"series {self.filters} x {self.particles}, per step"

    @property
    def targets(self) -> dict[str, float | None]:
        return {"likelihood": self.target, "summaries": round(self.target / 1.25, 2)}

    def candidates(self) -> tuple[Candidates, Candidates]:
        module = ParticleFilterStep(4, 2, self.particles).to(self.device)
        A, C, q, r = module.A, module.C, float(module.process_noise), float(module.obs_noise)
        eye = torch.eye(4, device=self.device)
        model = smc.LinearGaussian(
            A=A, C=C, Q=q**2 * eye, R=r**2 * eye[:2, :2], initial_mean=0 * eye[0], initial_cov=eye
        )
        states = [torch.randn(self.filters, 4, device=self.device)]
        while len(states) < self.length:
            states.append(states[-1] @ A.T + q * torch.randn_like(states[-1]))
        y = torch.stack(states, 1) @ C.T
        y += r * torch.randn_like(y)

        run = functools.partial(
            smc.filter, model, y, num_particles=self.particles, key=1, ess_threshold=1
        )
        ours = {
            keep: Candidate(functools.partial(run, keep=keep), self.length) for keep in self.targets
        }
        return ours, self._baselines(y, A, C, q, r)

    def _baselines(self, y: Any, A: Any, C: Any, q: float, r: float) -> Candidates:
        problem = ([y, A, C], q, r, self.particles)
        found: Candidates = {}
        if self.device == "cuda":
            x = torch.randn(self.filters, self.particles, 4, device=self.device)
            step = (x, torch.zeros_like(x[..., 0]), y[:, 0].contiguous(), A, C, q, r)
            found |= _compiled_steps(step, "graph")
        elif importlib.util.find_spec("particles"):
            from scifuse.bench import with_particles

            found["particles"] = with_particles.series(*problem)
        if has_jax(self.device):
            from scifuse.bench import plain_jax

            found["jax"] = plain_jax.series(*problem)
            if importlib.util.find_spec("blackjax"):
                from scifuse.bench import with_blackjax

                found["blackjax"] = with_blackjax.series(*problem)
        return found

    @property
    def against(self) -> str | None:
        return "particles" if self.device == "cpu" else None


def _compiled_steps(arguments: tuple[Any, ...], clock: str) -> Candidates:
    found: Candidates = {}
    for name, search in (("compiled, search", True), ("compiled, scatter", False)):
        try:
            found |= timed({name: compiled(plain_torch.step, *arguments, search)}, clock)
        except InductorError:  # as torch 2.11 does for a batch of long rows
            print(f"torch.compile fails on the next case, so it lacks '{name}'")
    return found


def has_jax(device: str) -> bool:
    if importlib.util.find_spec("jax") is None:
        return False
    import jax

    return device == "cpu" or jax.default_backend() == "gpu"
