"""Receives from any rank, messages to oneself, and as_completed."""

import asyncio
import concurrent.futures
import threading

import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel, DeadlineError, PeerLostError, RemoteError, aio, as_completed
from tests.support.objects import assert_same, sample
from tests.support.ranks import die, on_ranks, post, until

both_sizes = pytest.mark.parametrize("nbytes", [10, 3_000_000])


@both_sizes
@on_ranks(3)
def test_each_senders_messages_come_in_order(rank, size, nbytes):
    channel = Channel()
    sent = [channel.send((rank, n, bytes(nbytes * (n % 2))), 0, tag=4) for n in range(10)]
    if rank == 0:
        received = torch.futures.wait_all([channel.recv_any(4) for _ in range(30)])
        for sender in range(size):
            theirs = [message for source, message in received if source == sender]
            assert theirs == [(sender, n, bytes(nbytes * (n % 2))) for n in range(10)]
    torch.futures.wait_all(sent)


@on_ranks(3)
def test_the_message_that_arrived_first_is_taken_first(rank, size):
    channel, order = Channel(), [2, 1, 1, 0, 2, 1]
    for turn, sender in enumerate(order):
        if rank == sender:
            channel.send(turn, 0)
            channel.send("behind it", 0, tag=1)
        if rank == 0:
            channel.recv(sender, tag=1).wait()
        channel.barrier().wait()
    if rank == 0:
        assert [channel.recv_any().wait() for _ in order] == [(s, n) for n, s in enumerate(order)]


@both_sizes
@on_ranks(3)
def test_receives_of_both_kinds_match_in_the_order_posted(rank, size, nbytes):
    channel = Channel()
    if rank == 0:
        posted = [channel.recv(2), channel.recv_any(), channel.recv(1), channel.recv_any()]
        post("posted")
        messages = [(n, bytes(nbytes)) for n in range(3)]
        assert torch.futures.wait_all(posted[1:]) == [
            (1, messages[0]),
            messages[1],
            (1, messages[2]),
        ]
        post("matched")
        assert posted[0].wait() == "last"
    elif rank == 1:
        until("posted")
        torch.futures.wait_all([channel.send((n, bytes(nbytes)), 0) for n in range(3)])
    else:
        until("matched")
        channel.send("last", 0).wait()


@on_ranks(3)
def test_recv_any_gives_the_groups_rank_and_recv_object_list_the_global_one(rank, size):
    group = dist.new_group([1, 2])
    if rank == 2:
        for word in ("blocking", "async"):
            asyncobj.send_object_list([word, 2], dst=1, group=group)
        Channel(group).send("plain", 0).wait()
    elif rank == 1:
        out = [None] * 2
        assert (asyncobj.recv_object_list(out, group=group), out) == (2, ["blocking", 2])
        future = asyncobj.recv_object_list(out, src=None, group=group, async_op=True)
        assert (future.wait(), out) == (2, ["async", 2])
        assert Channel(group).recv_any().wait() == (1, "plain")
    Channel().barrier().wait()
    if rank:
        asyncobj.close(group)


@on_ranks(3)
async def test_a_deadline_a_cancellation_or_a_bad_message_loses_nothing(rank, size):
    channel = Channel()
    if rank == 0:
        with pytest.raises(DeadlineError):
            await channel.recv_any(timeout=0)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(channel.recv_any(), 0.01)
    await channel.barrier()
    if rank == 2:
        with pytest.raises(TypeError, match="pickle"):
            await channel.send(threading.Lock(), 0)
        await channel.send("good", 0)
    elif rank == 0:
        with pytest.raises(RemoteError) as caught:
            await channel.recv_any()
        assert caught.value.ranks == [2] and await channel.recv_any() == (2, "good")


