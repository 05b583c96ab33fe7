"""Collector: uneven streams of items to one rank."""

import asyncio
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel, ClosedError, DeadlineError, MismatchError, PeerLostError, RemoteError
from tests.support.memory import python_bytes
from tests.support.objects import Unloadable, Unpicklable, assert_same, sample
from tests.support.private import ignore, mail_bytes, service_tasks, unread_items
from tests.support.ranks import die, eventually, on_ranks, post, until


def items_of(rank):
    return [sample(rank * 100 + i, 600_000 if i % 3 else 10) for i in range([4, 0, 11, 1, 7][rank])]


def assert_complete(collected, size):
    for rank in range(size):
        assert_same([item for source, item in collected if source == rank], items_of(rank))


@on_ranks(1, 2, 3, 5)
def test_ranks_put_any_number_of_items_including_none(rank, size):
    channel = Channel()
    for root in range(size):
        with channel.collector(root) as collector:
            for item in items_of(rank):
                collector.put(item)
            assert channel.all_gather(rank).wait() == list(range(size))
        collected = list(collector)
        if rank == root:
            assert_complete(collected, size)
        else:
            assert collected == []
        assert collector.close().wait() is None and list(collector) == []
        with pytest.raises(ClosedError):
            collector.put(1)


@on_ranks(3)
async def test_the_asyncio_form(rank, size):
    collector = Channel().collector(root=2)

    async def produce():
        async with collector:
            for item in items_of(rank):
                await collector.put(item)

    async def consume():
        return [pair async for pair in collector]

    _, collected = await asyncio.gather(produce(), consume())
    assert_complete(collected, size) if rank == 2 else assert_same(collected, [])


@on_ranks(3)
def test_items_stream_before_anyone_closes_or_the_last_rank_comes(rank, size):
    if rank == 2:
        until("streamed")
    with Channel().collector() as collector:
        if rank == 1:
            collector.put(torch.ones(10**6)).wait()
            until("streamed")
        if rank == 0:
            assert next(collector)[0] == 1
            post("streamed")
    assert list(collector) == []


def test_the_roots_own_item_is_a_copy_even_when_lent():
    tensor = torch.ones(200_000)
    with Channel(copy=False).collector() as collector:
        collector.put(tensor).wait()
        tensor.zero_()
    assert [item.sum() for _, item in collector] == [200_000]


@on_ranks(3)
def test_a_block_left_by_an_exception_raises_on_the_root(rank, size):
    if rank == 1:
        with pytest.raises(KeyError), Channel().collector() as collector:
            collector.put("before")
            raise KeyError("a bad batch")
        return
    with Channel().collector() as collector:
        pass
    if rank == 0:
        assert next(collector) == (1, "before")
        with pytest.raises(RemoteError, match="a bad batch") as caught:
            next(collector)
        assert caught.value.ranks == [1] and list(collector) == []


@on_ranks(2)
def test_a_bad_item_is_raised_in_its_place_and_the_rest_follow(rank, size):
    with Channel().collector() as collector:
        if rank == 1:
            with pytest.raises(OSError):
                collector.put(Unpicklable(OSError("no"))).wait()
            collector.put(Unloadable())
            collector.put("good")
    if rank == 0:
        for kind in (RemoteError, KeyError):
            with pytest.raises(kind):
                next(collector)
        assert list(collector) == [(1, "good")]


@on_ranks(2)
def test_different_roots_are_a_mismatch(rank, size):
    collector = Channel().collector(root=rank)
    with pytest.raises(MismatchError):
        list(collector)
    for future in (collector.put(1), collector.close()):
        with pytest.raises(MismatchError):
            future.wait()


@on_ranks(3)
def test_a_silent_rank_is_named_and_iteration_can_go_on(rank, size):
    Channel().barrier().wait()
    collector = Channel().collector(timeout=1 if rank == 0 else None)
    if rank == 2:
        until("named")
    collector.close().wait()
    if rank == 0:
        with pytest.raises(DeadlineError) as caught:
            next(collector)
        assert caught.value.ranks == [2]
        post("named")
        assert list(collector) == []


