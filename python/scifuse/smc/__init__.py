"""The particle filter."""

from scifuse.smc._linear_gaussian import LinearGaussian
from scifuse.smc._step import StepResult, step

__all__ = ["LinearGaussian", "StepResult", "step"]
