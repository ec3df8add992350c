"""The outer-product mean at sizes that nothing was tuned to, against the card's own limits."""

import itertools
import math
import pathlib
import random
from typing import Any

import torch

from scifuse.bench import floors
from scifuse.bench.opm_cases import OpmCase

DEPTHS, RESIDUES = (1, 16_384), (17, 4100)
HIDDEN = 32


class SweepCase(OpmCase):
    @property
    def floor(self) -> float:
        S, N, c, c_z = self.shape
        return floors.of_pairs(S, N, c, HIDDEN, c_z, self.device, torch.bfloat16)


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


def plot(rows: list[dict[str, Any]], device: str, path: pathlib.Path) -> None:
    import matplotlib.pyplot as plt

    least = [row["floor_us"] for row in rows]
    theirs = [min(row["baselines_us"].values(), default=math.nan) for row in rows]
    ours = [row["ours"]["module"]["us"] for row in rows]
    figure, axes = plt.subplots(figsize=(7, 4.8), layout="constrained")
    axes.vlines(least, ours, theirs, color="0.8", linewidth=1, zorder=1)
    axes.loglog(least, theirs, "x", color="tab:orange", label="torch.compile")
    axes.loglog(least, ours, "o", color="tab:blue", markersize=5, label="scifuse")
    axes.loglog(
        [min(ours) / 2, max(least)], [min(ours) / 2, max(least)], "k", linewidth=1, label="floor"
    )
    axes.set(xlabel="floor (µs)", ylabel="time (µs)", title=f"Outer-product mean; {device}")
    axes.legend()
    figure.savefig(path, dpi=100)
