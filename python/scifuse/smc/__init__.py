"""The particle filter."""

from scifuse.smc._filter import filter
from scifuse.smc._linear_gaussian import LinearGaussian
from scifuse.smc._resample import ResampleResult, resample
from scifuse.smc._result import FilterResult, History
from scifuse.smc._step import StepResult, step

__all__ = [
    "FilterResult",
    "History",
    "LinearGaussian",
    "ResampleResult",
    "StepResult",
    "filter",
    "resample",
    "step",
]
