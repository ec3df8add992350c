"""The names and options that every array library's front end shares."""

from typing import Any

import numpy as np

WEIGHTS = (
    "norm_weight",
    "norm_bias",
    "a_weight",
    "a_bias",
    "b_weight",
    "b_bias",
    "out_weight",
    "out_bias",
)
INPUTS = ("msa", "mask", *WEIGHTS, "residual")

# Enough for a training crop of 384 residues in bfloat16.
KEEP_BYTES = 320 << 20

# The convention, both epsilons, and whether int8 is allowed.
Options = tuple[str, float, float, bool]


def allows_int8(precision: Any) -> bool:
    if precision not in ("full", "int8"):
        raise ValueError(f"precision is {precision!r}; expected 'full' or 'int8'")
    return bool(precision == "int8")


def check_keep_bytes(keep_bytes: Any) -> None:
    if not isinstance(keep_bytes, int | float | np.integer | np.floating) or not keep_bytes >= 0:
        raise ValueError(f"keep_bytes is {keep_bytes!r}; expected a number, at least 0")


def check_writable(residual: Any, writable: bool) -> None:
    if not writable:
        raise TypeError(
            f"residual is a {type(residual).__name__} that inplace=True cannot write into; "
            "expected a writable array of floating numbers, of the same library as the inputs"
        )
