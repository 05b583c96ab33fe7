"""While a log cannot be made, received or written, frames go by the links, but not for good."""

import contextlib
import random
import resource
import threading
import time

import pytest
import torch
import torch.distributed as dist

from asyncobj import Channel
from tests.support.descriptors import no_free_descriptors
from tests.support.interrupts import each_line
from tests.support.private import (
    backoff,
    frames,
    link,
    log,
    logs,
    polling,
    system,
    wait_for_io_thread,
)
from tests.support.ranks import eventually, on_ranks


def uses_only_logs(channel):
    """Make small calls of both kinds, and return whether no rank has sent one by a link."""
    rank, size, by_link, send = channel.rank, channel.size, [], link.SocketLink.send

    def recording(self, frame, *args, **options):
        by_link.append(isinstance(frame, frames.Sizes | frames.Envelope))
        send(self, frame, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(link.SocketLink, "send", recording)
        assert channel.all_gather(rank).wait() == list(range(size))
        for step in range(1, size):
            channel.send(rank, (rank + step) % size).wait()
            assert channel.recv((rank - step) % size).wait() == (rank - step) % size
    return not any(channel.all_gather(any(by_link)).wait())


def assert_logs_come_back(channel):
    eventually(lambda: uses_only_logs(channel))
    # Callers have the new log too, and so write their own frames.
    descriptor = logs().sizes_writer.file.descriptor
    length = system.file_length(descriptor)
    channel.barrier().wait()
    assert system.file_length(descriptor) > length


@contextlib.contextmanager
def logs_are_full(writer=None):
    """The kernel writes only the start of the next frame, as when memory runs out."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    length = system.file_length((writer or logs().sizes_writer).file.descriptor)
    resource.setrlimit(resource.RLIMIT_FSIZE, (length + 20, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@on_ranks(2, 3, fresh=True, machines="0")
def test_logs_are_offered_again_after_a_shortage(rank, size):
    """Rank 1 can link to its peers, but can neither make a log nor receive one."""
    channel, create, receive = Channel(timeout=20), log.LogWriter.__init__, system.receive_local

    def when_short(function):
        def call(*args):
            with lock, no_free_descriptors():
                return function(*args)

        return call

    lock = threading.Lock()
    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            patch.setattr(log.LogWriter, "__init__", when_short(create))
            patch.setattr(system, "receive_local", when_short(receive))
        for _ in range(3):
            assert not uses_only_logs(channel)
            time.sleep(0.1)
    assert_logs_come_back(channel)


@on_ranks(3, fresh=True, machines="0")
def test_a_log_that_cannot_be_written_loses_no_peer(rank, size):
    channel = Channel(timeout=20)
    eventually(lambda: uses_only_logs(channel))
    for _ in range(2):
        with logs_are_full() if rank == 1 else contextlib.nullcontext():
            gathers = [channel.all_gather(number) for number in range(5)]
            sends = [channel.send(bytes([n]) * 20_000, (rank + 1) % size) for n in range(5)]
            assert [future.wait() for future in gathers] == [[n] * size for n in range(5)]
            assert [channel.recv((rank - 1) % size).wait()[0] for _ in sends] == list(range(5))
            assert not uses_only_logs(channel)
        assert_logs_come_back(channel)


@on_ranks(2, fresh=True, machines="0")
def test_a_log_that_could_not_be_read_is_read_with_no_further_wakeup(rank, size):
    """Nobody looks for the message, so only the I/O thread can find it."""
    channel, read, has_failed = Channel(timeout=5), log.LogReader.read_to_end, threading.Event()

    def fail_once(reader):
        if reader is not logs().message_readers[0] or has_failed.is_set():
            return read(reader)
        has_failed.set()
        raise MemoryError

    eventually(lambda: uses_only_logs(channel))
    dist.barrier()
    if rank == 1:
        log.LogReader.read_to_end = fail_once
    dist.barrier()
    if rank == 0:
        channel.send("the only one", 1).wait()
    else:
        has_failed.wait()
        wait_for_io_thread()
        assert torch.futures.wait_all([channel.recv(0)]) == ["the only one"]
    dist.barrier()


@on_ranks(3, fresh=True, machines="001")
def test_a_leader_whose_log_fails_still_relays(rank, size):
    channel = Channel(timeout=20)
    channel.barrier().wait()
    eventually(lambda: rank == 2 or logs().sizes_readers)
    channel.barrier().wait()
    with logs_are_full() if rank == 0 else contextlib.nullcontext():
        assert [channel.all_gather(rank).wait() for _ in range(3)] == [[0, 1, 2]] * 3


@on_ranks(3, fresh=True, machines="0")
def test_calls_keep_their_order_while_logs_fail_at_random(rank, size):
    channel, chance = Channel(timeout=20), random.Random(rank)
    backoff.RETRY_AFTER = 0.001
    eventually(lambda: uses_only_logs(channel))
    log.FREE_BYTES = 4096  # Readers then often answer about a log that has been given up.

    def append(descriptor, data, failures, real=system.append):
        if chance.random() < 0.05:
            failures.append(0)
            data = data[: chance.randrange(len(data))]
        real(descriptor, data, failures)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(system, "append", append)
        for first in range(0, 600, 3):
            numbers = range(first, first + 3)
            gathers = [channel.all_gather((number, bytes(1500))) for number in numbers]
            for number in numbers:
                channel.send((number, bytes(1500)), (rank + 1) % size)
            assert [channel.recv((rank - 1) % size).wait()[0] for _ in numbers] == list(numbers)
            assert [f.wait() for f in gathers] == [[(n, bytes(1500))] * size for n in numbers]
    assert_logs_come_back(channel)


@on_ranks(2, fresh=True, machines="0")
def test_a_caller_that_is_paused_while_its_log_is_replaced(rank, size):
    """The peer refuses the new log for now, so a frame that went only there would never come."""
    channel, other, barriers = Channel(timeout=10), Channel(name="other", timeout=10), []
    backoff.RETRY_AFTER = 0.001

    def refuse(*_):
        raise OSError("this process is out of descriptors")

    def replace_log():
        old = logs().sizes_writer
        with pytest.MonkeyPatch.context() as patch:
            made, make = [], log.LogWriter.add_reader
            patch.setattr(log.LogWriter, "add_reader", lambda *a: made.append(None) or make(*a))
            with logs_are_full():
                barriers.append(other.barrier())
            eventually(lambda: made)
        assert logs().sizes_writer is old

    for number, at_line in each_line(rank, replace_log):
        eventually(lambda: uses_only_logs(channel))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(polling.Polling, "watch", refuse)
            channel.barrier().wait()
            with at_line:
                gathering = channel.all_gather(number)
            assert gathering.wait() == [number] * size, at_line.where
            (barriers.pop() if barriers else other.barrier()).wait()
            channel.barrier().wait()


@pytest.mark.parametrize("is_outer_cut", [False, True])
@on_ranks(1, fresh=True)
def test_a_frame_behind_one_that_is_cut_short_does_not_count_as_written(rank, size, is_outer_cut):
    """A second thread writes at each line of the first one's write, and one of the two fails."""

    def append(number, is_cut):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limits[1], limits[1]))
        with logs_are_full(writer) if is_cut else contextlib.nullcontext():
            if writer.append(frames.Envelope(0, 0, number, 0, frames.Kind.INLINE, 1, b"x")):
                written.add(number)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    for _, at_line in each_line(rank, lambda: append(1, not is_outer_cut)):
        writer, written, read = log.LogWriter(), set(), {}
        with at_line:
            append(0, is_outer_cut)
        log.LogReader(
            0, writer.file, 0, size, lambda _, f, read=read: read.setdefault(f.number)
        ).read()
        assert written <= read.keys(), at_line.where