@on_ranks(3, fresh=True)
def test_a_dead_rank_ends_its_stream_with_an_error(rank, size):
    collector = Channel().collector()
    collector.put(rank).wait()
    Channel().barrier().wait()
    if rank == 1:
        until("closed 0"), until("closed 2")
        die()
    collector.close().wait()
    post(f"closed {rank}")
    items, errors = [], []
    while rank == 0:
        try:
            items.append(next(collector))
        except PeerLostError as error:
            errors.append(error.ranks)
        except StopIteration:
            assert (sorted(items), errors) == ([(0, 0), (1, 1), (2, 2)], [[1]])
            break


@on_ranks(3)
def test_an_opening_that_fails_while_items_are_being_unpickled(rank, size):
    for attempt in range(10):
        channel = Channel(name=str(attempt))
        if rank == 2:
            until(f"flowing {attempt}")
            opening = channel.barrier()
        else:
            collector = channel.collector()
            for _ in range(200 * rank):
                ignore(collector.put(torch.ones(2)))
        with pytest.raises(MismatchError):
            for _ in collector if rank == 0 else ():
                post(f"flowing {attempt}")
            (opening if rank == 2 else collector.close()).wait()


@on_ranks(1)
def test_a_collector_does_not_keep_its_group_alive(rank, size):
    group = dist.new_group()
    with Channel(group).collector() as collector:
        collector.put(1)
    assert list(collector) == [(0, 1)]
    dist.destroy_process_group(group)
    group = weakref.ref(group)
    assert group() is None


@pytest.mark.parametrize("max_buffered", [None, 2**20])
@on_ranks(2)
def test_threads_may_share_the_iteration(rank, size, max_buffered):
    collector = Channel(timeout=20).collector(max_buffered=max_buffered)
    for item in range(1000 * rank):
        collector.put(item).wait()
    collector.close().wait()
    with ThreadPoolExecutor(3) as pool:
        items = [item for taken in pool.map(list, [collector] * 3) for _, item in taken]
    assert sorted(items) == list(range(1000 * (rank == 0)))


class Counted:
    loads = 0

    def __init__(self, data):
        self.data = data

    def __setstate__(self, state):
        Counted.loads += 1
        vars(self).update(state)


@pytest.mark.parametrize("max_buffered", [None, 2**22])
@pytest.mark.parametrize("nbytes", [10**5, 10**6])
@on_ranks(3)
def test_a_collector_that_its_root_has_dropped_keeps_no_item(rank, size, nbytes, max_buffered):
    channel, item, Counted.loads = Channel(timeout=20), Counted(bytes(nbytes)), 0
    channel.all_gather(bytes(10**6)).wait()
    with python_bytes() as held:
        channel.barrier().wait()  # Nothing is put until the root is counting.
        collector = channel.collector(max_buffered=max_buffered)
        early = [collector.put(item) for _ in range(10**7 // nbytes if rank else 0)]
        if rank == 0:
            eventually(lambda: held() + mail_bytes() > min(10**7, (max_buffered or 2**30) / 2))
            del collector
            eventually(lambda: held() + mail_bytes() < 10**6)
        torch.futures.wait_all(early)
        channel.barrier().wait()
        loads = Counted.loads
        for _ in range(10**7 // nbytes if rank else 0):
            collector.put(item).wait()
        channel.barrier().wait()
        if rank == 0:
            eventually(lambda: held() + mail_bytes() < 10**6)
            assert Counted.loads <= loads + 1  # One receive may have been posted before the drop.
        channel.barrier().wait()
        assert rank == 0 or collector.close().wait() is None
    eventually(lambda: not service_tasks())


@on_ranks(2)
def test_a_group_that_closes_ends_the_iteration_after_the_items_in_hand(rank, size):
    collector = Channel().collector()
    if rank == 1:
        collector.put("in hand").wait()
        return until("closed")
    eventually(lambda: unread_items(collector))
    asyncobj.close()
    assert next(collector) == (1, "in hand")
    with pytest.raises(ClosedError):
        next(collector)
    assert list(collector) == []
    post("closed")
