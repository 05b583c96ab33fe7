"""Channel.share and Channel.map."""

import asyncio
import itertools
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

from asyncobj import Channel, DeadlineError, MismatchError, PeerLostError, RemoteError
from tests.support.launch import run_program
from tests.support.ranks import die, eventually, on_ranks, post, until


class Watched:
    """A sequence that cannot travel, and that remembers which items were read."""

    def __init__(self, length):
        self.length, self.read, self.unpicklable = length, [], threading.Lock()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return f"item {index}"


def assert_dealt_once(mine, length):
    assert mine == sorted(mine)
    assert sorted(Channel().all_reduce(mine).wait()) == list(range(length))


def meet(rank, size, name="holding"):
    """Called from `fn`, this gives each rank an item before any can take a second."""
    post(f"{name} {rank}")
    for other in range(size):
        until(f"{name} {other}")


@pytest.mark.parametrize("length", [0, 1, 200])
@on_ranks(1, 3)
def test_each_index_goes_to_one_rank_which_alone_reads_it(rank, size, length):
    items = Watched(length)
    pairs = list(Channel().share(items))
    assert pairs == [(index, f"item {index}") for index in items.read]
    assert_dealt_once(items.read, length)


@pytest.mark.parametrize("fast", [0, 2])
@on_ranks(3)
def test_a_fast_rank_takes_all_that_the_busy_ones_leave(rank, size, fast):
    shared = Channel().share(range(50))
    mine = [next(shared)[0]]
    meet(rank, size)
    if rank != fast:
        until("finished")
    mine += [index for index, _ in shared]
    post("finished")
    assert len(mine) == (48 if rank == fast else 1)
    assert_dealt_once(mine, 50)


@on_ranks(3)
def test_each_takes_one_turn_among_other_calls(rank, size):
    channel = Channel()
    first, second = channel.share(range(20)), channel.share(range(30))
    between = channel.all_gather(rank)
    mapped = channel.map(str, range(10), root=None)
    after = channel.all_gather(-rank)
    assert_dealt_once([index for index, _ in second], 30)
    assert_dealt_once([index for index, _ in first], 20)
    assert (between.wait(), after.wait()) == ([0, 1, 2], [0, -1, -2])
    assert mapped.wait() == list("0123456789")


@pytest.mark.parametrize("taken", [0, 2])
@pytest.mark.parametrize("quitters", [[0], [1], [0, 1]])
@on_ranks(3)
def test_ranks_that_stop_early_leave_the_rest(rank, size, quitters, taken):
    limit = taken if rank in quitters else None
    mine = [index for index, _ in itertools.islice(Channel().share(range(100)), limit)]
    assert_dealt_once(mine, 100)


@on_ranks(3)
def test_every_rank_may_stop_early(rank, size):
    index, _ = next(Channel().share(range(100)))
    assert_dealt_once([index], size)


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [
        "break_and_exit",
        "exit_holding_the_iterator",
        "exit_without_waiting_for_map",
        "exit_while_the_items_are_being_read",
    ],
)
def test_a_rank_may_really_exit(program, tmp_path):
    codes, output = run_program(program, tmp_path, 60, module="tests.support.leavers")
    assert codes == [0, 0] and "Error" not in output and "exit is waiting" not in output, output


@on_ranks(3, fresh=True)
def test_rank_0_is_not_needed_once_its_iteration_has_ended(rank, size):
    shared = Channel().share(range(20))
    next(shared)
    Channel().barrier().wait()
    if rank == 1:
        assert len(list(shared)) == 17
        Channel().send("ended", 0).wait()
    if rank == 0:
        Channel().recv(1).wait()
        assert list(shared) == []
        die()
    with pytest.raises(PeerLostError):
        Channel().recv(0).wait()
    assert list(shared) == []


@pytest.mark.parametrize("victim", [0, 2])
@on_ranks(3, fresh=True)
def test_a_rank_lost_in_a_share(rank, size, victim):
    shared = Channel().share(range(10**9))
    next(shared)
    Channel().barrier().wait()
    Channel().send("holding", victim).wait()
    if rank == victim:
        for peer in range(size):
            Channel().recv(peer).wait()
        die()
    with pytest.raises(PeerLostError) as caught:
        for _ in shared:
            pass
    assert caught.value.ranks == [victim]


@pytest.mark.parametrize("call", ["share", "map"])
@on_ranks(3)
def test_lengths_that_differ_fail_on_all(rank, size, call):
    items = Watched(5 + (rank == 1))
    with pytest.raises(MismatchError, match=r"(?s)5.*6|6.*5") as caught:
        list(Channel().share(items)) if call == "share" else Channel().map(str, items).wait()
    assert caught.value.ranks == [1] and not items.read


