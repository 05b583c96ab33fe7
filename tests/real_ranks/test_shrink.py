"""Channel.shrink."""

import contextlib
import os
import random
import signal
import threading
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import AsyncObjError, Channel, DeadlineError, PeerLostError
from tests.support.memory import python_bytes
from tests.support.objects import assert_same
from tests.support.private import ignore, mail_bytes
from tests.support.ranks import die, eventually, on_ranks, post, until


def die_after_barrier(channel, rank, victims):
    channel.barrier().wait()
    post(f"past {len(channel.members)} {rank}")
    if rank in victims:
        for member in channel.members:
            until(f"past {len(channel.members)} {member}")
        die()


@on_ranks(5, fresh=True, machines="001", hosts_store=False)
def test_every_operation_works_after_each_of_two_shrinks(rank, size):
    channel = Channel(name="training", map_location="cpu", max_bytes=2**24)
    for victim, members in [(0, [1, 2, 3, 4]), (3, [1, 2, 4])]:
        die_after_barrier(channel, rank, [victim])
        with pytest.raises(PeerLostError, match="shrink"):
            channel.all_gather(rank).wait()
        old, channel = channel, channel.shrink().wait()
        assert channel.members == members == old.shrink().wait().members
        assert (channel.rank, channel.size) == (members.index(rank), len(members))
        with pytest.raises(PeerLostError, match="has called shrink"):
            old.send(1, old.rank).wait()
        large = [torch.full((200_000,), member) for member in members]
        assert_same(channel.all_gather(large[channel.rank]).wait(), large)
        sent = channel.send(large, (channel.rank + 1) % channel.size)
        assert_same(channel.recv_any().wait()[1], large), sent.wait()
        assert channel.map(abs, range(50), None).wait() == list(range(50))
        asyncobj.broadcast_object_list(out := [rank], src=4, group=channel)
        assert out == [4] and all(channel.stacks().wait().values())
        with pytest.raises(ValueError, match="max_bytes"):
            channel.all_gather(bytes(2**25)).wait()


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
@on_ranks(8, fresh=True, hosts_store=False)
def test_three_of_eight_die_at_random_moments(rank, size, seed):
    chosen = random.Random(seed)
    moments = {victim: chosen.random() * 0.3 for victim in [0, *chosen.sample(range(1, size), 2)]}
    channel, history = Channel(timeout=30), []
    channel.barrier().wait()
    if rank in moments:
        threading.Timer(moments[rank], die).start()
    while True:
        try:
            assert channel.all_reduce([rank]).wait() == channel.members
            if channel.size == 5:
                break
        except PeerLostError:
            channel = channel.shrink().wait()
            history.append(channel.members)
    assert channel.members == sorted(set(range(size)) - set(moments))
    assert channel.all_gather(history).wait() == [history] * 5


@on_ranks(4, fresh=True)
def test_a_pipeline_comes_too_and_other_names_go_on(rank, size):
    channel, other = Channel(), Channel(name="other")
    aside = other.recv(0) if rank == 3 else None
    collector = channel.collector(root=3)
    die_after_barrier(channel, rank, [1])
    with pytest.raises(PeerLostError) as caught:
        channel.recv(3 if rank == 0 else rank - 1).wait()
    assert caught.value.ranks == [1]
    assert channel.shrink().wait().members == [0, 2, 3] and channel.pending() == []
    with pytest.raises(PeerLostError):
        collector.put(1).wait()
    for _ in range(2 * (rank == 3)):  # One error is for the lost rank, and one for the channel.
        with contextlib.suppress(PeerLostError):
            list(collector)
    assert list(collector) == []
    if rank == 0:
        other.send("still works", 3).wait()
    assert rank != 3 or aside.wait() == "still works"
    post(f"done {rank}")
    for member in (0, 2, 3):
        until(f"done {member}")