@on_ranks(3, fresh=True)
def test_it_fails_only_when_all_others_are_lost_and_nothing_is_left(rank, size):
    channel = Channel()
    if rank:
        channel.recv(0).wait()
        for n in range(2 * (rank - 1)):
            channel.send(n, 0).wait()
        die()
    first = channel.recv_any()
    for peer in (1, 2):
        assert not first.done()
        channel.send("go", peer)
        with pytest.raises(PeerLostError):
            channel.recv(peer, tag=1).wait()
    assert [first.wait(), channel.recv_any().wait()] == [(2, 0), (2, 1)]
    with pytest.raises(PeerLostError) as caught:
        channel.recv_any().wait()
    assert caught.value.ranks == [1, 2]


@both_sizes
@on_ranks(1, 3)
def test_a_rank_sends_itself_a_copy(rank, size, nbytes):
    channel, mine = Channel(), torch.ones(nbytes)
    channel.send(mine, rank).wait()
    mine.zero_()
    assert channel.recv(rank).wait().sum() == nbytes
    received = channel.recv_any()
    channel.send(sample(rank, nbytes), rank)
    assert_same(received.wait(), (rank, sample(rank, nbytes)))
    asyncobj.send_object_list([bytes(nbytes)], dst=rank)
    assert (asyncobj.recv_object_list(out := [None], src=rank), out) == (rank, [bytes(nbytes)])


@on_ranks(3)
def test_the_group_transport_refuses_any_source_and_oneself(rank, size):
    channel = Channel(transport="group")
    for call, text in [
        (channel.recv_any, "any-source"),
        (lambda: asyncobj.recv_object_list([None], group=channel), "any-source"),
        (lambda: channel.send(1, rank), "its own peer"),
        (lambda: channel.recv(rank), "its own peer"),
    ]:
        with pytest.raises(ValueError, match=f'transport="group".*{text}'):
            call()
    assert channel.all_gather(rank).wait() == [0, 1, 2]


@on_ranks(3)
def test_as_completed_follows_the_order_of_completion(rank, size):
    channel = Channel()
    work = dist.all_reduce(torch.ones(1), async_op=True)
    if rank:
        channel.send(channel.recv(0).wait(), 0).wait()
        return work.wait()
    backends, plain = work.get_future(), torch.futures.Future()
    replies = [channel.recv(1), channel.recv(2)]
    finished = as_completed([plain, *replies, backends])
    assert next(finished) is backends
    for peer in (2, 1):
        channel.send("echo", peer)
        assert next(finished) is replies[peer - 1] and replies[peer - 1].value() == "echo"
    plain.set_result(None)
    assert list(finished) == [plain]


@on_ranks(3)
async def test_asyncio_wait_takes_wrapped_receives(rank, size):
    channel = Channel()
    if rank == 0:
        replies = {aio.wrap(channel.recv(peer)) for peer in (1, 2)}
        for peer in (2, 1):
            channel.send(peer, peer)
            (done,), replies = await asyncio.wait(replies, return_when=asyncio.FIRST_COMPLETED)
            assert done.result() == peer
    else:
        await channel.send(await channel.recv(0), 0)


@pytest.mark.parametrize(
    ("make", "iterate"),
    [
        (concurrent.futures.Future, concurrent.futures.as_completed),
        (torch.futures.Future, as_completed),
    ],
)
def test_as_completed_behaves_as_the_standard_one(make, iterate):
    assert list(iterate([])) == []
    late, good, bad = make(), make(), make()
    good.set_result(1)
    bad.set_exception(KeyError())
    finished = iterate(iter([late, good, bad, good]), timeout=0)
    assert {next(finished), next(finished)} == {good, bad}
    with pytest.raises(concurrent.futures.TimeoutError, match=r"1 \(of 3\) futures unfinished"):
        next(finished)
    threading.Timer(0.01, late.set_result, [2]).start()
    assert list(iterate([late, good], timeout=60)) in ([good, late], [late, good])


def test_a_timeout_of_as_completed_leaves_a_receive_posted():
    channel = Channel(name="as_completed")
    received = channel.recv(0)
    with pytest.raises(concurrent.futures.TimeoutError):
        next(as_completed([received], 0.01))
    channel.send("late", 0)
    assert [future.value() for future in as_completed([received])] == ["late"]
    with pytest.raises(TypeError, match="torch futures, not NoneType"):
        as_completed([None])