@pytest.mark.parametrize("call", ["share", "map"])
@pytest.mark.parametrize("culprit", [0, 2])
@on_ranks(3)
def test_items_in_another_order_fail_on_all_before_any_runs(rank, size, call, culprit):
    names, ran = [f"{number}.jpg" for number in range(1000)], []
    items = sorted(names) if rank == culprit else names
    with pytest.raises(MismatchError, match=r"items differ.*Sort them, or use imap") as caught:
        if call == "share":
            ran += Channel().share(items)
        else:
            Channel().map(ran.append, items).wait()
    assert caught.value.ranks == [culprit] and not ran


@pytest.mark.parametrize("unread", [0, 1, 2])
@on_ranks(3)
def test_a_rank_whose_items_cannot_be_compared_hides_no_difference(rank, size, unread):
    items = Watched(3) if rank == unread else [rank] * 3
    with pytest.raises(MismatchError, match="items differ"):
        Channel().map(str, items).wait()


@on_ranks(3)
def test_equal_items_in_other_forms_agree(rank, size):
    names = [f"item {index}" for index in range(5)]
    records = [{"a": 1, "b": {0, 8}}, {"b": frozenset([8, 0]), "a": 1.0}, {"a": True, "b": {8, 0}}]
    for forms in (
        [range(500), tuple(map(float, range(500))), np.arange(500)],
        [[record] for record in records],
        [names, Watched(5), np.array(names)],
    ):
        mapped = Channel().map(lambda item: item, forms[rank], root=None).wait()
        assert mapped == list(forms[0])


@on_ranks(3)
def test_roots_that_differ_are_not_blamed_on_the_items(rank, size):
    with pytest.raises(MismatchError, match="Make the same calls"):
        Channel().map(str, range(5), root=rank).wait()


@pytest.mark.parametrize("call", ["share", "map"])
@pytest.mark.parametrize("culprit", [0, 1])
@on_ranks(3)
def test_wrong_arguments_on_one_rank_cost_one_turn(rank, size, call, culprit):
    items = iter("abc") if rank == culprit else "abc"
    with pytest.raises(TypeError if rank == culprit else RemoteError, match="must have a length"):
        list(Channel().share(items)) if call == "share" else Channel().map(str, items).wait()
    assert Channel().all_gather(rank).wait() == [0, 1, 2]


@on_ranks(3)
async def test_async_for_loses_no_index_to_a_cancellation(rank, size):
    if rank == 0:
        until("cancelled 1"), until("cancelled 2")
    shared, mine = Channel().share(range(150)), []
    for turns in itertools.cycle([1, 2, 3, 8]):
        asking = asyncio.ensure_future(anext(shared, None))
        for _ in range(turns):
            await asyncio.sleep(0)
        was_cancelled = asking.cancel()
        await asyncio.wait([asking])
        post(f"cancelled {rank}")
        if not was_cancelled or not asking.cancelled():
            mine += [asking.result()[0]] if asking.result() else []
            if len(mine) > 20 or not asking.result():
                break
    mine += [index async for index, _ in shared]
    assert_dealt_once(mine, 150)


@on_ranks(3)
async def test_a_cancelled_task_leaves_the_rest(rank, size):
    mine, holding = [], asyncio.Event()

    async def work():
        async for index, _ in Channel().share(range(40)):
            mine.append(index)
            holding.set()
            await (asyncio.Event().wait() if rank == 0 else asyncio.to_thread(until, "cancelled"))

    task = asyncio.create_task(work())
    await holding.wait()
    if rank == 0:
        task.cancel()
    await asyncio.wait([task])
    post("cancelled")
    assert task.cancelled() == (rank == 0)
    assert_dealt_once(mine, 40)


@on_ranks(3)
def test_a_share_names_the_rank_that_is_late(rank, size):
    Channel().barrier().wait()
    if rank == 2:
        until("gave up 0"), until("gave up 1")
        return
    with pytest.raises(DeadlineError) as caught:
        next(Channel().share(range(9), timeout=0.3))
    post(f"gave up {rank}")
    assert 2 in caught.value.ranks


@pytest.mark.parametrize("length", [0, 2, 60])
@pytest.mark.parametrize("root", [0, 2, None])
@on_ranks(3)
def test_map_gives_results_in_order_and_reports_progress(rank, size, root, length):
    items, counts, threads = Watched(length), [], set()

    def fn(item):
        threads.add(threading.current_thread())
        return item.upper()

    future = Channel().map(fn, items, root, progress=counts.append)
    read_on_return = list(items.read)
    expected = [f"ITEM {index}" for index in range(length)]
    assert future.wait() == (expected if root in (rank, None) else None)
    assert sum(counts) == (length if rank == (root or 0) else 0) and all(counts)
    assert threads <= {threading.current_thread()} and items.read == read_on_return
    assert_dealt_once(items.read, length)


