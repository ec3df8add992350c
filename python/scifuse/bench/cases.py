"""What is measured, and the ratio to the fastest baseline that each case aims for."""

from scifuse.bench.inference_cases import GRADIENTS, GradientCase, PmmhCase
from scifuse.bench.jax_cases import JAX_CASES, JaxCase
from scifuse.bench.model_cases import MODELS, ModelCase
from scifuse.bench.opm_cases import OpmCase
from scifuse.bench.smc_cases import SeriesCase, StepCase

Case = StepCase | SeriesCase | ModelCase | GradientCase | PmmhCase | OpmCase | JaxCase

_GENERAL: dict[str, float | None] = {"general path": 1}

CASES: list[Case] = [
    StepCase("cuda", "wall", 16, 1024, 3.5, 2),
    StepCase("cuda", "graph", 16, 1024, 4.5),
    StepCase("cuda", "graph", 4096, 1024, 8, 4),
    StepCase("cuda", "wall", 4096, 1024, 8, 4),
    StepCase("cuda", "graph", 256, 16_384, 6),
    StepCase("cuda", "graph", 1, 4_194_304, 5),
    StepCase("cuda", "graph", 256, 4096, 4, state=16, observed=8),
    SeriesCase("cuda", 16, 1024, 1000, 13),
    SeriesCase("cuda", 4096, 1024, 100, 16),
    SeriesCase("cuda", 256, 16_384, 100, 10),
    SeriesCase("cuda", 1, 4_194_304, 100, 7),
    *(ModelCase("cuda", model, 1024, 4096, 100, 10) for model in MODELS),
    *(GradientCase("cuda", model, 16, 1024, 1000) for model in GRADIENTS),
    *(GradientCase("cuda", model, 1024, 4096, 100) for model in GRADIENTS),
    PmmhCase("cuda", 1024, 500),
    OpmCase("cuda", "wall", (8, 32, 64, 64), 8, "float32", batch=2),
    OpmCase("cuda", "graph", (8, 32, 64, 64), 6, "float32", batch=2),
    OpmCase("cuda", "graph", (1, 768, 64, 128), 12),
    OpmCase("cuda", "graph", (128, 256, 64, 128), 2.6, others=_GENERAL),
    OpmCase("cuda", "graph", (128, 256, 256, 128), 2.5, others=_GENERAL),
    OpmCase("cuda", "graph", (128, 256, 256, 128), 2.5, "float32", others=_GENERAL),
    OpmCase("cuda", "graph", (1000, 391, 64, 128), 1.4, others=_GENERAL),
    OpmCase("cuda", "graph", (1024, 384, 128, 256), 1.4, others=_GENERAL),
    OpmCase("cuda", "graph", (1024, 768, 64, 128), 1.4, others={"int8": 2.1, **_GENERAL}),
    OpmCase("cuda", "graph", (4096, 384, 64, 128), 1.17, others={"int8": 1.9, **_GENERAL}),
    OpmCase("cuda", "graph", (1024, 512, 64, 128), 5, live=(249, 384)),
    OpmCase("cuda", "graph", (1, 768, 64, 128), 12, training=True),
    OpmCase("cuda", "graph", (128, 256, 256, 128), 2, training=True),
    OpmCase("cuda", "wall", (128, 256, 256, 128), 4, training=True),
    OpmCase("cuda", "graph", (1024, 768, 64, 128), 0.95, others={"keeping O": 1.25}, training=True),
    *JAX_CASES,
    StepCase("cpu", "wall", 16, 1024, 20, 3),
    SeriesCase("cpu", 16, 1024, 100, 30),
    SeriesCase("cpu", 1, 1_048_576, 20, 20),
    *(ModelCase("cpu", model, 16, 1024, 100, 15) for model in MODELS),
    *(ModelCase("cpu", model, 1, 1_048_576, 20, 15) for model in MODELS),
    *(GradientCase("cpu", model, 16, 1024, 1000) for model in GRADIENTS),
    *(GradientCase("cpu", model, 1, 262_144, 100) for model in GRADIENTS),
    PmmhCase("cpu", 96, 20),
    OpmCase("cpu", "wall", (8, 32, 64, 64), 4, "float32", batch=2),
    OpmCase("cpu", "wall", (1, 256, 64, 128), 15, "float32"),
    OpmCase("cpu", "wall", (128, 256, 256, 128), 2, "float32"),
]
