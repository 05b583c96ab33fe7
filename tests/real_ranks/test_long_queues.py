"""No event walks a queue: ten times the calls take about ten times the library's steps.

The steps are lines of the library's code on any thread, which unlike time do not depend on load.
"""

import math
import os
import sys
import threading

import pytest
import torch

import asyncobj
from asyncobj import Channel, DeadlineError
from tests.support.ranks import on_ranks

PACKAGE = os.path.dirname(asyncobj.__file__)
steps = [0]


def count_steps(frame, event, _):
    if event == "call" and not frame.f_code.co_filename.startswith(PACKAGE):
        return None
    steps[0] += 1
    return count_steps


def posted_receives(channel, count, nbytes=20_000):
    receives = [] if channel.rank else [channel.recv(1) for _ in range(count)]
    Channel().barrier().wait()
    sends = [channel.send((n, bytes(nbytes)), 0) for n in range(count * channel.rank)]
    assert [n for n, _ in torch.futures.wait_all(receives)] == list(range(len(receives)))
    torch.futures.wait_all(sends)


def posted_receives_of_payloads(channel, count):
    posted_receives(channel, count, 600_000)


def waiting_messages(channel, count):
    sends = [channel.send((n, bytes(600_000 * (n % 2))), 0) for n in range(count * channel.rank)]
    Channel().barrier().wait()
    for n in range(0 if channel.rank else count):
        assert channel.recv_any().wait()[1][0] == n
    torch.futures.wait_all(sends)


def receives_that_expire(channel, count):
    for receive in [channel.recv(1, timeout=0.1) for _ in range(count * (1 - channel.rank))]:
        with pytest.raises(DeadlineError):
            receive.wait()


def calls_beside_waiting_receives(channel, count):
    receives = [channel.recv(1 - channel.rank, 1, timeout=3600) for _ in range(count)]
    for n in range(count):
        assert channel.broadcast(n).wait() == n
    for n in range(count):
        channel.send(n, 1 - channel.rank, 1, timeout=math.inf)
    assert torch.futures.wait_all(receives) == list(range(count))


def collectives_in_flight(channel, count):
    futures = [channel.broadcast((n, bytes(600_000 * (n % 2)))) for n in range(count)]
    assert [future.wait()[0] for future in reversed(futures)] == list(range(count))[::-1]


def collected_items(channel, count):
    with channel.collector() as collector:
        for n in range(count):
            collector.put(n)
    assert len(list(collector)) == (0 if channel.rank else 2 * count)


@pytest.mark.parametrize(
    ("program", "transport"),
    [
        (posted_receives, "host"),
        (posted_receives, "group"),
        (posted_receives_of_payloads, "host"),
        (waiting_messages, "host"),
        (receives_that_expire, "host"),
        (receives_that_expire, "group"),
        (calls_beside_waiting_receives, "host"),
        (collectives_in_flight, "host"),
        (collected_items, "host"),
    ],
)
@on_ranks(2, fresh=True, machines="0")
def test_the_steps_grow_as_the_calls_do(rank, size, program, transport):
    threading.settrace(count_steps), sys.settrace(count_steps)
    taken = []
    for count in (10, 80, 800):
        before = steps[0]
        program(Channel(transport=transport), count)
        taken.append(Channel().all_reduce(steps[0] - before).wait())
    assert taken[2] < 25 * taken[1], taken