@on_ranks(3)
def test_map_carries_none_and_large_results_within_a_subgroup(rank, size):
    group = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(ValueError, match="not a member"):
            Channel(group).map(str, "abc")
        return
    mapped = Channel(group).map(lambda n: torch.full((200_000,), n) if n else None, range(9), None)
    first, *others = mapped.wait()
    assert first is None and [tensor.sum() for tensor in others] == [
        n * 200_000 for n in range(1, 9)
    ]


@on_ranks(3)
def test_results_stream_in_while_the_root_is_busy(rank, size):
    counts = []

    def fn(item):
        meet(rank, size)
        if rank == 0:
            eventually(lambda: sum(counts) == 19)
        return rank

    ranks = Channel().map(fn, range(20), None, progress=counts.append).wait()
    assert ranks.count(0) == 1


@pytest.mark.parametrize("root", [0, None])
@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("fault", ["fn", "pickle"])
@on_ranks(3)
def test_a_failure_on_one_rank_stops_the_others(rank, size, fault, culprit, root):
    done = []

    def learn_of_the_failure():
        # The notice to stop has reached rank 0, which deals, once a later message has.
        if rank == 0:
            post("raised", Channel().recv(culprit).wait())
        until("raised")

    def fn(item):
        if not done:
            meet(rank, size)
        done.append(item)
        if rank != culprit:
            return learn_of_the_failure()
        if fault == "fn":
            raise KeyError("no such sample")
        return threading.Lock()

    text = "no such sample" if fault == "fn" else "cannot pickle"
    if rank == culprit:
        with pytest.raises((KeyError, TypeError), match=text):
            Channel().map(fn, range(1000), root)
        Channel().send("after", 0).wait()
        learn_of_the_failure()
    else:
        future = Channel().map(fn, range(1000), root)
        with pytest.raises(RemoteError, match=text) as caught:
            future.wait()
        # A root that has been sent a failure in place of a result cannot do its part either.
        assert caught.value.ranks in ([culprit], [0, culprit] if fault == "pickle" else None)
    assert len(done) == 1
    assert Channel().all_gather(rank).wait() == [0, 1, 2]


@on_ranks(3)
def test_progress_that_raises_fails_the_map(rank, size):
    future = Channel().map(str, range(30), progress=lambda _: 1 / 0)
    with pytest.raises(RemoteError if rank else ZeroDivisionError, match="division by zero"):
        future.wait()


@pytest.mark.parametrize(("victim", "length"), [(0, 10**6), (2, 10**6), (2, 3)])
@on_ranks(3, fresh=True)
def test_a_rank_lost_in_a_map(rank, size, victim, length):
    is_first = [True]

    def fn(item):
        # The store is rank 0's, so nobody may still need it when that rank dies.
        if is_first and is_first.pop():
            meet(rank, size)
            Channel(name="aside").send("met", victim).wait()
        if rank == victim:
            for peer in range(size):
                Channel(name="aside").recv(peer).wait()
            die()

    future = Channel().map(fn, range(length))
    with pytest.raises(PeerLostError) as caught:
        future.wait()
    assert caught.value.ranks == [victim]


@pytest.mark.slow
@on_ranks(3)
def test_the_timeout_bounds_each_wait_and_not_the_job(rank, size):
    Channel().barrier().wait()
    mapped = Channel().map(lambda n: time.sleep(0.1) or n, range(120), None, timeout=2)
    assert mapped.wait() == list(range(120))


@on_ranks(3)
def test_a_rank_stuck_in_fn_is_a_deadline_on_the_root(rank, size):
    def fn(item):
        meet(rank, size)
        if rank == 1:
            until("gave up")

    Channel().barrier().wait()
    future = Channel().map(fn, range(3), timeout=0.5 if rank == 0 else None)
    with pytest.raises(RemoteError if rank else DeadlineError, match="rank 1") as caught:
        future.wait()
    post("gave up")
    assert caught.value.ranks == ([0] if rank else [1])
    assert "slowest item" in str(caught.value)


@on_ranks(3)
def test_the_group_transport_refuses_them_and_takes_no_turn(rank, size):
    channel = Channel(transport="group")
    if rank == 0:
        with pytest.raises(ValueError, match=r'transport="group".*share'):
            channel.share("abc")
        with pytest.raises(ValueError, match=r'transport="group".*map'):
            channel.map(str, "abc")
    assert channel.all_gather(rank).wait() == [0, 1, 2]
