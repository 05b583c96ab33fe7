"""Future and aio.wrap, while other ranks are late."""

import asyncio
import datetime
import gc
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import asyncobj
from asyncobj import Channel, Future
from tests.support.ranks import eventually, on_ranks, post, until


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
    assert channel.all_gather(torch.ones(200_000)).wait(20)[2].sum() == 200_000
    release.set()
    assert rank > 0 or torch.futures.wait_all(stuck) == [True] * 4


@on_ranks(2)
def test_a_call_whose_future_was_dropped_still_completes(rank, size):
    out = [None, None]
    asyncobj.all_gather_object(out, torch.full((200_000,), rank), async_op=True)
    gc.collect()
    eventually(lambda: out[1] is not None)
    assert [t[0] for t in out] == [0, 1]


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


@on_ranks(2)
async def test_asyncio_wait_takes_futures_as_they_are(rank, size):
    channel = Channel()
    if rank == 1:
        until("waiting")
        return await channel.all_gather(rank), await channel.send("hello", 0)
    futures = [channel.all_gather(rank), channel.recv(1)]
    done, pending = await asyncio.wait(futures, timeout=0.01)
    assert (len(done), len(pending)) == (0, 2)
    assert not futures[0].cancel()
    asyncio.get_running_loop().call_soon(post, "waiting")
    done, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_EXCEPTION)
    assert sorted((future.result() for future in done), key=len) == [[0, 1], "hello"]
    # Python 3.10 puts a task around each awaitable that is not one of asyncio's futures.
    assert done == pending == set(futures) or sys.version_info < (3, 11)
