"""Fixtures that run a test on every device, kernel path and instruction set that is present."""

import ctypes
import os
import pathlib
import subprocess
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

import opm_reference
from scifuse import paths
from scifuse._adapters import torch as torch_adapter
from scifuse.opm import _operators
from scifuse.smc._trace import compiler

# Compiled models go to a folder of this run, which its workers and subprocesses inherit.
if "SCIFUSE_CACHE_DIR" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory()
    os.environ["SCIFUSE_CACHE_DIR"] = _CACHE.name

# Arrays reuse freed memory, since faulting in fresh pages can cost more than the arithmetic.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)

HAS_CUDA = len(paths.devices()) > 1 and torch.cuda.is_available()
DEVICES = ["cpu", "cuda"] if HAS_CUDA else ["cpu"]

# XLA's own loops run once, on small arrays, so it makes their code the quick way.
if not HAS_CUDA:
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_optimization_level=0 "
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",
    )
# Inductor would build a trial program for each of the CPU's instruction sets.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("SCIFUSE_EXAMPLES", "25")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Compiling models is a third of the suite. A run with workers reads their headers once, and
    optimises less, which changes no bit. The examples use the real flags."""
    if "SCIFUSE_TEST_HEADER" in os.environ:
        compiler._HOST_FLAGS += f" -O1 -include {os.environ['SCIFUSE_TEST_HEADER']}"
    if not config.getoption("numprocesses", None):
        return
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    header = pathlib.Path(folder.name, "common.h")
    names = ("samplers", "tables", "cpu/functions")
    header.write_text("".join(f'#include "scifuse/smc/{name}.h"\n' for name in names))
    command, flags = compiler.host_compiler(), compiler.host_flags(paths.instruction_sets()[-1])
    # For another instruction set, GCC falls back on the header itself.
    if "Free Software" in compiler._host_version(tuple(command)):
        arguments = [f"-I{compiler.INCLUDE}", "-O1", "-c", "-x", "c++-header", header]
        subprocess.run([*command, *flags, *arguments], check=True)
        os.environ["SCIFUSE_TEST_HEADER"] = str(header)


def pytest_runtest_teardown(item, nextitem):
    if nextitem is None or nextitem.function is not item.function:
        opm_reference.REMEMBERED.clear()


def _targets(operator, paths_of):
    for device in DEVICES:
        for path in paths_of(device):
            for isa in paths.instruction_sets() if device == "cpu" else [None]:
                name = "-".join(filter(None, (device, path, isa)))
                yield pytest.param((device, {operator: path, "isa": isa}), id=name)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def cuda():
    if not HAS_CUDA:
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture
def hopper(cuda):
    if "fused" not in paths.opm_paths(cuda):
        pytest.skip("needs Hopper")
    with paths.prefer(opm="fused"):
        yield cuda


@pytest.fixture(params=_targets("smc", lambda device: paths.smc_paths()))
def smc_device(request):
    device, preferences = request.param
    with paths.prefer(**preferences):
        yield device


@pytest.fixture(params=_targets("opm", paths.opm_paths))
def opm_device(request):
    device, preferences = request.param
    with paths.prefer(**preferences):
        yield device


@pytest.fixture(autouse=True)
def _poison_new_memory(monkeypatch):
    """Fills torch's fresh arrays with NaN, so that an output that is not overwritten shows."""
    monkeypatch.setattr(torch_adapter.HOST, "allocates_quickly", False)
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _return_large_memory(request):
    """Or torch's cache would keep it from the other workers."""
    yield
    if HAS_CUDA and request.node.get_closest_marker("large"):
        torch.cuda.empty_cache()


@pytest.fixture
def served(monkeypatch):
    """Grows by one for each outer-product mean that our operator computes."""
    calls = []
    monkeypatch.setattr(_operators, "observers", [lambda: calls.append(None)])
    return calls
