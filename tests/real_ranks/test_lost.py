"""Channel.lost."""

import sys
import threading
import time

import pytest
import torch.distributed as dist

import asyncobj
from asyncobj import Channel, PeerLostError
from tests.support.ranks import die, eventually, on_ranks, post, until


def meet_by_the_store(name, rank, ranks):
    post(f"{name} {rank}")
    for other in ranks:
        until(f"{name} {other}")


@on_ranks(3, fresh=True)
def test_it_is_empty_where_nothing_can_be_known_and_asking_connects_nothing(rank, size):
    pair, threads = dist.new_group([0, 1]), threading.active_count()
    assert Channel().lost == Channel(pair).lost == Channel(transport="group").lost == ()
    assert threading.active_count() == threads
    for channel in (Channel(transport="group"), Channel()):
        channel.barrier().wait()
        assert channel.lost == ()
    meet_by_the_store("done", rank, range(size))


@pytest.mark.parametrize("has_sent", [True, False])
@on_ranks(3, fresh=True)
def test_a_learner_that_only_receives_from_any_rank_learns_of_a_dead_actor(rank, size, has_sent):
    channel = Channel()
    meet_by_the_store("begun", rank, range(size))
    if rank == 1 or (rank == 2 and has_sent):
        channel.send("a rollout", 0).wait()
    if rank == 2:
        die()
    if rank == 0:
        senders = {channel.recv_any().wait()[0] for _ in range(1 + has_sent)}
        assert senders == ({1, 2} if has_sent else {1})
        eventually(lambda: channel.lost)
        assert channel.lost == (2,)
    meet_by_the_store("done", rank, [0, 1])


@on_ranks(3, fresh=True)
def test_a_learner_whose_messages_are_always_waiting_learns_of_it_too(rank, size):
    channel = Channel()
    meet_by_the_store("begun", rank, range(size))
    if rank == 2:
        die()
    if rank == 0:
        channel.send("the settings", 1).wait()
        until("sent")
        assert [channel.recv_any().wait() for _ in range(3)] == [(1, 0), (1, 1), (1, 2)]
        eventually(lambda: channel.lost == (2,))
    else:
        channel.recv(0).wait()
        for number in range(3):
            channel.send(number, 0).wait()
        post("sent")
    meet_by_the_store("done", rank, [0, 1])


@on_ranks(4, fresh=True, hosts_store=False)
def test_each_channel_has_its_own_numbers_after_a_shrink(rank, size):
    old = Channel()
    old.barrier().wait()
    meet_by_the_store("first", rank, range(size))
    if rank == 0:
        die()
    with pytest.raises(PeerLostError):
        old.barrier().wait()
    assert old.lost == Channel(name="other").lost == Channel(transport="group").lost == (0,)
    new = old.shrink().wait()
    new.barrier().wait()
    assert (old.lost, new.lost) == ((0,), ())
    meet_by_the_store("second", rank, [1, 2, 3])
    if rank == 3:
        die()
    eventually(lambda: new.lost)
    assert new.lost == (2,) and new.members[2] == 3
    meet_by_the_store("done", rank, [1, 2])


@on_ranks(3)
def test_members_that_close_a_shrunk_channel_sooner_are_not_lost(rank, size):
    old = Channel(timeout=20).shrink().wait()
    for last in range(size):
        old.barrier().wait()
        if rank == last:  # The others then read the store rarely, and learn the outcome later.
            time.sleep(0.1)
        new = old.shrink().wait()
        assert old.lost == ()
        assert not old.barrier().exception().ranks
        old = new


@on_ranks(3, fresh=True)
def test_a_rank_that_dies_during_a_second_shrink_stays_lost(rank, size):
    old = Channel(timeout=20).shrink().wait()
    old.barrier().wait()
    meet_by_the_store("first", rank, range(size))
    if rank == 2:
        with pytest.raises(PeerLostError, match="has called shrink"):
            old.recv(rank).wait()
        die()
    new = old.shrink().wait()
    eventually(lambda: old.stacks([rank]).exception())  # Its connections have closed.
    assert (old.lost, new.lost) == ((2,), ())
    meet_by_the_store("done", rank, [0, 1])


@on_ranks(2)
def test_a_rank_that_has_closed_is_lost_until_this_one_closes_too(rank, size):
    channel = Channel()
    channel.barrier().wait()
    if rank == 0:
        eventually(lambda: channel.lost == (1,))
    asyncobj.close()
    assert channel.lost == ()
    channel.barrier().wait()


@on_ranks(6, fresh=True)
def test_other_threads_see_it_only_grow_while_ranks_die(rank, size):
    channel, histories = Channel(), [[()], [()]]
    channel.barrier().wait()
    meet_by_the_store("begun", rank, range(size))
    if rank:
        until("reading")
        die()

    def read(history):
        while len(history[-1]) < size - 1:
            lost = channel.lost
            if lost != history[-1]:
                history.append(lost)

    sys.setswitchinterval(1e-5)
    readers = [threading.Thread(target=read, args=(history,)) for history in histories]
    for reader in readers:
        reader.start()
    post("reading")
    for reader, history in zip(readers, histories, strict=True):
        reader.join()
        assert history[-1] == (1, 2, 3, 4, 5)
        assert all(set(history[at]) < set(history[at + 1]) for at in range(len(history) - 1))


@on_ranks(4, fresh=True)
def test_a_channel_that_is_shrunk_again_names_no_survivor(rank, size):
    """Each survivor closes that channel's connections as soon as it has the result."""
    survivors, channel = [0, 1, 2], Channel().shrink().wait()
    channel.barrier().wait()
    meet_by_the_store("first", rank, range(size))
    if rank == 3:
        die()
    eventually(lambda: channel.lost)
    meet_by_the_store("known", rank, survivors)
    if rank == 2:
        time.sleep(1)  # By now the others ask the store seldom, so this rank has the result first.
    shrinking, seen = channel.shrink(), set()
    while not shrinking.done():
        seen.add(channel.lost)
        time.sleep(0.001)
    shrinking.wait().barrier().wait()
    eventually(lambda: channel.stacks().exception())  # This fails once the connections are closed.
    assert {*seen, channel.lost} == {(3,)}
    meet_by_the_store("done", rank, survivors)
