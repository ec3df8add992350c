"""Says which code paths this machine has, and steers calls to one, for tests and benchmarks."""

import contextlib
from collections.abc import Iterator

from scifuse import _core


def devices() -> list[str]:
    return ["cpu", *(f"cuda:{index}" for index in range(_core.cuda_device_count()))]


def _properties(device: str) -> _core.DeviceProperties:
    return _core.properties_of(-1 if device == "cpu" else int(device.partition(":")[2] or 0))


def instruction_sets() -> list[str]:
    """The CPU's, plainest first. The last is the one in use."""
    best = _properties("cpu").isa
    return [isa.name for isa in _core.Isa if isa.value <= best.value]


def smc_paths() -> list[str]:
    return [path.name for path in _core.SmcPath]


def opm_paths(device: str) -> list[str]:
    hopper = _properties(device).compute_capability == 90
    return [path.name for path in _core.OpmPath if hopper or path is not _core.OpmPath.fused]


@contextlib.contextmanager
def prefer(
    *, isa: str | None = None, smc: str | None = None, opm: str | None = None
) -> Iterator[None]:
    """Within the block, every thread's calls take these paths wherever they can serve the call."""
    current = _core.preferences()
    before = current.isa, current.smc, current.opm
    current.isa, current.smc, current.opm = (
        _core.Isa[isa] if isa else current.isa,
        _core.SmcPath[smc] if smc else current.smc,
        _core.OpmPath[opm] if opm else current.opm,
    )
    try:
        yield
    finally:
        current.isa, current.smc, current.opm = before


def describe(device: str) -> str:
    """The device's name and what is used of it."""
    properties = _properties(device)
    if device == "cpu":
        return f"{properties.isa.name}, {properties.threads} threads; {_core.cpu_blas_name()}"
    name = _core.cuda_device_name(int(device.partition(":")[2] or 0))
    return f"{name}, sm_{properties.compute_capability}, {properties.multiprocessors} SMs"
