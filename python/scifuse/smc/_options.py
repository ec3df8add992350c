"""What the functions that run many filters, or a long one, make of their common options."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from scifuse.smc._inputs import split_key

_FILTER_OPTIONS = ("inputs", "device", "dtype", "scheme", "ess_threshold", "y_prev")


def seed_of(key: Any) -> int:
    if key is None:
        return int(np.random.randint(2**63))
    array, number = split_key(key)
    return (number if array is None else int(array)) % 2**64


def check_options(options: Mapping[str, Any]) -> None:
    if others := options.keys() - _FILTER_OPTIONS:
        raise TypeError(f"there is no argument {min(others)}; the filter's are {_FILTER_OPTIONS}")


def progress_bar(
    length: int, unit: str, wanted: bool
) -> contextlib.AbstractContextManager[Callable[[int], Any] | None]:
    return _bar(length, unit) if wanted else contextlib.nullcontext()


@contextlib.contextmanager
def _bar(length: int, unit: str) -> Iterator[Callable[[int], Any]]:
    from tqdm.auto import tqdm

    with tqdm(total=length, unit=unit) as bar:
        yield bar.update
