"""max_buffered, for a channel's messages and for a collector's items."""

import contextlib
import gc
import os
import resource
import threading

import psutil
import pytest
import torch
import torch.distributed as dist

from asyncobj import Channel, DeadlineError, recv_object_list, send_object_list
from tests.support.memory import python_bytes
from tests.support.private import channels_with_limits
from tests.support.processes import run_processes
from tests.support.ranks import eventually, on_ranks, post, until

MIB = 2**20
both_sizes = pytest.mark.parametrize("nbytes", [1000, 600_000])


@contextlib.contextmanager
def memory_cap(nbytes):
    """Let this process's heap grow by `nbytes`. Shared files escape that, so check them too."""
    before, limits = psutil.Process().memory_info(), resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (before.data + nbytes, limits[1]))
    try:
        yield lambda: psutil.Process().memory_info().rss - before.rss <= nbytes
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def item(number, nbytes):
    return number, bytes([number % 251 + 1]) * nbytes


def produce(send, count, nbytes):
    """Wait for each send, and tell the receiver how many had gone when one first stayed pending."""
    has_stalled = False
    for number in range(count):
        sent, done = send(item(number, nbytes)), threading.Event()
        if not has_stalled and not sent.done():
            sent.add_done_callback(lambda _, done=done: done.set())
            if has_stalled := not done.wait(0.2):
                post("gone", number)
        sent.wait()
    if not has_stalled:
        post("gone", count)


@pytest.mark.parametrize("through", ["channel", "collector"])
@pytest.mark.parametrize(
    ("nbytes", "producer"),
    [
        pytest.param(2 * MIB, 1, marks=pytest.mark.slow),
        pytest.param(2 * MIB, 2, marks=pytest.mark.slow),
        pytest.param(32_000, 1, marks=pytest.mark.slow),
        pytest.param(32_000, 2, marks=pytest.mark.slow),
    ],
)
@on_ranks(3, fresh=True)
def test_a_producer_ten_times_over_the_bound(rank, size, through, nbytes, producer):
    bound = 16 * MIB
    channel, count = Channel(max_buffered=bound), 10 * bound // nbytes
    collector = Channel().collector(max_buffered=bound)
    # Connecting starts threads, whose stacks would count towards the cap.
    channel.all_to_all([bytes(MIB)] * size).wait()
    if rank == producer:
        send = collector.put if through == "collector" else lambda obj: channel.send(obj, 0)
        produce(send, count, nbytes)
    elif rank == 0:
        with memory_cap(4 * bound) as is_within_cap:
            assert int(until("gone")) * nbytes <= bound and is_within_cap()
            for number in range(count):
                received = next(collector) if through == "collector" else channel.recv_any().wait()
                assert received == (producer, item(number, nbytes))
            assert is_within_cap()
    collector.close().wait()
    channel.barrier().wait()


@pytest.mark.parametrize("through", ["channel", "unused channel", "collector"])
@both_sizes
@on_ranks(3)
def test_past_the_bound_a_send_stays_pending_and_nothing_is_lost(rank, size, through, nbytes):
    bound, count = 20 * nbytes, 200
    channel = Channel(name=through, max_buffered=bound)
    collector = Channel().collector(max_buffered=bound)
    (channel if through == "channel" else Channel()).barrier().wait()
    if rank == 2:
        send = collector.put if through == "collector" else lambda obj: channel.send(obj, 0)
        produce(send, count, nbytes)
    elif rank == 0:
        assert int(until("gone")) * nbytes <= bound
        for number in range(count):
            received = next(collector) if through == "collector" else channel.recv_any().wait()
            assert received == (2, item(number, nbytes))
    collector.close().wait()


def assert_bound_holds(rank, name):
    """Rank 0 has chosen 20,000 bytes for this name, and rank 1 has not."""
    for number in range(1100):
        Channel(name=f"another {number}")
    gc.collect()
    Channel().barrier().wait()
    if rank == 1:
        produce(lambda obj: Channel(name=name).send(obj, 0), 2000, 1000)
    else:
        # A sender that knows of no bound has this much credit at first.
        assert int(until("gone")) * 1000 <= MIB + 20_000
        for number in range(2000):
            assert Channel(name=name).recv(1).wait() == item(number, 1000)


@on_ranks(2)
def test_a_bound_outlives_its_channel_however_many_names_follow(rank, size):
    if rank == 0:
        Channel(name="dropped", max_buffered=10**8)
        Channel(name="dropped", max_buffered=20_000)
    assert_bound_holds(rank, "dropped")


def chooses_a_bound_before_there_is_a_group(rank, size, folder):
    os.environ["WORLD_SIZE"] = str(size)
    if rank == 0:
        Channel(name="early", max_buffered=20_000)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    assert_bound_holds(rank, "early")


def test_a_bound_that_was_chosen_before_init_process_group_needs_no_call(tmp_path):
    assert run_processes(2, chooses_a_bound_before_there_is_a_group, tmp_path) == [0, 0]


