"""Times several candidates against each other: interleaved, in sustained loops."""

import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

ROUNDS = 5


def _wait_for_torch(result: Any) -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@dataclasses.dataclass
class Candidate:
    call: Callable[[], Any]
    repeats: float = 1  # how many times one call does the work
    wait: Callable[[Any], Any] = _wait_for_torch
    peak_bytes: int | None = None
    holds: Any = None  # what must stay alive

    def seconds(self, calls: int) -> float:
        call = self.call
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        self.wait(call())
        return (time.perf_counter() - start) / calls


Candidates = dict[str, Candidate]


def as_graph(call: Callable[[], Any]) -> Candidate:
    """Device time. A graph holds enough calls that launching it does not count."""
    eager = Candidate(call)
    repeats = 20 if min(eager.seconds(1) for _ in range(8)) < 1e-3 else 2
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    return Candidate(graph.replay, repeats, holds=call)  # a graph does not own its inputs


def microseconds(candidates: Candidates, seconds: float) -> dict[str, float]:
    """Each candidate's median over the rounds, which together give it about `seconds`."""
    calls = {}
    for name, candidate in candidates.items():
        candidate.seconds(1)
        estimate = candidate.seconds(1)
        if estimate < 1e-3:
            estimate = candidate.seconds(20)
        calls[name] = max(1, int(seconds / ROUNDS / estimate))
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(ROUNDS):
        for name, candidate in candidates.items():
            samples[name].append(candidate.seconds(calls[name]) / candidate.repeats)
    return {name: 1e6 * statistics.median(times) for name, times in samples.items()}


def peak_bytes(call: Callable[[], Any], device: str) -> int:
    """The most memory that a call needs beyond its inputs."""
    call()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, profile_memory=True, acc_events=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in events)))


def compiled(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    return functools.partial(torch.compile(function, dynamic=False, fullgraph=True), *arguments)


def timed(calls: dict[str, Callable[[], Any]], clock: str) -> Candidates:
    return {
        name: as_graph(call) if clock == "graph" else Candidate(call)
        for name, call in calls.items()
    }
