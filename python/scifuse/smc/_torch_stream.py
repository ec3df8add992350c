"""A step's noise as `randn_like(particles)` and then `rand`, from torch's generator."""

import _thread
import functools
import threading
from typing import Any

import torch
from torch import Tensor

from scifuse import _core
from scifuse._adapters.torch import HOST, is_capturing

# The threads that tqdm and torch.compile leave behind, which draw nothing.
_HELPERS = ("tqdm_monitor", "InductorSubproc", "subproc_worker_timer")
# For each GPU. None if this torch draws otherwise than the core does.
_streams: dict[int, Any] = {}


def for_core(index: int) -> Any:
    """torch's two operators take longer to call than a small step, so the core draws the same where
    it can. Otherwise None."""
    if torch.get_default_dtype() is not torch.float32:
        return None
    stream = _streams[index] if index in _streams else stream_of(torch.device("cuda", index))
    return stream if is_only_drawer() else None


def is_only_drawer() -> bool:
    """The core reads the generator and then moves it. A draw in between would be repeated."""
    return _thread._count() == 0 or _are_helpers_but_one(*threading.enumerate())


@functools.lru_cache(1)
def _are_helpers_but_one(*threads: threading.Thread) -> bool:
    return sum(thread.name not in _HELPERS for thread in threads) == 1


def stream_of(device: torch.device) -> Any:
    if device.index not in _streams:
        # The trial waits for the device.
        if is_capturing(device) or torch.cuda.get_sync_debug_mode():
            return None
        sizes = torch.cuda.get_device_properties(device)
        threads = sizes.multi_processor_count * sizes.max_threads_per_multi_processor
        stream = _core.TorchStream(torch.cuda.default_generators[device.index], threads)
        _streams[device.index] = stream if _draws_alike(device, threads) else None
    return _streams[device.index]


def _draws_alike(device: torch.device, threads: int) -> bool:
    """torch does not promise how its threads share the values, or which counters they take."""
    like: dict[str, Any] = {"device": device, "dtype": torch.float32}
    filters, count = threads // 768, 1024  # more than four values for each thread
    x = torch.zeros((filters, count, 4), **like)
    data, eye = (x, x[..., 0], x[:, 0]), torch.eye(4, **like)
    ours, theirs = (torch.Generator(device).manual_seed(2**40 + 1) for _ in range(2))

    model, random, options = (eye, eye, *[None] * 5), (0, 0, False), (1.0, 4.0, True, False)
    stream = _core.TorchStream(ours, threads)
    found = _core.smc_plain_step(HOST, data, model, stream, random, options)
    normals = torch.randn(x.shape, generator=theirs, **like)
    draws = (normals, torch.rand(filters, generator=theirs, **like), None)
    expected = _core.smc_step(HOST, (*data, None), model, draws, (0, *random), options, False)
    return (
        found is not None
        and torch.equal(found[0], expected[0])
        and ours.get_offset() == theirs.get_offset()
    )


def draw(particles: Tensor, log_weights: Tensor, observation: Tensor) -> tuple[Tensor, Tensor]:
    """What `randn_like` and `rand` give for the whole batch. In place they take less time."""
    # Slicing a `torch.Size` takes several times as long as slicing a tuple.
    shape, weights, observed = (*particles.shape,), (*log_weights.shape,), (*observation.shape,)
    batch = shape[:-2]
    if weights[:-1] != batch or observed[:-1] != batch:
        try:
            batch = torch.broadcast_shapes(batch, weights[:-1], observed[:-1])
            particles = particles.expand(*batch, *shape[-2:])
        except RuntimeError:
            pass  # the core names the argument
    normals = torch.empty_like(particles).normal_()
    return normals, particles.new_empty(batch, dtype=torch.get_default_dtype()).uniform_()
