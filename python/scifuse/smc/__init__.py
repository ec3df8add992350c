"""The particle filter."""

from scifuse.smc import logpdf
from scifuse.smc._filter import filter
from scifuse.smc._if2 import If2Result, if2
from scifuse.smc._linear_gaussian import LinearGaussian
from scifuse.smc._model import Matrix, Vector, model
from scifuse.smc._pmmh import PmmhResult, pmmh
from scifuse.smc._primitives import lookup, loop, wrap
from scifuse.smc._resample import ResampleResult, resample
from scifuse.smc._result import FilterResult, History
from scifuse.smc._simulate import Simulation, simulate
from scifuse.smc._smooth import SmoothResult, smooth
from scifuse.smc._step import StepResult, step
from scifuse.smc._trace.graph import TraceError

# isort: split
from scifuse.smc import models  # which are written with the names above

__all__ = [
    "FilterResult",
    "History",
    "If2Result",
    "LinearGaussian",
    "Matrix",
    "PmmhResult",
    "ResampleResult",
    "Simulation",
    "SmoothResult",
    "StepResult",
    "TraceError",
    "Vector",
    "filter",
    "if2",
    "logpdf",
    "lookup",
    "loop",
    "model",
    "models",
    "pmmh",
    "resample",
    "simulate",
    "smooth",
    "step",
    "wrap",
]
