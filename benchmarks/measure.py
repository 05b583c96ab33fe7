"""Timing on several ranks: sides take turns, results are checked, and the slowest rank counts."""

import asyncio
import ctypes
import functools
import gc
import inspect
import os
import re
import statistics
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import asyncobj
from tests.support.objects import assert_same

MIN_ROUNDS, MAX_ROUNDS = 3, 7
BUDGET = 3  # seconds, after which a case gets no more than its least rounds
SECONDS_PER_TURN = 0.1


class Bench:
    """What a suite works with. `control` is a Gloo group for the measuring itself."""

    def __init__(self, device, transport, mpi, only):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.device, self.transport, self.mpi = device, transport, mpi
        self._only = only
        self.control = dist.new_group(backend="gloo")

    def wants(self, case):
        return not self._only or re.search(self._only, case)

    def mpi_sides(self):
        if not self.mpi:
            return {}
        from mpi4py.util import pkl5

        return {"mpi4py": self.mpi, "pkl5": pkl5.Intracomm(self.mpi)}

    def cable_bytes(self, call, repeats=20):
        """Return the bytes that cross this machine's interface for one call, both ways together."""
        interface = os.environ["GLOO_SOCKET_IFNAME"]

        def count_during(work):
            dist.barrier(self.control)
            before = psutil.net_io_counters(pernic=True)[interface]
            dist.barrier(self.control)
            work()
            dist.barrier(self.control)
            after = psutil.net_io_counters(pernic=True)[interface]
            return after.bytes_sent + after.bytes_recv - before.bytes_sent - before.bytes_recv

        barriers = count_during(lambda: None)
        return (
            count_during(lambda: [call() and None for _ in range(repeats)]) - barriers
        ) / repeats

    def slowest(self, value):
        tensor = torch.tensor([value], dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.control)
        return tensor.item()

    def mean(self, value):
        tensor = torch.tensor([value], dtype=torch.float64)
        dist.all_reduce(tensor, group=self.control)
        return tensor.item() / self.size

    def race(self, sides, expected):
        """Return each side's median seconds per call. A side named "floor" has no result."""
        for name, call in sides.items():
            result = _repeat(call, 1)
            if name != "floor":
                assert_same(_on_cpu(result), _on_cpu(expected))
            del result
        times = {name: [] for name in sides}
        began = time.perf_counter()
        for round_number in range(MAX_ROUNDS):
            if round_number >= MIN_ROUNDS and self.slowest(time.perf_counter() - began) > BUDGET:
                break
            for name, call in sides.items():
                times[name].append(self._turn(call))
        return {name: statistics.median(samples) for name, samples in times.items()}

    def _turn(self, call):
        # An untimed call first: memory that has lain free during the others' turns can be slow to
        # touch again on a virtual machine.
        once = self.time(call, 1)
        if once < SECONDS_PER_TURN / 20:
            once = self.time(call, 10)
        return self.time(call, max(1, min(1000, int(SECONDS_PER_TURN / once))))

    def time(self, call, repeats):
        dist.barrier(self.control)
        began = time.perf_counter()
        _repeat(call, repeats)
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return self.slowest((time.perf_counter() - began) / repeats)

    def peak_bytes(self, call):
        """Return how far this process's memory rose during `call`, with its shared files."""
        asyncobj.close()  # This frees the files that earlier calls have left for reuse.
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        dist.barrier(self.control)
        Path("/proc/self/clear_refs").write_text("5")
        before = _status("VmRSS")
        call()
        dist.barrier(self.control)
        return _status("VmHWM") - before + _shared_file_bytes()


def _repeat(call, repeats):
    """Return the last result. The calls of an `async def` are awaited one by one in a task."""

    async def awaited():
        for _ in range(repeats - 1):
            await call()
        return await call()

    if inspect.iscoroutinefunction(call):
        return _loop().run_until_complete(awaited())
    for _ in range(repeats - 1):
        call()
    return call()


_loop = functools.cache(asyncio.new_event_loop)


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _shared_file_bytes():
    """After a call, a process holds only the files that it wrote, so each is counted once."""
    files = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return sum(path.stat().st_blocks * 512 for path in files if "memfd:" in os.readlink(path))


def _on_cpu(obj):
    """Stock torch leaves tensors on the sender's GPU, so results are compared on the host."""
    if isinstance(obj, dict):
        return {key: _on_cpu(value) for key, value in obj.items()}
    if isinstance(obj, list):
        return [_on_cpu(item) for item in obj]
    return obj.cpu() if isinstance(obj, torch.Tensor) else obj
