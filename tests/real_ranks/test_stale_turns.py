"""A DeadlineError names exactly the late ranks, whatever earlier users have left in the store."""

import asyncio
import math
import os
import signal
import threading
import time

import psutil
import pytest
import torch.distributed as dist

import asyncobj
from asyncobj import Channel, DeadlineError
from tests.support.hosts import pretend_host
from tests.support.private import published_turns, turns
from tests.support.processes import run_processes
from tests.support.ranks import die, eventually, is_posted, on_ranks, post, until

SIZE = 3


def group_on(port, rank):
    """As torchrun's does, this store outlives the ranks, and each attempt uses the same keys."""
    pretend_host(min(rank, 1))
    store = dist.TCPStore("127.0.0.1", port)
    return store, dist.ProcessGroup(store, rank, SIZE)


def is_killed_while_it_waits(rank, size, port, waiters):
    store, group = group_on(port, rank)
    if rank in waiters:
        Channel(group).barrier(timeout=math.inf)
        eventually(lambda: published_turns(store, rank))
        store.set(f"published {rank}", "")
    store.wait([f"published {waiter}" for waiter in waiters])
    die()


def is_restarted(rank, size, port, late, restart_counts):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = restart_counts[rank]
    store, group = group_on(port, rank)
    punctual = [other for other in range(size) if other != late]
    store.set(f"started {rank}", "")
    store.wait([f"started {other}" for other in range(size)])
    if rank != late:
        with pytest.raises(DeadlineError, match="had not made the call") as caught:
            Channel(group).barrier(timeout=1).wait()
        store.set(f"expired {rank}", "")
        assert caught.value.ranks == [late]
    store.wait([f"expired {other}" for other in punctual])
    if rank == late:
        Channel(group).barrier().wait()
    assert Channel(group).all_gather(rank).wait() == [0, 1, 2]


@pytest.mark.parametrize(
    ("earlier_waiters", "late", "restart_counts"),
    [([1, 2], 2, "100"), ([2], 2, "000"), ([0, 1], 0, "011")],
    ids=str,
)
def test_after_a_restart(earlier_waiters, late, restart_counts):
    """Each machine's agent counts only the restarts that it has caused itself."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    codes = run_processes(SIZE, is_killed_while_it_waits, store.port, earlier_waiters)
    assert codes == [-signal.SIGKILL] * SIZE
    assert run_processes(SIZE, is_restarted, store.port, late, restart_counts) == [0] * SIZE


def assert_blames(late):
    with pytest.raises(DeadlineError, match="had not made the call") as caught:
        Channel().barrier(timeout=1).wait()
    assert caught.value.ranks == late


def wait_for_published_turns(rank):
    store = dist.group.WORLD.get_group_store()
    eventually(lambda: published_turns(store, rank))


@on_ranks(3, fresh=True)
def test_a_rank_that_has_yet_to_close_is_late_for_those_that_are_back(rank, size):
    if rank != 2:
        wait_for_published_turns(2)
    Channel().barrier().wait()
    dist.barrier()
    if rank != 2:
        asyncobj.close()
        assert_blames([2])
        post(f"expired {rank}")
    until("expired 0"), until("expired 1")


@on_ranks(3, fresh=True)
def test_a_rank_that_made_the_first_call_and_was_then_stopped_is_not_late(rank, size):
    if rank == 2:
        post("pid", os.getpid())
        Channel().barrier(timeout=math.inf)
    elif rank == 1:
        wait_for_published_turns(2)
        process = psutil.Process(int(until("pid")))
        process.suspend()
        try:
            assert_blames([0])
        finally:
            process.resume()
        post("expired")
    eventually(lambda: is_posted("expired"))


@on_ranks(3, fresh=True)
def test_a_call_is_not_judged_by_turns_that_were_read_before_it(rank, size):
    read, has_read, may_return = turns.read, threading.Event(), threading.Event()

    async def read_slowly(*args):
        made = await read(*args)
        has_read.set()
        await asyncio.to_thread(may_return.wait)
        return made

    turns.read = read_slowly
    if rank == 0:
        wait_for_published_turns(1)
        first = Channel().barrier(timeout=0)
        has_read.wait()
        post("has read")
        store = dist.group.WORLD.get_group_store()
        eventually(lambda: len(published_turns(store, 1)) == 2)
        second = Channel(name="second").barrier(timeout=0)
        time.sleep(0.4)  # Its deadline passes while the first read is under way.
        may_return.set()
        for future in (first, second):
            with pytest.raises(DeadlineError) as caught:
                future.wait()
            assert caught.value.ranks == [2]
        post("expired")
    elif rank == 1:
        Channel().barrier(timeout=math.inf)
        eventually(lambda: is_posted("has read"))
        Channel(name="second").barrier(timeout=math.inf)
    eventually(lambda: is_posted("expired"))
