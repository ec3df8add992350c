"""Times both operators beside their baselines, and prints the ratios against their targets."""

import argparse
import json
import os
import pathlib
from typing import Any

import torch

from scifuse import __version__, paths
from scifuse.bench import drawn, sweep
from scifuse.bench.cases import CASES, Case
from scifuse.bench.timing import microseconds


def measure(case: Case | drawn.DrawnCase, seconds: float) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.compiler.reset()
    ours, baselines = case.candidates()
    times = microseconds(ours | baselines, seconds)
    # A target is against the fastest baseline, unless the case names one.
    named = getattr(case, "against", None)
    best = min((times[name] for name in baselines if named in (None, name)), default=None)
    return {
        "device": case.device,
        "case": case.name,
        "floor_us": getattr(case, "floor", None),
        "baselines_us": {name: times[name] for name in baselines},
        "peak_mib": {
            name: candidate.peak_bytes / 2**20
            for name, candidate in (ours | baselines).items()
            if candidate.peak_bytes is not None
        },
        "ours": {
            name: {
                "us": times[name],
                "ratio": best and best / times[name],
                "target": case.targets[name],
            }
            for name in ours
        },
    }


def show(row: dict[str, Any]) -> None:
    def memory(name: str) -> str:
        return f"{row['peak_mib'][name]:>8.0f} MiB" if name in row["peak_mib"] else ""

    print(f"{row['device']}: {row['case']}")
    if row["floor_us"]:
        print(f"  {'floor':<32}{row['floor_us']:>11.1f} us")
    for name, time in row["baselines_us"].items():
        print(f"  {name:<32}{time:>11.1f} us{memory(name)}")
    for name, ours in row["ours"].items():
        ratio, target = ours["ratio"], ours["target"]
        verdict = f"{ratio:>7.2f}x" if ratio else "  (no baseline)"
        if ratio and target:
            verdict += f"  target {target}x: {'met' if ratio >= target else 'MISSED'}"
        print(f"  scifuse {name:<24}{ours['us']:>11.1f} us{memory(name)} {verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scifuse.bench", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: all that are present")
    parser.add_argument("--only", default="", help="only the cases whose names contain this")
    parser.add_argument("--seconds", type=float, default=1.0, help="timing for each candidate")
    parser.add_argument("--json", type=pathlib.Path, help="also write the results to this file")
    parser.add_argument(
        "--sweep",
        type=pathlib.Path,
        metavar="PLOT",
        help="time the outer-product mean at random sizes instead, and plot it",
    )
    parser.add_argument(
        "--drawn",
        type=int,
        metavar="COUNT",
        help="instead time that many random calls of each kind, from each array library",
    )
    options = parser.parse_args()
    # JAX would otherwise take most of the card's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    present = ["cpu", *["cuda"] * (len(paths.devices()) > 1 and torch.cuda.is_available())]
    devices = [device for device in present if options.device in (None, device)]
    offered: Any = sweep.cases() if options.sweep else CASES
    if options.drawn:
        offered = [case for device in devices for case in drawn.cases(device, options.drawn)]
    cases = [case for case in offered if case.device in devices and options.only in case.name]
    if not cases:
        parser.error(f"no case matches; the devices here are {', '.join(present)}")
    machine = {device: paths.describe(device) for device in devices}
    machine |= {"scifuse": __version__, "torch": str(torch.__version__)}
    for name, description in machine.items():
        print(f"{name}: {description}")

    rows = []
    with torch.no_grad():
        for case in cases:
            rows.append(measure(case, options.seconds))
            show(rows[-1])
            if options.json:
                options.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=2))
    if options.sweep:
        sweep.plot(rows, machine["cuda"], options.sweep)


if __name__ == "__main__":
    main()
