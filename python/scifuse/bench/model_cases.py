"""Users' own models beside their baselines."""

import dataclasses
import functools
import importlib.util
import pathlib
from typing import Any

import torch

from scifuse import _core, smc
from scifuse.bench.plain_models import PLAIN
from scifuse.bench.smc_cases import has_jax
from scifuse.bench.timing import Candidate, Candidates
from scifuse.smc._run import DEFAULTS, TracedRun
from scifuse.smc._trace.compiler import Compiler


@smc.model
class LocalLevel:
    """With the variances of the Nile's flow."""

    level_noise: float = 1469.1**0.5
    obs_noise: float = 15099**0.5

    def initial(self, rng: Any) -> Any:
        return rng.normal(1000, 100_000**0.5)

    def transition(self, x: Any, rng: Any) -> Any:
        return rng.normal(x, self.level_noise)

    def log_likelihood(self, y: Any, x: Any) -> Any:
        return smc.logpdf.normal(y, x, self.obs_noise)

    def observe(self, x: Any, rng: Any) -> Any:
        return rng.normal(x, self.obs_noise)


MODELS: dict[str, Any] = {
    "level": LocalLevel(),
    "volatility": smc.models.StochasticVolatility(),
    "growth": smc.models.Growth(),
    "bearings": smc.models.BearingsOnly(),
}


@dataclasses.dataclass(frozen=True)
class ModelCase:
    """Wall time for each step of one call, with resampling at every step."""

    device: str
    model: str
    filters: int
    particles: int
    length: int
    target: float

    @property
    def name(self) -> str:
        return f"model {self.model}, {self.filters} x {self.particles}, per step"

    @property
    def targets(self) -> dict[str, float | None]:
        return {"float32": self.target, "float64": None, "float32, by hand in C++": None}

    @property
    def against(self) -> str:
        return "particles" if self.device == "cpu" else "jax"

    def candidates(self) -> tuple[Candidates, Candidates]:
        model = MODELS[self.model]
        simulated = smc.simulate(model, self.length, num_paths=self.filters, key=0)
        y = torch.tensor(simulated.observations, dtype=torch.float32, device=self.device)
        options: dict[str, Any] = {"key": 1, "ess_threshold": 1, "keep": "likelihood"}
        run = functools.partial(smc.filter, model, y, num_particles=self.particles, **options)
        calls = {real: functools.partial(run, dtype=real) for real in ("float32", "float64")}
        if self.model == "volatility":
            calls["float32, by hand in C++"] = by_hand(y, self.particles, options)

        baselines: Candidates = {}
        problem = (PLAIN[self.model], y[..., 0], self.particles)
        if self.device == "cpu" and importlib.util.find_spec("particles"):
            from scifuse.bench import with_particles

            baselines["particles"] = with_particles.own_series(*problem)
        if has_jax(self.device):
            from scifuse.bench import plain_jax

            baselines["jax"] = plain_jax.own_series(*problem)
        return {name: Candidate(call, self.length) for name, call in calls.items()}, baselines


def by_hand(y: Any, particles: int, options: dict[str, Any]) -> Any:
    """The volatility model's call, with the code of by_hand.h in place of the tracer's."""
    compiler = Compiler(pathlib.Path(__file__).with_name("by_hand.h").read_text(), "Volatility<{}>")
    program = _core.Program(
        compiler, "float32", 1, 4, 60, False, ["y_prev", "mu", "rho", "sigma"], [0] * 4
    )

    def call() -> Any:
        run = TracedRun(MODELS["volatility"], DEFAULTS | options, y, None, None)
        run.bound._compiled = dataclasses.replace(run.bound._compiled, program=program)
        run.count = particles
        return run(run.series, None, None, 0, "likelihood")

    return call