@on_ranks(2, fresh=True)
def test_revoked_calls_are_let_go_and_a_rank_that_only_publishes_comes_too(rank, size):
    channel = Channel()
    weights = channel.latest()
    channel.barrier().wait()
    if rank == 0:
        futures = [channel.send(torch.ones(10**6), 1), channel.all_gather(torch.ones(10**6))]
        post("sent")
        with pytest.raises(PeerLostError, match="rank 1 has called shrink"):
            while True:
                weights.publish(None)
        for future in futures:
            with pytest.raises(PeerLostError):
                future.wait()
    until("sent")
    survivors = channel.shrink().wait()
    eventually(lambda: channel.pending() == [])
    if rank == 0:  # Rank 1 has made no call on the new channel.
        assert "MainThread" in survivors.stacks([1]).wait()[1]
        post("asked")
    until("asked")
    dist.barrier()


@pytest.mark.parametrize("has_opened", [False, True])
@on_ranks(3, fresh=True, hosts_store=False)
def test_a_rank_that_wakes_after_it_was_left_out(rank, size, has_opened):
    channel = Channel()
    if has_opened:
        channel.barrier().wait()
    if rank == 1:
        post("pid", os.getpid())
        os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(PeerLostError, match="left rank 1 out"):
            channel.shrink().wait()
        return post("told")
    sleeper = psutil.Process(int(until("pid")))
    eventually(lambda: sleeper.status() == psutil.STATUS_STOPPED)
    with pytest.raises(DeadlineError):
        channel.barrier(timeout=0.2).wait()
    Channel(name="aside").send(None, 2 - rank), Channel(name="aside").recv(2 - rank).wait()
    survivors = channel.shrink(timeout=0.5).wait()
    assert survivors.all_gather(rank).wait() == survivors.members == [0, 2]
    sleeper.resume()
    until("told")


@on_ranks(3, fresh=True, hosts_store=False)
def test_a_minority_does_not_go_on_alone(rank, size):
    channel = Channel()
    channel.barrier().wait()
    post(f"past {rank}")
    if rank == 0:
        until("past 1"), until("past 2")
        with pytest.raises(DeadlineError, match=r"(?s)call it again.*in until") as caught:
            channel.shrink(timeout=0.3).wait()
        assert caught.value.ranks == [1, 2]
        post("timed out")
    until("timed out")
    assert channel.shrink().wait().all_gather(rank).wait() == [0, 1, 2]


@on_ranks(3, fresh=True, hosts_store=False)
def test_a_member_that_dies_meanwhile_shows_in_the_next_call(rank, size):
    channel = Channel().shrink().wait()
    post(f"shrunk {rank}")
    if rank == 0:
        until("shrunk 1"), until("shrunk 2")
        die()
    with pytest.raises(PeerLostError):
        channel.barrier(timeout=20).wait()
    assert channel.shrink().wait().all_gather(rank).wait() == [1, 2]


@on_ranks(3, fresh=True, hosts_store=False)
def test_a_shrink_from_before_close_does_not_count(rank, size):
    if rank == 2:
        until("left out")
    else:
        Channel().send(None, 1 - rank), Channel().recv(1 - rank).wait()
        assert Channel().shrink(timeout=0.3).wait().all_gather(rank).wait() == [0, 1]
        asyncobj.close()
        post("left out")
    dist.barrier()
    Channel().barrier().wait()
    dist.barrier()
    assert Channel().shrink().wait().all_gather(rank).wait() == [0, 1, 2]


@on_ranks(4, fresh=True, hosts_store=False)
def test_members_are_numbered_within_a_subgroup(rank, size):
    group = dist.new_group([1, 2, 3])
    if rank == 0:
        assert Channel(group).members == []
        return
    channel = Channel(group)
    assert channel.members == [0, 1, 2]
    die_after_barrier(channel, channel.rank, [0])
    survivors = channel.shrink().wait()
    assert survivors.members == [1, 2]
    asyncobj.broadcast_object_list(out := [rank], src=3, group=survivors)
    assert out == [3]
    asyncobj.close(group)
    eventually(lambda: "asyncobj-io" not in {thread.name for thread in threading.enumerate()})


