"""Runs a test on each of several processes, which are started once and meet through a file."""

import concurrent.futures
import datetime
import functools
import importlib
import multiprocessing
import os
import tempfile

import torch
from torch import distributed

_SECONDS = 120
_worlds = {}


def _through_host(collective, tensor, *rest):
    found = collective(tensor.detach().cpu(), *rest)
    return torch.ops._c10d_functional.wait_tensor(found).to(tensor.device)


def _share_one_gpu():
    """NCCL refuses two ranks on a card, and DTensor's collectives over gloo need host memory."""
    for space, name in (
        ("_c10d_functional", "all_gather_into_tensor"),
        ("_c10d_functional", "reduce_scatter_tensor"),
        ("_c10d_functional", "all_reduce"),
        ("_dtensor", "shard_dim_alltoall"),
    ):
        collective = getattr(getattr(torch.ops, space), name)
        torch.library.impl(f"{space}::{name}", "cuda", functools.partial(_through_host, collective))


def _join(store, rank, size, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    else:
        _share_one_gpu()
    timeout = datetime.timedelta(seconds=_SECONDS)
    distributed.init_process_group(backend, f"file://{store}", timeout, size, rank)
    return os.getpid()


def _run(module, name, arguments):
    torch.manual_seed(0)
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except BaseException as error:  # which may not survive pickling
        raise AssertionError(f"rank {distributed.get_rank()} failed") from error


class _World:
    def __init__(self, size, backend):
        # The server imports torch once for all ranks, and has neither threads nor a GPU to fork.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch.distributed.tensor", "torch._dynamo", "scipy.stats"])
        self.folder = tempfile.TemporaryDirectory()
        self.pools = [concurrent.futures.ProcessPoolExecutor(1, context) for _ in range(size)]
        joining = [
            pool.submit(_join, f"{self.folder.name}/store", rank, size, backend)
            for rank, pool in enumerate(self.pools)
        ]
        self.processes = [rank.result(_SECONDS) for rank in joining]

    def run(self, *call):
        running = [pool.submit(_run, *call) for pool in self.pools]
        for rank in concurrent.futures.as_completed(running, _SECONDS):
            rank.result()

    def end(self):
        for child in multiprocessing.active_children():
            if child.pid in self.processes:
                child.kill()
        for pool in self.pools:
            pool.shutdown()
        self.folder.cleanup()


def on_ranks(size):
    """With `device="cuda"` they use NCCL if each can have a GPU, and otherwise gloo."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            has_gpus = arguments.get("device") == "cuda" and torch.cuda.device_count() >= size
            kind = size, "nccl" if has_gpus else "gloo"
            if kind not in _worlds:
                _worlds[kind] = _World(*kind)
            try:
                _worlds[kind].run(test.__module__, test.__name__, arguments)
            except BaseException:
                _worlds.pop(kind).end()  # the other ranks may be waiting for the one that failed
                raise

        return run

    return decorate


def end_all():
    while _worlds:
        _worlds.popitem()[1].end()
