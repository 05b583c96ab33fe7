"""What a signal handler raises reaches the program, and what it waits for ends."""

import contextlib
import signal
import sys
import threading
import time
import weakref
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel, RemoteError
from tests.support.interrupts import each_line, raising
from tests.support.ranks import eventually, on_ranks, post, until


@pytest.mark.parametrize("kind", [RuntimeError, SystemExit])
@on_ranks(2, fresh=True, machines="0")
def test_an_exception_at_any_line_reaches_the_program(rank, size, kind):
    sys.unraisablehook = lambda _: in_finalizers.append(at_line)
    Channel().barrier().wait()
    in_finalizers, swallowed = [], []
    for _, at_line in each_line(rank, raising(kind), after_try=True):
        with contextlib.suppress(kind, RemoteError):
            with at_line:
                asyncobj.all_gather_object([None] * size, Fraction(1, 3))
            if at_line.where and at_line not in in_finalizers:
                swallowed.append(at_line.where)
    assert not swallowed


def once_waiting(action):
    """Run `action` in a signal handler, once the main thread sleeps in a wait of the library's."""

    def handler(_, frame):
        if frame.f_code.co_name == "_sleep":
            signal.setitimer(signal.ITIMER_REAL, 0)
            post("interrupted")
            action()

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)


@on_ranks(2, fresh=True, machines="0")
def test_a_handler_may_wait_through_torch_for_the_future_that_it_interrupted(rank, size):
    results = []
    if rank == 1:
        until("interrupted")
    future = Channel().all_gather(rank)
    if rank == 0:
        once_waiting(lambda: results.extend(torch.futures.wait_all([future])))
    assert future.wait() == [0, 1] and results == ([] if rank else [[0, 1]])


@on_ranks(2, fresh=True, machines="0")
def test_close_in_a_handler_does_not_wait_for_the_unpickling_that_it_holds_up(rank, size):
    Channel().barrier().wait()
    until("interrupted") if rank else once_waiting(lambda: asyncobj.close(timeout=3600))
    asyncobj.all_gather_object(out := [None] * size, Fraction(rank, 3))
    assert out == [0, Fraction(1, 3)]
    dist.barrier()


@on_ranks(2, fresh=True, machines="0")
def test_a_message_that_a_handler_reads_before_it_raises_comes_once(rank, size):
    channel, got = Channel(), []
    if rank == 1:
        until("interrupted")
        return torch.futures.wait_all([channel.send(text, 0) for text in ("first", "second")])

    def read_and_raise():
        got.append(futures[0].wait())
        raise KeyboardInterrupt

    futures = [channel.recv(1)]
    once_waiting(read_and_raise)
    with contextlib.suppress(KeyboardInterrupt):
        futures[0].wait()
    dropped = weakref.ref(futures.pop())
    eventually(lambda: dropped() is None)
    assert [*got, channel.recv(1).wait(20)] == ["first", "second"]


@on_ranks(2, fresh=True, machines="0")
def test_a_dropped_future_gives_its_message_back_though_a_worker_still_holds_it(rank, size):
    channel, is_held = Channel(), threading.Event()
    if rank == 1:
        until("interrupted")
        return torch.futures.wait_all([channel.send(text, 0) for text in ("first", "second")])

    def wait_and_raise():
        is_held.wait()
        raise KeyboardInterrupt

    future = channel.recv(1)
    # Torch's own callbacks run on the worker that completes torch's side of the future.
    torch.futures.Future.add_done_callback(future, lambda _: is_held.set() or time.sleep(0.1))
    once_waiting(wait_and_raise)
    with contextlib.suppress(KeyboardInterrupt):
        future.wait()
    del future
    assert [channel.recv(1).wait(20) for _ in range(2)] == ["first", "second"]
