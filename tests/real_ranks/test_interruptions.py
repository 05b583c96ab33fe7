"""An exception at each line that runs on the caller's thread must cross or lose nothing."""

import contextlib
import itertools
import logging
import signal
import sys
import weakref

import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel, RemoteError
from tests.support.interrupts import AtLine, each_line, raising
from tests.support.objects import Unpicklable
from tests.support.ranks import eventually, on_ranks

pytestmark = pytest.mark.parametrize(
    ("transport", "kind"),
    [
        ("host", KeyboardInterrupt),
        pytest.param("host", OSError, marks=pytest.mark.slow),
        pytest.param("group", KeyboardInterrupt, marks=pytest.mark.slow),
    ],
)


def lines(rank, kind):
    logging.getLogger("asyncobj").disabled = True
    sys.unraisablehook = lambda _: None  # Some lines are in finalizers.
    return each_line(rank, raising(kind), after_try=True)


@pytest.mark.parametrize("form", ["blocking", "async", "large"])
@on_ranks(2, fresh=True, machines="0")
def test_a_collective_takes_its_turn(rank, size, transport, kind, form):
    channel = Channel(transport=transport)
    channel.barrier().wait()
    extra = torch.ones(50_000) if form == "large" else None
    for number, at_line in lines(rank, kind):
        out = [None, None]
        with contextlib.suppress(kind, RemoteError):
            with at_line:
                future = asyncobj.all_gather_object(
                    out, (number, extra), channel, async_op=form != "blocking"
                )
                if future:
                    future.wait()
            assert [entry[0] for entry in out] == [number, number], at_line.where
        asyncobj.all_gather_object(after := [None, None], (-number, rank), channel, timeout=20)
        assert after == [(-number, 0), (-number, 1)], at_line.where
    eventually(lambda: not channel.pending())


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2, fresh=True, machines="0")
def test_a_send_takes_its_turn(rank, size, transport, kind, async_op):
    channel = Channel(transport=transport)
    for number, at_line in lines(rank, kind):
        if rank == 0:
            with contextlib.suppress(kind), at_line:
                asyncobj.send_object_list([number], 1, channel, async_op=async_op)
            asyncobj.send_object_list([-number], 1, channel)
        else:
            with contextlib.suppress(RemoteError):
                asyncobj.recv_object_list(out := [None], 0, channel, timeout=20)
                assert out == [number]
            asyncobj.recv_object_list(out := [None], 0, channel, timeout=20)
            assert out == [-number]


class Counted:
    loads = 0

    def __init__(self, number):
        self.number = number

    def __setstate__(self, state):
        Counted.loads += 1
        self.__dict__.update(state)

    def __eq__(self, other):
        return self.number == other.number


@pytest.mark.parametrize("make", [int, Counted])
@pytest.mark.parametrize("form", ["blocking", "async", "wait"])
@on_ranks(2, fresh=True, machines="0")
def test_a_receive_loses_nothing_and_unpickles_once(rank, size, transport, kind, form, make):
    channel = Channel(transport=transport)

    def receive(during_call=None, during_wait=None):
        """A future that is dropped after its wait was interrupted must give its message back."""
        out = [None]
        with during_call or contextlib.nullcontext():
            future = asyncobj.recv_object_list(
                out, 1, channel, timeout=20, async_op=form != "blocking"
            )
        with during_wait or contextlib.nullcontext():
            assert (future if form == "blocking" else future.wait()) == 1
        return out[0]

    for number, at_line in lines(rank, kind):
        if rank == 1:
            for sign in (1, -1):
                asyncobj.send_object_list([make(sign * number)], 0, channel)
            continue
        first, Counted.loads = None, 0
        with contextlib.suppress(kind):
            first = receive(during_wait=at_line) if form == "wait" else receive(during_call=at_line)
        got = [receive() if first is None else first, receive()]
        assert got == [make(number), make(-number)], at_line.where
        assert Counted.loads == (2 if make is Counted else 0), at_line.where


@pytest.mark.parametrize("make", [int, Counted])
@on_ranks(2, fresh=True, machines="0")
def test_a_receive_of_a_lone_waiting_message_loses_nothing(rank, size, transport, kind, make):
    """Such a message lies in shared memory, and the receiver's own thread does all the work."""
    channel = Channel(transport=transport)
    channel.barrier().wait()

    def send(obj):
        if rank == 1:
            asyncobj.send_object_list([obj], 0, channel, async_op=transport == "group")
        dist.barrier()

    for number, at_line in lines(rank, kind):
        for _ in range(2):  # These let the last interruption die down.
            send(None)
            if rank == 0:
                asyncobj.recv_object_list([None], 1, channel, timeout=20)
            dist.barrier()
        send(make(number))
        if rank == 0:
            out, sender, Counted.loads = [None], None, 0
            with contextlib.suppress(kind), at_line:
                sender = asyncobj.recv_object_list(out, 1, channel, timeout=20)
            if sender is None:
                asyncobj.recv_object_list(out, 1, channel, timeout=20)
            assert out == [make(number)] and Counted.loads == (make is Counted), at_line.where


@pytest.mark.parametrize("read", ["wait_all", "collect_all", "done", "callback"])
@on_ranks(2, fresh=True, machines="0")
def test_a_message_that_is_read_after_an_interrupted_wait_comes_once(
    rank, size, transport, kind, read
):
    channel = Channel(transport=transport)
    reads = {
        "wait_all": lambda future: torch.futures.wait_all([future]),
        "collect_all": lambda future: torch.futures.collect_all([future]).wait(),
        "done": lambda future: eventually(future.done),
        "callback": lambda future: future.then(lambda done: done.value()).wait(20),
    }
    for number, at_line in lines(rank, kind):
        if rank == 1:
            for sign in (1, -1):
                asyncobj.send_object_list([sign * number], 0, channel)
            continue
        future = asyncobj.recv_object_list(out := [None], 1, channel, async_op=True)
        with contextlib.suppress(kind), at_line:
            future.wait()
        reads[read](future)
        assert out == [number], at_line.where
        dropped, future = weakref.ref(future), None
        eventually(lambda dropped=dropped: dropped() is None)
        assert channel.recv(1).wait(20) == [-number], at_line.where


@on_ranks(2)
def test_an_exception_from_pickling_does_not_pair_the_next_step(rank, size, transport, kind):
    channel = Channel(transport=transport)
    with pytest.raises(RemoteError if rank else kind):
        channel.all_gather("step 1" if rank else Unpicklable(kind())).wait()
    assert channel.all_gather("step 2").wait() == ["step 2"] * 2


@on_ranks(1, fresh=True)
def test_a_signal_handler_may_wait_for_a_call_at_any_line(rank, size, transport, kind):
    answers = []
    inner = Channel(name="handler")
    signal.signal(
        signal.SIGUSR1, lambda *_: answers.append(inner.all_gather(torch.ones(1)).wait(20))
    )
    for number in itertools.count():
        with AtLine(number, lambda: signal.raise_signal(signal.SIGUSR1)) as at_line:
            result = (
                Channel(transport=transport)
                .broadcast(torch.ones(1))
                .then(lambda f: f.value())
                .wait(20)
            )
        assert result == 1
        if not at_line.where:
            break
        assert len(answers) == number + 1
