"""The outer-product mean at sizes that nothing was tuned to, against the card's own limits."""

import functools
import itertools
import math
import pathlib
import random
from typing import Any

import torch

from scifuse.bench.opm_cases import OpmCase
from scifuse.bench.timing import Candidate, microseconds

DEPTHS, RESIDUES = (1, 16_384), (17, 4100)
HIDDEN = 32


class SweepCase(OpmCase):
    """One that has a floor."""


def cases(side: int = 5) -> list[SweepCase]:
    """A random point in each square of a logarithmic grid, and three of its corners."""
    rng = random.Random(0)

    def within(limits: tuple[int, int], square: int) -> int:
        return round(limits[0] * math.pow(limits[1] / limits[0], (square + rng.random()) / side))

    squares = itertools.product(range(side), repeat=2)
    sizes = [(within(DEPTHS, row), within(RESIDUES, column)) for row, column in squares]
    sizes += list(itertools.product(DEPTHS, RESIDUES))[:3]
    # A graph would hold each baseline's outer product at once.
    return [
        SweepCase("cuda", "graph" if N < 1000 else "wall", (S, N, 64, 128), 1) for S, N in sizes
    ]


@functools.cache
def _rates() -> tuple[float, float]:
    """Multiply-adds and bytes a microsecond, from a large product and a large copy."""
    size = 8192
    x, y = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)
    times = microseconds({"product": Candidate(lambda: x @ y), "copy": Candidate(x.clone)}, 0.5)
    return size**3 / times["product"], 2 * x.nbytes / times["copy"]


def floor_microseconds(case: OpmCase) -> float:
    """The longer of moving the input and the result, and the cheaper order of the products."""
    S, N, c, c_z = case.shape
    products = min(N * N * HIDDEN**2 * (S + c_z), S * N * HIDDEN * c_z * (N + HIDDEN))
    product_rate, byte_rate = _rates()
    return max(products / product_rate, 2 * (S * N * c + N * N * c_z) / byte_rate)


def plot(rows: list[dict[str, Any]], device: str, path: pathlib.Path) -> None:
    import matplotlib.pyplot as plt

    floors = [row["floor_us"] for row in rows]
    theirs = [min(row["baselines_us"].values()) for row in rows]
    ours = [row["ours"]["module"]["us"] for row in rows]
    figure, axes = plt.subplots(figsize=(7, 4.8), layout="constrained")
    axes.vlines(floors, ours, theirs, color="0.8", linewidth=1, zorder=1)
    axes.loglog(floors, theirs, "x", color="tab:orange", label="torch.compile")
    axes.loglog(floors, ours, "o", color="tab:blue", markersize=5, label="scifuse")
    axes.loglog(
        [min(ours) / 2, max(floors)], [min(ours) / 2, max(floors)], "k", linewidth=1, label="floor"
    )
    axes.set(xlabel="floor (µs)", ylabel="time (µs)", title=f"Outer-product mean; {device}")
    axes.legend()
    figure.savefig(path, dpi=100)
