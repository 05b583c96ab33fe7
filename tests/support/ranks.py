"""Runs a test's body on real processes, which are kept for the next test unless it harms them."""

import asyncio
import datetime
import faulthandler
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import shutil
import signal
import time
import traceback

import pytest
import torch
import torch.distributed as dist

import asyncobj
from tests.support.hosts import LOCAL_ONLY, pretend_host, share_gpus
from tests.support.simdev import build

TIME_LIMIT = float(os.environ.get("RANKS_TIME_LIMIT", 120))
GROUP_TIMEOUT = 60
# The pretend machine of each rank, repeated as needed. Two machines give links of each kind.
MACHINES = os.environ.get("RANKS_MACHINES", "01")

needs_gpu = pytest.mark.skipif(
    not (torch.cuda.device_count() and dist.is_nccl_available()), reason="needs a GPU and NCCL"
)
needs_compiler = pytest.mark.skipif(
    not (shutil.which(build.COMPILER) or os.environ.get("CI")),
    reason=f"needs {build.COMPILER} to build the simulated device",
)
SIMULATED = [pytest.mark.slow, needs_compiler]

# The simulated backends' ids leave out "nccl", which selects the tests for a real GPU.
NCCL = pytest.param("nccl", marks=needs_gpu)
MIXED_NCCL = pytest.param("cpu:gloo,cuda:nccl", marks=needs_gpu)
SIM = pytest.param("simnccl", marks=SIMULATED, id="simdev")
MIXED_SIM = pytest.param("cpu:gloo,sim:simnccl", marks=SIMULATED, id="gloo+simdev")
BACKENDS = ["gloo", NCCL, SIM]

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.support.ranks", "torch._dynamo"])
_kept = {}


def on_ranks(*sizes, fresh=False, machines=None, hosts_store=True):
    """Run the test, plain or async, as `test(rank, size, ...)` on each rank of a default group.

    A `backend` parameter chooses the group's. `fresh` ranks serve this test alone, so it may damage
    the group or call `die`. `machines` overrides MACHINES. Unless rank 0 `hosts_store`, the store
    is in the test's own process.
    """

    def decorate(body):
        def test(**params):
            key = params["size"], params.get("backend", "gloo"), machines or MACHINES
            key += (hosts_store,)
            ranks = (None if fresh else _kept.pop(key, None)) or Ranks(*key)
            try:
                ranks.run(_run_body, body.__module__, body.__name__, params, may_die=fresh)
                if not fresh:
                    ranks.run(_tidy)
                    _kept[key], ranks = ranks, None
            finally:
                if ranks:
                    ranks.stop()

        test.body = body
        test.__signature__ = inspect.signature(functools.partial(body, 0))
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate


def stop_all():
    while _kept:
        _kept.popitem()[1].stop()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def eventually(condition, limit=20):
    give_up_at = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < give_up_at, "the condition never came true"
        time.sleep(0.002)


def post(name, value=""):
    """Tell other ranks that something has happened, by neither the library nor the backend."""
    dist.group.WORLD.get_group_store().set(f"test/{_test_number}/{name}", str(value))


def until(name):
    return dist.group.WORLD.get_group_store().get(f"test/{_test_number}/{name}").decode()


def is_posted(name):
    """Unlike `until`, this leaves the store free for the rank's other threads."""
    return dist.group.WORLD.get_group_store().check([f"test/{_test_number}/{name}"])


async def until_async(name):
    while not is_posted(name):
        await asyncio.sleep(0.002)


class Ranks:
    def __init__(self, size, backend, machines, hosts_store=True):
        if is_simulated(backend):
            build.library()  # Otherwise every rank would compile it.
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(theirs, rank, size, backend, machines, hosts_store)
            )
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        self.store = None if hosts_store else _new_store(size)
        port = self.pipes[0].recv() if hosts_store else self.store.port
        for pipe in self.pipes[hosts_store:]:
            pipe.send(port)

    def run(self, function, *args, may_die=False):
        for pipe in self.pipes:
            pipe.send((function, args))
        busy, failures, survivors = set(self.pipes), [], 0
        give_up_at = time.monotonic() + TIME_LIMIT
        while busy and (
            ready := multiprocessing.connection.wait(busy, give_up_at - time.monotonic())
        ):
            for pipe in ready:
                busy.remove(pipe)
                rank = self.pipes.index(pipe)
                try:
                    failure = pipe.recv()
                    survivors += 1
                except (EOFError, ConnectionResetError):
                    self.processes[rank].join(10)
                    code = self.processes[rank].exitcode
                    failure = None if may_die and code == -signal.SIGKILL else f"exit code {code}"
                if failure:
                    failures.append(f"--- rank {rank}\n{failure}")
                    give_up_at = min(give_up_at, time.monotonic() + 2)
        for rank in map(self.pipes.index, busy):
            failures.append(
                f"--- rank {rank} did not finish; its threads are in the captured output"
            )
            os.kill(self.processes[rank].pid, signal.SIGABRT)
            self.processes[rank].join(5)
        if failures or not survivors:
            pytest.fail("\n".join(failures) or "every rank died", pytrace=False)

    def stop(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()


def _new_store(size):
    os.environ.update(LOCAL_ONLY)
    timeout = datetime.timedelta(seconds=GROUP_TIMEOUT)
    return dist.TCPStore("127.0.0.1", 0, size, True, timeout, wait_for_workers=False)


def _serve(pipe, rank, size, backend, machines, hosts_store):
    faulthandler.enable()
    os.environ.update(LOCAL_ONLY)
    pretend_host(int(machines[rank % len(machines)]))
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=GROUP_TIMEOUT)
    if rank == 0 and hosts_store:
        store = _new_store(size)
        pipe.send(store.port)
    else:
        store = dist.TCPStore("127.0.0.1", pipe.recv(), size, False, timeout)
    if is_simulated(backend):
        importlib.import_module("tests.support.simdev.plugin")
        os.environ["LOCAL_RANK"] = str((rank + 1) % torch.sim.device_count())
    elif "nccl" in backend:
        share_gpus(rank, size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    del store
    while True:
        function, args = pipe.recv()
        try:
            function(rank, *args)
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)


_test_number = 0


def _run_body(rank, module, name, params):
    global _test_number
    _test_number += 1
    result = getattr(importlib.import_module(module), name).body(rank, **params)
    if inspect.iscoroutine(result):
        asyncio.run(result)


def _tidy(rank):
    asyncobj.close(timeout=0)


def is_simulated(backend):
    return "simnccl" in backend


def use_device(backend):
    """Make this rank's device current, and return it."""
    if "nccl" not in backend:
        return torch.device("cpu")
    device = torch.device("sim" if is_simulated(backend) else "cuda", int(os.environ["LOCAL_RANK"]))
    torch.get_device_module(device).set_device(device)
    return device
