"""Ctrl-C at each line of a collector, a share or a map, and cancellations, must lose nothing."""

import asyncio
import contextlib
import logging
import sys
from functools import partial

import pytest

from asyncobj import Channel, ClosedError, RemoteError
from tests.support.interrupts import each_line, raising
from tests.support.private import has_an_index, service_tasks
from tests.support.ranks import eventually, on_ranks, post, until


def lines(rank, after_try=False, every=1):
    logging.getLogger("asyncobj").disabled = True
    sys.unraisablehook = lambda _: None  # Some lines are in finalizers.
    return each_line(rank, raising(KeyboardInterrupt), after_try, every)


def interrupted(at_line, function, *args):
    """Return a list of what the function returns, which is empty if it was interrupted."""
    with contextlib.suppress(KeyboardInterrupt), at_line:
        return [function(*args)]
    return []


def items_of(collector):
    """A rank that was interrupted may have sent the root an error in place of an item."""
    items = []
    while True:
        with contextlib.suppress(RemoteError):
            items.extend(collector)
            return items


def assert_in_step(channel, number):
    assert channel.all_gather(number).wait() == [number] * channel.size
    eventually(lambda: not channel.pending())


@pytest.mark.parametrize("max_buffered", [None, 2**20])
@on_ranks(2, fresh=True, machines="0")
def test_iterating_a_collector(rank, size, max_buffered):
    channel = Channel(timeout=20)
    for number, at_line in lines(rank):
        with channel.collector(max_buffered=max_buffered) as collector:
            for item in range(3 * rank):
                collector.put((number, item))
        items = [] if rank else interrupted(at_line, next, collector) + list(collector)
        assert rank or items == [(1, (number, item)) for item in range(3)], at_line.where


@pytest.mark.parametrize("root", [0, 1])
@on_ranks(2, fresh=True, machines="0")
def test_closing_a_collector(rank, size, root):
    channel = Channel(timeout=20)
    for number, at_line in lines(rank):
        collector = channel.collector(root)
        collector.put(number)
        interrupted(at_line, collector.close)
        assert collector.close().wait(20) is None, at_line.where
        assert sorted(collector) == [(0, number), (1, number)] * (rank == root), at_line.where
        assert_in_step(channel, number)


@on_ranks(2, fresh=True, machines="0")
def test_putting_an_item(rank, size):
    channel = Channel(timeout=20)
    for number, at_line in lines(rank):
        with channel.collector(root=1) as collector:
            was_put = rank == 0 and interrupted(at_line, collector.put, "first")
            collector.put("second") if rank == 0 else None
        was_put, items = channel.broadcast(bool(was_put)).wait(), items_of(collector)
        if rank == 1:
            assert items[-1:] == [(0, "second")]
            assert items[:-1] == [(0, "first")] or (len(items) == 1 and not was_put)
        assert_in_step(channel, number)


@pytest.mark.parametrize("root", [0, 1])
@on_ranks(2, fresh=True, machines="0")
def test_opening_a_collector(rank, size, root):
    channel = Channel(timeout=20)
    for number, at_line in lines(rank, after_try=True):
        for collector in interrupted(at_line, channel.collector, root):
            with contextlib.suppress(RemoteError):
                collector.close().wait(20)
            assert items_of(collector) == []
        assert_in_step(channel, number)


@pytest.mark.parametrize("root", [0, 1])
@on_ranks(2, fresh=True, machines="0")
def test_using_a_latest(rank, size, root):
    """Whatever becomes of rank 0, rank 1's get ends, and so do the tasks of both."""
    channel = Channel(timeout=20)

    def use():
        with contextlib.suppress(RemoteError, ClosedError), channel.latest(root) as weights:
            if rank == root:
                weights.publish("weights")
            else:
                assert weights.get().wait() == (1, "weights")

    for number, at_line in lines(rank, after_try=True, every=3):
        interrupted(at_line, use)
        assert_in_step(channel, number)
    eventually(lambda: not service_tasks())


