"""The processes that share a fit. They meet only in `gather`, and that is where they all stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator, Mapping
from typing import Any

_INTERRUPTED = "Ctrl-C"


class Alone:
    """One process."""

    rank, size = 0, 1

    def share(self, count: int) -> slice:
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, in order. Only within `together`."""
        return [value]

    def together(self) -> contextlib.AbstractContextManager[None]:
        """A block that an error or Ctrl-C on any rank ends on every rank."""
        return contextlib.nullcontext()

    def check_same(self, named: Mapping[str, Any]) -> None:
        # As text, in which NaN equals itself.
        first, *others = self.gather({name: str(value) for name, value in named.items()})
        for rank, other in enumerate(others, 1):
            for name in named:
                if other[name] != first[name]:
                    raise ValueError(
                        f"{name} is {first[name]} on rank 0, but {other[name]} on rank {rank}; "
                        "expected the same call on every rank, and the same kind of device"
                    )


class Ranks(Alone):
    """Those of a `torch.distributed` process group."""

    def __init__(self, group: Any) -> None:
        from torch import distributed

        if not isinstance(group, distributed.ProcessGroup):
            raise TypeError(
                f"group is {group!r}; expected a torch.distributed process group that has this rank"
            )
        self.rank, self.size = group.rank(), group.size()
        self._group, self._all_gather = group, distributed.all_gather_object
        self._trouble: str | None = None  # why this rank must stop
        self._awaited = True  # whether the others will come to another gather

    def gather(self, value: Any) -> list[Any]:
        troubles, values = self._exchange(value)
        for rank, trouble in enumerate(troubles):
            if trouble == _INTERRUPTED:
                raise KeyboardInterrupt
            if trouble is not None:
                raise RuntimeError(f"rank {rank} stopped with {trouble}")
        self._awaited = True
        return list(values)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        with self._deferring_interrupts():
            try:
                yield
            except BaseException as error:
                if self._awaited:
                    interrupted = isinstance(error, KeyboardInterrupt)
                    self._trouble = _INTERRUPTED if interrupted else repr(error)
                    self._exchange(None)
                raise
            self.gather(None)  # for a rank that stopped after the last one

    def _exchange(self, value: Any) -> Iterator[tuple[Any, ...]]:
        self._awaited = False
        found: list[Any] = [None] * self.size
        self._all_gather(found, (self._trouble, value), self._group)
        return zip(*found, strict=True)

    @contextlib.contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """Or one could land within a collective, and leave the ranks an iteration apart."""
        usual = signal.default_int_handler
        in_main = threading.current_thread() is threading.main_thread()
        if not in_main or signal.getsignal(signal.SIGINT) is not usual:
            yield
            return
        signal.signal(signal.SIGINT, lambda *_: setattr(self, "_trouble", _INTERRUPTED))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)