@on_ranks(3, fresh=True)
def test_without_the_store_every_rank_gets_an_error(rank, size):
    channel = Channel()
    channel.barrier().wait()
    channel.send(None, 0).wait()
    if rank == 0:
        [channel.recv(peer).wait() for peer in range(size)]
        die()
    with pytest.raises(PeerLostError):
        channel.recv(0).wait()
    with pytest.raises(AsyncObjError, match="needs the group's store"):
        channel.shrink(timeout=3600).wait()


@pytest.mark.parametrize("way", ["send", "collector that is not open here", "broadcast"])
@on_ranks(2, machines="0")
def test_what_the_old_channel_had_not_received_is_freed(rank, size, way):
    channel, other = Channel(timeout=20), Channel(name="other", timeout=20)
    with python_bytes() as held:
        other.barrier().wait()  # Nothing is sent until rank 0 is counting.
        if rank == 1:
            if way == "send":
                send = partial(channel.send, peer=0)
            elif way == "broadcast":
                send = partial(channel.broadcast, root=1)
            else:
                send = channel.collector().put
            for _ in range(100):
                ignore(send(bytes(10**5)))
            other.send("kept", 0).wait()
        else:
            eventually(lambda: held() > 10**7)
        other.barrier().wait()
        survivors = channel.shrink().wait()
        if rank == 0:
            eventually(lambda: held() < 10**6 and mail_bytes() < 1000)
            assert other.recv(1).wait() == "kept"
    survivors.barrier().wait()


@on_ranks(3, machines="001")
def test_shrinking_again_and_again_takes_no_more_descriptors(rank, size):
    def use(channel):
        assert channel.all_gather(rank).wait() == [0, 1, 2]
        for peer in range(size):
            channel.send(rank, peer)
        assert [channel.recv(peer).wait() for peer in range(size)] == [0, 1, 2]
        dist.barrier()

    channels, process = [Channel(timeout=20)], psutil.Process()
    for number in range(8):
        use(channels[-1])
        if number == 1:
            before = process.num_fds()
        channels.append(channels[-1].shrink().wait())
    use(channels[-1])
    # Rank 0 has the store's ends of the others' connections too.
    eventually(lambda: process.num_fds() <= before + 3)
    assert Channel(name="other").all_gather(rank).wait() == [0, 1, 2]

    old = channels[1]
    for future in (old.barrier(), old.recv(0), old.stacks(), old.latest().get()):
        assert isinstance(future.exception(20), PeerLostError)
    with pytest.raises(PeerLostError):
        next(old.collector(root=rank))
    with pytest.raises(PeerLostError):
        old.map(abs, [1]).wait()
    use(channels[-2].shrink().wait())
    assert old.pending() == []


@pytest.mark.parametrize("has_links", [False, True])
@on_ranks(3, fresh=True, hosts_store=False)
def test_a_rank_that_is_left_out_of_a_second_shrink_is_told(rank, size, has_links):
    channel = Channel(timeout=30).shrink().wait()
    if has_links:
        channel.barrier().wait()
    if rank == 1:
        waiting = channel.recv(1)
        post("pid", os.getpid())
        os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(PeerLostError, match="has called shrink"):
            waiting.wait()
        with pytest.raises(PeerLostError, match="left rank 1 out"):
            channel.shrink().wait()
        return post("told")
    sleeper = psutil.Process(int(until("pid")))
    eventually(lambda: sleeper.status() == psutil.STATUS_STOPPED)
    Channel(name="aside").send(None, 2 - rank), Channel(name="aside").recv(2 - rank).wait()
    survivors = channel.shrink(timeout=0.5).wait()
    assert survivors.all_gather(rank).wait() == [0, 2]
    sleeper.resume()
    until("told")
    eventually(lambda: isinstance(channel.stacks([0]).exception(), PeerLostError))
    assert survivors.all_gather(rank).wait() == [0, 2]
