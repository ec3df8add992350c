"""The least time that a device could take, from a large product and a large copy on it."""

import functools

import torch

from scifuse.bench import timing


@functools.cache
def _rates(device: str, dtype: torch.dtype) -> tuple[float, float]:
    """Multiply-adds and numbers moved, a microsecond."""
    size = 8192 if device == "cuda" else 1024
    x, y = torch.randn(2, size, size, device=device, dtype=dtype)
    source, target = torch.ones(2, 8192**2, device=device, dtype=dtype)
    calls = {"product": lambda: x @ y, "copy": lambda: target.copy_(source)}
    times = timing.microseconds(timing.timed(calls, "wall"), 0.5)
    return size**3 / times["product"], 2 * source.numel() / times["copy"]


def microseconds(products: float, numbers: float, device: str, dtype: torch.dtype) -> float:
    product_rate, moving_rate = _rates(device, dtype)
    return max(products / product_rate, numbers / moving_rate)


def of_pairs(S: int, N: int, c: int, H: int, c_z: int, device: str, dtype: torch.dtype) -> float:
    """The longer of moving the input and the result, and the cheaper order of the products."""
    products = min(N * N * H * H * (S + c_z), S * N * H * c_z * (N + H))
    return microseconds(products, S * N * c + N * N * c_z, device, dtype)
