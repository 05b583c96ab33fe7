"""Future and aio.wrap."""

import asyncio
import datetime
import gc
import os
import signal
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import asyncobj
from asyncobj import Channel, Future
from tests.objects import Unloadable, Unpicklable
from tests.ranks import eventually, on_ranks, post, until


def test_torch_takes_it_as_its_own():
    futures = [Channel().all_gather(i) for i in range(3)]
    assert isinstance(futures[0], torch.futures.Future)
    assert torch.futures.wait_all(futures) == [[0], [1], [2]]
    assert [f.wait() for f in torch.futures.collect_all(futures).wait()] == [[0], [1], [2]]
    with pytest.raises(KeyError, match="will not load"):
        torch.futures.wait_all([*futures, Channel().broadcast(Unloadable())])


@on_ranks(2)
def test_a_ddp_hook_takes_it(rank, size):
    def hook(channel, bucket):
        return channel.all_reduce(bucket.buffer()).then(lambda future: future.value() / size)

    model = DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
    model.register_comm_hook(Channel(), hook)
    model(torch.full((1, 2), rank + 1.0)).sum().backward()
    assert model.module.weight.grad.tolist() == [[1.5, 1.5]]


@on_ranks(2)
def test_an_expired_wait_harms_nothing(rank, size):
    if rank == 1:
        until("expired")
    future = Channel().all_gather(rank)
    if rank == 0:
        for timeout in (0, 0.01, datetime.timedelta(milliseconds=10)):
            with pytest.raises(TimeoutError) as caught:
                future.wait(timeout)
            assert type(caught.value) is TimeoutError and not future.done()
        with pytest.raises(RuntimeError, match="wait"):
            future.value()
        post("expired")
    assert future.wait() == [0, 1]


def test_ctrl_c_interrupts_a_wait():
    future = Future()

    def interrupt():
        eventually(lambda: future._listeners)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        future.wait()
    signal.signal(signal.SIGINT, previous)
    future.set_result(1)
    assert future.wait() == 1


def test_then_keeps_the_class_and_the_type_of_an_error():
    chained = Channel().broadcast(1).then(lambda f: f.value() + 1).then(lambda f: f.value() * 5)
    assert type(chained) is Future and chained.wait() == 10
    for error in (KeyError("k"), SystemExit(3)):
        source = Future()
        chained = source.then(lambda f: f.value()).then(lambda f: f.wait())
        source.set_exception(error)
        with pytest.raises(type(error)):
            chained.wait()


def test_a_second_completion_is_refused_and_corrupts_nothing():
    future = Future()
    future.set_result(1)
    with pytest.raises(RuntimeError, match="once"):
        future.set_exception(KeyError())
    assert future.wait() == 1 and torch.futures.wait_all([future]) == [1]


@on_ranks(3)
def test_slow_callbacks_hold_nobody_up_and_may_wait(rank, size):
    channel, release = Channel(), threading.Event()
    if rank > 0:
        until("callbacks added")
    first = channel.barrier()
    if rank == 0:
        stuck = [first.then(lambda _: release.wait(30)) for _ in range(3)]
        stuck.append(torch.futures.collect_all([first]).then(lambda _: release.wait(30)))
        post("callbacks added")
    inner = lambda _: torch.futures.wait_all([Channel(name="in").all_gather(torch.tensor(rank))])  # noqa: E731
    assert first.then(inner).wait(20) == [[0, 1, 2]]
    assert channel.all_gather(torch.ones(10**5)).wait(20)[2].sum() == 10**5
    release.set()
    assert rank > 0 or torch.futures.wait_all(stuck) == [True] * 4


@on_ranks(2)
def test_a_call_whose_future_was_dropped_still_completes(rank, size):
    out = [None, None]
    asyncobj.all_gather_object(out, torch.full((10**5,), rank), async_op=True)
    gc.collect()
    eventually(lambda: out[1] is not None)
    assert [t[0] for t in out] == [0, 1]


def test_a_backlog_of_callbacks_does_not_come_before_unpickling():
    source = Future()
    backlog = [source.then(lambda _: time.sleep(0.002)) for _ in range(300)]
    source.set_result(None)
    assert Channel().broadcast(torch.ones(1)).wait() == 1
    assert not backlog[-1].done()
    torch.futures.wait_all(backlog)


def test_only_a_failure_that_nobody_read_is_logged(caplog):
    with pytest.raises(KeyError):
        Channel().broadcast(Unpicklable(KeyError("was read"))).wait()
    with pytest.raises(KeyError):
        torch.futures.wait_all([Channel().broadcast(Unpicklable(KeyError("was read")))])
    Channel().broadcast(Unpicklable(KeyError("was dropped")))
    asyncobj.close()
    gc.collect()
    (line,) = [line for line in caplog.messages if "KeyError" in line]
    assert "was dropped" in line and __file__ in line


def test_a_failed_future_does_not_leak_its_readers_frames():
    def read():
        local = torch.ones(1)
        future = Channel().broadcast(Unloadable())
        with pytest.raises(KeyError):
            future.wait()
        return weakref.ref(local)

    local = read()
    asyncobj.close()
    gc.collect()
    assert local() is None


def test_a_result_is_freed_without_the_cyclic_collector():
    gc.disable()
    try:
        result = weakref.ref(Channel().broadcast(torch.ones(10**5)).wait())
        eventually(lambda: result() is None, limit=5)
    finally:
        gc.enable()


def test_await_works_in_any_loop_again_and_again_and_holds_no_thread():
    future = Future()

    async def abandon_many():
        threads = threading.active_count()
        tasks = [asyncio.ensure_future(future) for _ in range(100)]
        await asyncio.sleep(0)
        assert threading.active_count() <= threads
        return tasks

    async def complete():
        asyncio.get_running_loop().call_soon(future.set_result, 7)
        return await future, await future

    assert all(task.cancelled() for task in asyncio.run(abandon_many()))
    assert not future.done() and not future._listeners
    assert asyncio.run(complete()) == (7, 7)


@on_ranks(2)
async def test_cancelling_an_await_abandons_only_that_await(rank, size):
    if rank == 1:
        until("cancelled")
    future = Channel().all_gather(rank)
    if rank == 0:
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(future, 0.01)
        post("cancelled")
    assert await future == [0, 1]


@on_ranks(2)
async def test_wrap_takes_any_future_or_work(rank, size):
    wrap = asyncobj.aio.wrap
    tensor = torch.ones(2)
    if rank == 1:
        until("the loop runs")
    wrapped = wrap(dist.all_reduce(tensor, async_op=True))
    assert isinstance(wrapped, asyncio.Future)
    asyncio.get_running_loop().call_soon(post, "the loop runs")
    assert (await wrapped)[0].tolist() == tensor.tolist() == [2, 2]

    assert (await wrap(dist.all_reduce(tensor, async_op=True).get_future()))[0].tolist() == [4, 4]
    assert await wrap(dist.isend(tensor * 2, 1) if rank == 0 else dist.irecv(tensor, 0)) is None
    assert tensor[0] == 4 * (rank + 1)
    assert await wrap(Channel().all_gather(rank)) == [0, 1]

    failing = torch.futures.Future()
    wrapped = wrap(failing)
    failing.set_exception(KeyError("k"))
    with pytest.raises(KeyError):
        await wrapped
    (interrupted := Future()).set_exception(asyncio.CancelledError())
    assert (await asyncio.wait([wrap(interrupted)], timeout=10))[0]
    with pytest.raises(TypeError, match="async_op"):
        wrap(None)
