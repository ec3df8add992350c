"""The library inside a process: imports, threads, fork and the command lines."""

import concurrent.futures
import json
import multiprocessing
import subprocess
import sys

import pytest
import torch

from opm_reference import ours
from opm_reference import problem as opm_problem
from scifuse import paths
from smc_reference import assert_same_bits, problem, public_step


def python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, check=True
    ).stdout


def test_numpy_alone_is_enough(device):
    program = f"""
import sys, scifuse
model = scifuse.smc.LinearGaussian(A=1, C=1, Q=1, R=1)
print(scifuse.smc.step(model, [[0]], [0], 1, t=0, device="{device}").log_likelihood)
assert not {{"torch", "jax", "scipy"}} & set(sys.modules)
"""
    assert float(python("-c", program)) == pytest.approx(-1.418939, abs=1e-6)


def test_calls_from_many_threads(device):
    step_inputs = problem(device, (4,), 5000, 4, 2)
    opm_inputs = opm_problem(device, torch.float32, (70, 24, 32), c_z=64)

    def both(_):
        return (*public_step(*step_inputs), ours(*opm_inputs, "boltz"))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for result in pool.map(both, range(16)):
            assert_same_bits(result, both(0))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_survive_fork():
    inputs = [array.numpy() for array in problem("cpu", (8,), 5000, 4, 2)]
    expected = public_step(*inputs)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same_bits(pool.apply_async(public_step, inputs).get(timeout=60), expected)


def test_report_names_every_device():
    report = python("-m", "scifuse")
    assert all(f"{device}: {paths.describe(device)}" in report for device in paths.devices())


def test_benchmark_writes_json(tmp_path):
    file = tmp_path / "bench.json"
    python(
        "-m", "scifuse.bench", "--device=cpu", "--only=step 16", "--seconds=0.01", f"--json={file}"
    )
    (row,) = json.loads(file.read_text())["rows"]
    measured = row["ours"]["smc.step"]
    assert measured["ratio"] == pytest.approx(row["baselines_us"]["eager"] / measured["us"])