@on_ranks(1)
def test_the_bounds_of_services_end_with_them(rank, size):
    channel = Channel(max_buffered=10**6)

    def use_services():
        with channel.collector(max_buffered=1000) as collector, channel.latest() as latest:
            collector.put(latest.publish("weights")).wait()
        assert list(collector) == [(0, 1)]
        assert list(channel.imap(abs, [-1])) == [(0, 1)]
        assert channel.map(abs, [-1]).wait() == [1]

    for _ in range(3):
        use_services()

    def only_the_channels_own_is_left():
        gc.collect()
        return channels_with_limits() == 1

    eventually(only_the_channels_own_is_left)


@both_sizes
@on_ranks(3)
def test_a_posted_receive_gets_through_whatever_is_waiting(rank, size, nbytes):
    channel = Channel(name="crowded", max_buffered=4 * nbytes)
    channel.barrier().wait()
    if rank:
        sent = [channel.send(item(number, nbytes), 0) for number in range(40)]
        channel.send(item(rank, nbytes), 0, tag=1).wait()
        assert sum(future.done() for future in sent) <= 4
        channel.barrier().wait()
        sent[-1].wait()
        return
    for peer in (2, 1):
        assert channel.recv(peer, tag=1).wait() == item(peer, nbytes)
    channel.barrier().wait()
    for peer in (2, 1):
        assert all(channel.recv(peer).wait() == item(number, nbytes) for number in range(40))


@both_sizes
@on_ranks(3)
def test_an_item_larger_than_the_bound_gets_through(rank, size, nbytes):
    channel = Channel(name="narrow", max_buffered=100)
    sent = channel.send(item(rank, nbytes), (rank + 1) % size)
    assert channel.recv((rank - 1) % size).wait() == item((rank - 1) % size, nbytes)
    sent.wait()
    with channel.collector(max_buffered=100) as collector:
        if rank == 1:
            until("closed 0"), until("closed 2")
            collector.put(item(1, nbytes)).wait()
    post(f"closed {rank}")
    channel.barrier().wait()
    assert list(collector) == ([] if rank else [(1, item(1, nbytes))])


@both_sizes
@on_ranks(3)
def test_a_collector_has_no_bound_unless_it_is_given_one(rank, size, nbytes):
    with Channel(name="narrow", max_buffered=100).collector() as collector:
        for number in range(20):
            collector.put(item(number, nbytes)).wait()
    Channel().barrier().wait()
    assert len(list(collector)) == (0 if rank else 60)


@on_ranks(3)
def test_a_send_that_times_out_for_want_of_room_still_arrives(rank, size):
    channel = Channel(name="narrow", max_buffered=100)
    channel.barrier().wait()
    if rank == 1:
        channel.send(item(0, 1000), 0).wait()
        with pytest.raises(DeadlineError, match="rank 0"):
            channel.send(item(1, 1000), 0, timeout=0.05).wait()
    channel.barrier().wait()
    if rank == 0:
        assert [channel.recv(1).wait() for _ in range(2)] == [item(0, 1000), item(1, 1000)]


@pytest.mark.parametrize("bound", [-1, "1 MiB"])
def test_a_wrong_bound_is_refused(bound):
    with pytest.raises((TypeError, ValueError), match="max_buffered"):
        Channel(max_buffered=bound)
    with pytest.raises((TypeError, ValueError), match="max_buffered"):
        Channel().collector(max_buffered=bound)


@on_ranks(2, machines="0")
def test_blocking_sends_through_shared_memory_keep_to_the_bound(rank, size):
    """Each collective makes the receiver look into the shared memory, and so empty it."""
    bound, nbytes, count = 200_000, 10_000, 100
    channel, has_stalled = Channel(max_buffered=bound), False
    channel.barrier().wait()
    for number in range(count):
        if rank == 1:
            try:
                send_object_list([item(number, nbytes)], 0, channel, timeout=0.5)
            except DeadlineError:
                has_stalled = True
        if any(channel.all_gather(has_stalled).wait()):
            break
    assert number * nbytes <= bound + nbytes
    if rank == 0:
        for expected in range(number + 1):
            recv_object_list(out := [None], 1, channel)
            assert out == [item(expected, nbytes)]
    channel.barrier().wait()


@on_ranks(2, machines="0")
def test_an_offer_that_is_not_taken_costs_its_receiver_under_a_kilobyte(rank, size):
    channel, count = Channel(name="narrow", max_buffered=100), 1000
    with python_bytes() as held:
        channel.barrier().wait()
        before = held()
        dist.barrier()
        if rank == 1:
            sent = [channel.send(item(number, 5000), 0) for number in range(count)]
            channel.send(None, 0, tag=1).wait()
            return torch.futures.wait_all(sent)
        channel.recv(1, tag=1).wait()
        assert held() - before < 1000 * count
        assert all(channel.recv(1).wait() == item(number, 5000) for number in range(count))
        eventually(lambda: held() - before < 250 * count)
