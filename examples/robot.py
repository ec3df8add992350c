"""Localises a robot on a map from its odometry and 360 range readings, one scan at a time."""

import argparse
import math
import pathlib
import statistics
import time
from typing import Any, ClassVar, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from scipy import ndimage

from scifuse import smc

CELL = 0.05  # metres
BEAMS = np.linspace(-math.pi, math.pi, 360, endpoint=False)
REACH = 6.0  # of the sensor; a beam that meets nothing is missing


class Pose(NamedTuple):
    east: Any
    north: Any
    heading: Any


@smc.model
class Robot:
    """A beam is likely if it ends near a wall. The inputs are the distance driven and the turn."""

    distances: smc.Matrix  # from each cell of the map to the nearest wall
    beams: smc.Vector
    guess: smc.Vector
    angles: ClassVar[tuple[str]] = ("heading",)

    def initial(self, rng: Any) -> Pose:
        return Pose(*rng.normal(self.guess, [0.6, 0.6, 0.4]))

    def transition(self, x: Pose, u: Any, rng: Any) -> Pose:
        heading = smc.wrap(x.heading + rng.normal(u[1], 0.03))
        east = x.east + rng.normal(u[0] * np.cos(heading), 0.03)
        return Pose(east, x.north + rng.normal(u[0] * np.sin(heading), 0.03), heading)

    def log_likelihood(self, y: Any, x: Pose) -> Any:
        # In the robot's own frame, a beam's end is the same for every particle.
        ahead, left = y * np.cos(self.beams) / CELL, y * np.sin(self.beams) / CELL
        cos, sin = np.cos(x.heading), np.sin(x.heading)
        column = x.east / CELL + ahead * cos - left * sin
        row = x.north / CELL + ahead * sin + left * cos
        miss = np.minimum(smc.lookup(self.distances, row, column, outside=1.0), 1.0)
        # Neighbouring beams err together, so each counts for little.
        return -0.5 / 0.7**2 * np.where(np.isnan(y), 0, miss**2).sum()


def build_walls() -> Any:
    """[north, east]: a flat of 16 by 10 metres."""
    walls = np.zeros((200, 320), bool)
    walls[[0, -1]] = walls[:, [0, -1]] = True
    walls[:70, 110] = walls[130:, 200] = walls[100, :40] = walls[60, 270:] = True
    walls[90:115, 130:180] = walls[150:165, 40:60] = walls[15:30, 200:215] = True
    return walls


def drive(walls: Any, length: int) -> tuple[Any, Any, Any]:
    """The true poses, the odometry and the scans of one lap."""
    rng = np.random.default_rng(0)
    phase = np.linspace(0, 2 * math.pi, length)
    east, north = 7.8 + 4.5 * np.cos(phase), 5.1 + 1.25 * np.sin(phase)
    heading = np.arctan2(
        np.diff(north, prepend=2 * north[0] - north[1]), np.diff(east, prepend=east[0])
    )
    moves = np.stack([np.hypot(np.diff(east), np.diff(north)), smc.wrap(np.diff(heading))], 1)
    odometry = np.concatenate([[[0, 0]], moves + rng.normal(0.004, 0.015, moves.shape)])

    along = np.arange(0, REACH, CELL / 4)
    scans = np.empty((length, len(BEAMS)))
    for t in range(length):
        direction = (heading[t] + BEAMS)[:, None]
        rows = ((north[t] + along * np.sin(direction)) / CELL).astype(int).clip(0, len(walls) - 1)
        columns = ((east[t] + along * np.cos(direction)) / CELL).astype(int)
        hits = walls[rows, columns.clip(0, walls.shape[1] - 1)]
        scans[t] = np.where(hits.any(1), along[hits.argmax(1)], np.nan)
    return np.stack([east, north, heading], 1), odometry, scans + rng.normal(0, 0.03, scans.shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--particles", type=int, default=5000)
    parser.add_argument("--plot", type=pathlib.Path, default="robot.png")
    options = parser.parse_args()

    walls = build_walls()
    truth, odometry, scans = drive(walls, 200)
    distances = (ndimage.distance_transform_edt(~walls) * CELL).astype("float32")
    model = Robot(distances=distances, beams=BEAMS, guess=truth[0] + [0.4, -0.3, 0.2])

    # No observations yet, so this only draws the first particles.
    settings = {"num_particles": options.particles, "device": options.device, "dtype": "float32"}
    result = smc.filter(model, scans[:0], inputs=odometry[:0], key=0, **settings)
    first, poses, seconds = result.particles, [], []
    for t in range(len(scans)):
        begin = time.perf_counter()
        result = smc.filter(model, scans[t, None], inputs=odometry[t, None], start=result)
        poses.append(result.mean[0])
        seconds.append(time.perf_counter() - begin)

    found = np.array(poses)
    print(f"position error: {np.hypot(*(found - truth)[:, :2].T).mean():.3f} m")
    print(f"heading error: {np.degrees(abs(smc.wrap(found - truth)[:, 2])).mean():.2f} degrees")
    print(f"latency of a scan: {1e6 * statistics.median(seconds):.0f} us")

    figure, axes = plt.subplots(figsize=(9, 6), layout="constrained")
    axes.imshow(walls, origin="lower", extent=(0, 16, 0, 10), cmap="Greys")
    axes.plot(*first[:, :2].T, ".", markersize=1, color="tab:orange", label="first particles")
    heading = truth[0, 2] + odometry[:, 1].cumsum()
    reckoned = truth[0, :2] + (odometry[:, 0] * [np.cos(heading), np.sin(heading)]).T.cumsum(0)
    axes.plot(*reckoned.T, ":", color="tab:red", label="odometry alone")
    axes.plot(*truth[:, :2].T, color="0.7", linewidth=5, label="true path")
    axes.plot(*found[:, :2].T, color="tab:blue", label="filtered mean")
    direction = found[120, 2] + BEAMS
    ends = found[120, :2, None] + scans[120] * [np.cos(direction), np.sin(direction)]
    axes.plot(*ends, ".", markersize=3, color="tab:green", label="one scan")
    axes.set(xlabel="east (m)", ylabel="north (m)", xlim=(-0.3, 16.3), ylim=(-0.3, 10.3))
    figure.legend(loc="outside upper center", ncols=5, markerscale=3)
    figure.savefig(options.plot, dpi=120)


if __name__ == "__main__":
    main()
