"""The library inside a process: imports, threads, fork and the command lines."""

import concurrent.futures
import json
import multiprocessing
import os
import subprocess
import sys

import pytest
import torch

from opm_reference import ours
from opm_reference import problem as opm_problem
from scifuse import paths, smc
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


def test_first_calls_beside_imports_and_each_other():
    program = """
import concurrent.futures, sys, types
import numpy as np
from scifuse import smc

def step(x):
    model = smc.LinearGaussian(A=1, C=1, Q=1, R=1)
    return float(smc.step(model, x, [0], [1], t=0).log_likelihood)

half_imported = {name: types.ModuleType(name) for name in ("torch", "jax", "pandas")}
sys.modules |= half_imported
expected = step([[0]])
for name in half_imported:
    del sys.modules[name]
import torch
with concurrent.futures.ThreadPoolExecutor(8) as pool:
    assert set(pool.map(step, torch.zeros(8, 1, 1, dtype=float))) == {expected}
"""
    python("-c", program)


def test_a_process_may_end_while_a_daemon_thread_filters():
    program = """
import threading, time
from scifuse import smc
model = smc.LinearGaussian(A=1, C=1, Q=1, R=1, initial_mean=0, initial_cov=1)
def work():
    while True:
        smc.filter(model, [0.0] * 20, num_particles=1024, key=0)
threading.Thread(target=work, daemon=True).start()
time.sleep(0.3)
print("done")
"""
    assert python("-c", program).strip() == "done"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_survive_fork():
    inputs = [array.numpy() for array in problem("cpu", (8,), 5000, 4, 2)]
    expected = public_step(*inputs)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same_bits(pool.apply_async(public_step, inputs).get(timeout=60), expected)


def test_a_caller_that_flushes_subnormals_changes_nothing():
    """As XLA does. Threads that it starts would inherit that."""
    program = """
import numpy as np, torch
from scifuse import smc
model = smc.LinearGaussian(A=0.5, C=1, Q=0, R=1)
x = np.full((64, 4096, 1), 2.0**-126, np.float32)
for flush in (True, False):
    torch.set_flush_denormal(flush)
    for _ in range(20):
        halves = smc.step(model, x, x[..., 0], 0, key=0, t=1).particles
        assert (halves.view(np.uint32) == 1 << 22).all()
    assert (np.float32(2.0**-126) / np.float32(2) == 0) == flush
"""
    python("-c", program)


def test_threads_leave_the_core_that_openmp_pins_the_caller_to(monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    monkeypatch.setenv("SCIFUSE_NUM_THREADS", "2")
    program = f"""
import os, time, torch, numpy as np
from scifuse import smc
torch.ones(1 << 20).sum()
before = set(os.listdir("/proc/self/task"))
smc.resample(np.zeros(1 << 22), key=0)
time.sleep(0.2)
(worker,) = set(os.listdir("/proc/self/task")) - before
assert os.sched_getaffinity(int(worker)) == {os.sched_getaffinity(0)}
"""
    python("-c", program)


def test_tensors_whose_sign_or_zeros_are_only_a_flag(device):
    def with_lazy_sign(x):
        return torch.complex(x, -x).conj().imag

    inputs = problem(device, (2,), 50, 3, 2)
    assert_same_bits(public_step(*map(with_lazy_sign, inputs)), public_step(*inputs))
    y, own = inputs[2][0], smc.models.Growth()
    first, second = (smc.filter(own, x, num_particles=50, key=0) for x in (y, with_lazy_sign(y)))
    assert torch.equal(first.mean, second.mean)

    msa, *rest = opm_problem(device, torch.float32, (3, 5, 8), 4, 4)
    z = ours(msa.requires_grad_(), *rest, "boltz")
    assert torch.equal(ours(with_lazy_sign(msa), *rest, "boltz"), z)
    losses = z.sum(), torch.complex(z.detach(), z).conj().imag.sum(), z.sgn().sum()
    plain, negated, zero = (torch.autograd.grad(x, msa, retain_graph=True)[0] for x in losses)
    assert torch.equal(negated, -plain)
    assert torch.equal(zero, 0 * plain)
    with pytest.raises(ValueError, match="log_weights has no memory"):
        smc.resample(torch._efficientzerotensor(5, device=device), key=0)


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
