"""transport="group" on Gloo: a chain of the backend's Work handles, which no call waits for."""

import asyncio
import random
import threading

import psutil
import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel, MismatchError, RemoteError
from tests.support.objects import Unpicklable, assert_same, sample
from tests.support.ranks import on_ranks, post, until
from tests.support.traffic import check_users_own_traffic


@on_ranks(3)
def test_no_call_waits_and_no_connection_is_opened(rank, size):
    channel, before = Channel(transport="group"), psutil.Process().net_connections("all")
    if rank:
        until("returned")
    obj = sample(rank, 2 * 10**6)
    futures = [channel.all_gather(obj), channel.broadcast(obj, 1), channel.all_to_all([rank] * 3)]
    futures += [
        channel.send(obj, (rank + 1) % 3),
        channel.recv((rank - 1) % 3),
        channel.scan([rank]),
    ]
    if rank == 0:
        assert not any(future.done() for future in futures)
        post("returned")
    everyones = [sample(src, 2 * 10**6) for src in range(size)]
    expected = [
        everyones,
        everyones[1],
        [0, 1, 2],
        None,
        everyones[rank - 1],
        [0, 1, 2][: rank + 1],
    ]
    assert_same(torch.futures.wait_all(futures), expected)
    assert len(psutil.Process().net_connections("all")) == len(before)


@on_ranks(3)
def test_hundreds_in_flight_with_failures_beside_the_users_own_traffic(rank, size):
    channel, shared, expected = Channel(transport="group"), random.Random(0), []
    for step in range(300):
        objs = [(step, src, bytes(shared.choice([1, 1, 500_000]))) for src in range(size)]
        if step % 50 == 49:
            expected.append((channel.all_gather(Unpicklable(KeyError()) if rank else 0), None))
        expected.append((channel.all_gather(objs[rank]), objs))
        if step % 10 == 0:
            check_users_own_traffic(rank, size, step)
    assert threading.active_count() < 10
    for future, value in reversed(expected):
        if value is None:
            with pytest.raises(KeyError if rank else RemoteError):
                future.wait()
        else:
            assert future.wait() == value


@on_ranks(2)
def test_a_mismatch_leaves_the_users_order_whole(rank, size):
    channel = Channel(transport="group")
    futures = [channel.barrier() if rank else channel.all_gather(0)]
    if rank:  # This rank knows of the mismatch before its next calls, and the other may not.
        with pytest.raises(MismatchError):
            futures[0].wait()
    futures += [channel.all_gather(torch.ones(10**6)) for _ in range(5)]
    dist.all_reduce(total := torch.tensor([rank + 1]))
    assert total == 3
    for future in futures:
        with pytest.raises(MismatchError):
            future.wait()
    asyncobj.close()


class WaitOnlyWork(dist.Work):
    """It does its job inside `wait`, and never says that it is complete."""

    def __init__(self, job):
        super().__init__()
        self.job = job

    def wait(self, timeout=None):
        self.job()
        return True


class WaitOnlyGroup(dist.ProcessGroup):
    def _allgather_base(self, output, mine, opts=None):
        return WaitOnlyWork(lambda: output.copy_(mine))

    all_gather_single = _allgather_base

    def getBackendName(self):
        return "wait only"


async def test_a_work_that_completes_only_inside_wait():
    group = WaitOnlyGroup(0, 1)
    assert await Channel(group).all_gather({"a": 1}) == [{"a": 1}]
    gathered = asyncobj.all_gather_single(torch.zeros(1, 2), torch.ones(2), group, async_op=True)
    assert (await gathered).tolist() == [[1, 1]]
    ran = []
    await asyncio.wait_for(asyncobj.aio.wrap(WaitOnlyWork(lambda: ran.append(1))), 20)
    assert ran
    with pytest.raises(ZeroDivisionError):
        await asyncobj.aio.wrap(WaitOnlyWork(lambda: 1 / 0))
