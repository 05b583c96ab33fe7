"""Runs a test's body on real processes, which are kept for the next test unless it harms them."""

import asyncio
import datetime
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import signal
import time
import traceback

import pytest
import torch
import torch.distributed as dist

import asyncobj
from tests.support.hosts import LOCAL_ONLY, pretend_host, share_gpus

TIME_LIMIT = float(os.environ.get("RANKS_TIME_LIMIT", 120))
GROUP_TIMEOUT = 60

needs_gpu = pytest.mark.skipif(
    not (torch.cuda.device_count() and dist.is_nccl_available()), reason="needs a GPU and NCCL"
)
BACKENDS = ["gloo", pytest.param("nccl", marks=needs_gpu)]

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.support.ranks", "torch._dynamo"])
_kept = {}


def on_ranks(*sizes, fresh=False):
    """Run the test, plain or async, as `test(rank, size, ...)` on each rank of a default group.

    A `backend` parameter chooses the group's. `fresh` ranks serve this test alone, so it may damage
    the group or call `die`.
    """

    def decorate(body):
        def test(**params):
            key = params["size"], params.get("backend", "gloo")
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


class Ranks:
    def __init__(self, size, backend):
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, size, backend))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        port = self.pipes[0].recv()
        for pipe in self.pipes[1:]:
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
        failures += [f"--- rank {self.pipes.index(pipe)} did not finish" for pipe in busy]
        if failures or not survivors:
            pytest.fail("\n".join(failures) or "every rank died", pytrace=False)

    def stop(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()


def _serve(pipe, rank, size, backend):
    os.environ.update(LOCAL_ONLY)
    pretend_host(rank % 2)  # so that some links are TCP and some are Unix sockets
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=GROUP_TIMEOUT)
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, size, True, timeout, wait_for_workers=False)
        pipe.send(store.port)
    else:
        store = dist.TCPStore("127.0.0.1", pipe.recv(), size, False, timeout)
    if "nccl" in backend:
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


def use_device(backend):
    """Make this rank's device current, and return it."""
    if "nccl" not in backend:
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())