@pytest.mark.parametrize("goes_on", [True, False])
@on_ranks(2, fresh=True, machines="0")
def test_iterating_a_share(rank, size, goes_on):
    channel = Channel(timeout=20)
    for number, at_line in lines(rank):
        shared = channel.share(range(4))
        mine = interrupted(at_line, next, shared) if rank == 0 else []
        if rank == 0 and not goes_on:
            shared = ()
        channel.barrier().wait()
        mine += shared
        assert sorted(channel.all_reduce(mine).wait()) == list(enumerate(range(4))), at_line.where
        assert_in_step(channel, number)


class InterruptedWhileLoading:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        post("loading")
        until("all others taken")
        raise KeyboardInterrupt


@on_ranks(2, fresh=True, machines="0")
def test_loading_a_shares_item(rank, size):
    if rank == 1:
        with pytest.raises(KeyboardInterrupt):
            next(Channel(timeout=20).share(InterruptedWhileLoading()))
        return until("ended")
    shared = Channel(timeout=20).share(range(6))
    until("loading")
    mine = [next(shared)[0] for _ in range(5)]
    post("all others taken")
    assert sorted(mine + [index for index, _ in shared]) == list(range(6))
    post("ended")


@on_ranks(2, fresh=True, machines="0")
def test_opening_a_share(rank, size):
    channel = Channel(timeout=20)
    for number, at_line in lines(rank, after_try=True):
        mine, has_failed = [], False
        try:
            for shared in interrupted(at_line, channel.share, range(4)):
                mine += [index for index, _ in shared]
        except RemoteError:
            has_failed = True
        everyones, failures = zip(*channel.all_gather((mine, has_failed)).wait(), strict=True)
        assert sorted(everyones[0] + everyones[1]) == ([] if any(failures) else [0, 1, 2, 3])
        assert_in_step(channel, number)


@pytest.mark.parametrize("root", [1, pytest.param(None, marks=pytest.mark.slow)])
@on_ranks(2, fresh=True, machines="0")
def test_a_map(rank, size, root):
    """Each rank gets the whole result or else an error that names the interrupted rank."""
    channel = Channel(timeout=20)
    for number, at_line in lines(rank, after_try=True):
        for future in interrupted(at_line, channel.map, str, range(2), root):
            try:
                assert future.wait() == (["0", "1"] if root in (rank, None) else None)
            except RemoteError as error:
                assert rank == 1 and 0 in error.ranks
        assert_in_step(channel, number)


@pytest.mark.parametrize("root", [0, pytest.param(1, marks=pytest.mark.slow)])
@on_ranks(2, fresh=True, machines="0")
def test_an_imap(rank, size, root):
    """The root gets the first results in order, and no rank is left waiting."""
    channel = Channel(timeout=20)
    for number, at_line in lines(rank, after_try=True):
        pairs = []
        with contextlib.suppress(RemoteError):
            # Rank 1 alone may be enough, which would leave rank 0 few lines to run.
            fn = str if rank == 0 or root else None
            interrupted(at_line, lambda: pairs.extend(channel.imap(fn, range(2), root)))  # noqa: B023
        assert pairs == [(0, "0"), (1, "1")][: len(pairs)], at_line.where
        assert_in_step(channel, number)


@pytest.mark.parametrize("keeps_iterator", [False, True])
@pytest.mark.parametrize("canceller", [0, 1])
@on_ranks(2)
async def test_a_task_that_is_cancelled_as_its_index_comes(rank, size, canceller, keeps_iterator):
    channel, mine = Channel(timeout=20), []
    shared = channel.share(range(5))
    await channel.barrier()

    async def work(shared):
        async for index, _ in shared:
            mine.append(index)

    task = asyncio.create_task(work(shared))
    if rank == canceller:
        await asyncio.sleep(0)
        eventually(partial(has_an_index, shared))  # The index is here, and the task has not run.
        task.cancel()
        post("cancelled")
    else:
        until("cancelled")
    await asyncio.wait([task])
    if not keeps_iterator:
        del shared, task
    assert sorted(await channel.all_reduce(mine)) == list(range(5))
