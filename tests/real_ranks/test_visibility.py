"""The profiler's spans, the DEBUG log and repr."""

import asyncio
import logging
import re

import pytest
import torch

from asyncobj import Channel, ClosedError, aio
from tests.support.private import is_traced
from tests.support.ranks import eventually, on_ranks, post, until

PHASES = ["capture", "sizes", "payload", "unpickle"]


@pytest.mark.parametrize("transport", ["host", "group"])
@on_ranks(2)
def test_the_profiler_shows_each_phase_however_the_result_is_read(rank, size, transport):
    channel = Channel(transport=transport)

    async def awaited():
        await channel.broadcast(torch.ones(10**6))

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        channel.all_gather(torch.ones(10**6)).wait()
        asyncio.run(awaited())
        straddling = channel.barrier()
    assert straddling.wait() is None
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    for operation in ("all_gather", "broadcast"):
        names = [event.name for event in events if event.name.startswith(f"asyncobj::{operation}")]
        assert names == [f"asyncobj::{operation}::{phase}" for phase in PHASES]


def test_nothing_is_traced_when_nobody_looks():
    assert not is_traced(Channel().barrier())


def test_the_debug_log_has_the_operation_bytes_and_phase_times(caplog):
    with caplog.at_level(logging.DEBUG, "asyncobj"):
        Channel().all_gather(torch.ones(10**6)).wait()
        eventually(lambda: caplog.messages)
    times = ", ".join(rf"{phase} [\d.]+ ms" for phase in PHASES)
    line = (
        rf"all_gather at {__file__}:\d+ done: 4000\d{{3}} bytes out, 4000\d{{3}} bytes in; {times}"
    )
    assert re.fullmatch(line, caplog.messages[0])


@on_ranks(2)
def test_repr_says_what_a_future_waits_for(rank, size):
    if rank == 1:
        until("seen")
    future = Channel(name="eval").all_gather(rank)
    if rank == 0:
        eventually(lambda: "waiting for sizes (rank 1)" in repr(future))
        assert f"all_gather on channel 'eval' at {__file__}" in repr(future)
        post("seen")
    future.wait()
    assert repr(future) == "<asyncobj.Future done>"


async def test_a_withdrawn_receive_can_be_read_under_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        received = Channel(name="withdrawn").recv(0)
        aio.wrap(received).cancel()
        with pytest.raises(ClosedError, match="withdrawn"):
            received.wait()
        assert list(Channel().share("ab")) == [(0, "a"), (1, "b")]
