"""Channel.imap, and the options that it shares with map."""

import asyncio
import contextlib
import gc
import itertools
import logging
import queue
import threading
import time
from collections import OrderedDict
from unittest import mock

import pytest
import torch

from asyncobj import Channel, ClosedError, DeadlineError, MismatchError, PeerLostError, RemoteError
from tests.support.objects import Unloadable, assert_same
from tests.support.private import engine_entries, is_scheduling
from tests.support.ranks import die, eventually, is_posted, on_ranks, post, until, until_async

both_fronts = pytest.mark.parametrize("front", ["map", "imap"])


def results_of(front, fn, items, channel=None, **options):
    channel = channel or Channel()
    if front == "map":
        return channel.map(fn, items, **options).wait() or []
    return [result for _, result in channel.imap(fn, items, **options)]


def assert_in_step():
    assert Channel().all_gather(1).wait() == [1] * Channel().size


@pytest.mark.parametrize("length", [0, 1, 3000])
@pytest.mark.parametrize("chunksize", [None, 7])
@on_ranks(1, 3)
def test_the_root_gets_every_result_in_order(rank, size, length, chunksize):
    root, threads = size - 1, set()
    items = ({"n": n} for n in range(length)) if rank == root else None

    def fn(item):
        threads.add(threading.current_thread())
        return -item["n"]

    pairs = list(Channel().imap(fn, items, root, chunksize=chunksize))
    assert pairs == [(n, -n) for n in range(length) if rank == root]
    assert threads <= {threading.current_thread()}


@pytest.mark.parametrize("weights_only", [False, True])
@on_ranks(3)
def test_large_items_and_results_and_a_data_loader(rank, size, weights_only):
    data = torch.arange(12 * 50_000.0).view(12, -1)
    loader = torch.utils.data.DataLoader(data, batch_size=2)
    channel = Channel(weights_only=weights_only)
    got = results_of("imap", torch.neg, loader, channel)
    assert_same(got, [] if rank else list((-data).split(2)))


@both_fronts
@on_ranks(2)
def test_a_result_is_captured_before_the_next_item_runs(rank, size, front):
    reused = [None]
    got = results_of(front, lambda n: reused.__setitem__(0, n) or reused, range(500))
    assert rank or got == [[n] for n in range(500)]


@on_ranks(3)
def test_unordered_results_pass_a_slow_item_and_the_root_need_not_run_any(rank, size):
    def fn(n):
        return until("the rest have come") if n == 0 else n

    indices = []
    for index, _ in Channel().imap(fn if rank else None, range(50), ordered=False):
        indices.append(index)
        if len(indices) == 49:
            post("the rest have come")
    assert rank or (sorted(indices), indices[-1]) == (list(range(50)), 0)


@both_fronts
@on_ranks(3)
def test_a_slow_item_holds_up_neither_the_results_nor_the_items_of_its_batch(rank, size, front):
    counts = []

    def fn(n):
        if n == 2500:
            eventually(lambda: is_posted("the rest have come"))
        return n

    def progress(count):
        counts.append(count)
        if sum(counts) == 2999:
            post("the rest have come")

    if front == "map":
        Channel().map(fn, range(3000), progress=progress).wait()
    else:
        for _ in Channel().imap(fn if rank else None, range(3000), ordered=False):
            progress(1)
    assert rank or sum(counts) == 3000


@on_ranks(2)
def test_no_item_waits_for_a_batch_and_an_idle_source_is_no_deadline(rank, size):
    requests = queue.SimpleQueue()
    requests.put(0)
    Channel().barrier().wait()
    for index, _ in Channel().imap(str if rank else None, iter(requests.get, None), timeout=1):
        time.sleep(2.2 * (index == 3))
        requests.put(index + 1 if index < 5 else None)
    assert_in_step()


@pytest.mark.parametrize("how", ["break", "raise"])
@on_ranks(3)
def test_the_job_ends_when_the_root_leaves_its_loop(rank, size, how):
    pairs = Channel().imap(str, itertools.count())
    with contextlib.suppress(KeyError):
        for index, _ in pairs:
            if index == 5 and how == "raise":
                raise KeyError
            if index == 5:
                break
    assert_in_step()
    if rank == 0:
        with pytest.raises(ClosedError, match="loop was left"):
            next(pairs)


@on_ranks(3)
def test_the_job_ends_when_the_root_drops_the_iterator(rank, size):
    pairs = Channel().imap(str, itertools.count())
    assert list(pairs) == [] if rank else next(pairs) == (0, "0")
    del pairs
    assert_in_step()


@pytest.mark.parametrize(("nbytes", "ahead"), [(1, 10_000), (2**20, 4)])
@on_ranks(2)
def test_the_items_are_read_a_bounded_way_ahead(rank, size, nbytes, ahead):
    read = itertools.count()
    items = (bytes(nbytes) for _ in read)
    for index, _ in Channel(max_buffered=2**22).imap(len, items):
        if index == 2:
            eventually(lambda: repr(read) == f"count({3 + ahead})")
            Channel(name="aside").send(None, 0).wait()
            assert next(read) == 3 + ahead
            break


@on_ranks(2)
def test_results_that_wait_for_a_slow_loop_are_bounded(rank, size):
    ran = []
    fn = (lambda n: ran.append(n) or bytes(2**20)) if rank else None
    for _ in Channel(max_buffered=2**22).imap(fn, range(1000), chunksize=1):
        time.sleep(0.5)
        break
    assert len(ran) < 10


@on_ranks(3)
def test_an_error_of_the_items_comes_after_the_earlier_results(rank, size):
    def items():
        yield from range(100)
        raise KeyError("no more")

    got = []
    with pytest.raises(RemoteError if rank else KeyError, match="no more"):
        got += Channel().imap(abs, items())
    assert got == [(n, n) for n in range(100 * (rank == 0))]
    assert_in_step()


@both_fronts
@on_ranks(3)
def test_a_bad_item_is_named(rank, size, front):
    ran = []
    with pytest.raises((RemoteError, ZeroDivisionError)) as caught:
        results_of(front, lambda n: ran.append(n) or 1 / (n - 1500), range(2000))
    assert caught.type is (ZeroDivisionError if 1500 in ran else RemoteError)
    assert "Item 1500 failed" in (caught.value.__notes__ if 1500 in ran else str(caught.value))
    assert_in_step()


@both_fronts
@on_ranks(3)
def test_return_exceptions_covers_every_way_for_an_item_to_fail(rank, size, front):
    faults = {3: lambda: 1 / 0, 5: threading.Lock, 7: Unloadable, 9: lambda: next(iter(()))}
    items = list(range(20))
    if front == "imap":
        items[11], items[13] = threading.Lock(), Unloadable()
    got = results_of(front, lambda n: faults.get(n, lambda: n)(), items, return_exceptions=True)
    bad = [3, 5, 7, 9, *[11, 13] * (front == "imap")]
    for index, result in enumerate(got):
        if index in bad:
            assert type(result) is RemoteError and len(result.ranks) == 1
            assert f"tem {index} " in str(result) and "Traceback" in str(result)
        else:
            assert result == index
    assert len(got) == (0 if rank else 20)


@on_ranks(1)
def test_stop_iteration_from_fn_does_not_end_the_loop_quietly(rank, size):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Channel().imap(next, [iter(())]))


@both_fronts
@on_ranks(4, fresh=True)
def test_a_lost_ranks_items_go_to_the_others(rank, size, front):
    ran = itertools.count()

    def fn(n):
        if rank == 2 and next(ran) == 30:
            post("dying")
            die()
        if rank != 2 and not next(ran):
            until("dying")
        return n

    Channel().barrier().wait()
    assert results_of(front, fn, range(500), max_retries=1) == list(range(0 if rank else 500))


@pytest.mark.parametrize("return_exceptions", [False, True])
@on_ranks(4, fresh=True)
def test_an_item_that_kills_each_rank_uses_up_its_retries_alone(rank, size, return_exceptions):
    Channel().barrier().wait()
    fn = (lambda n: die() if n == 700 else n) if rank else None
    options = {"max_retries": 1, "return_exceptions": return_exceptions}
    if not return_exceptions:
        with pytest.raises(PeerLostError, match="item 700"):
            results_of("imap", fn, range(1000), **options)
    elif got := results_of("imap", fn, range(1000), **options):
        assert type(got.pop(700)) is PeerLostError and got == [*range(700), *range(701, 1000)]


@pytest.mark.parametrize(("victim", "max_retries"), [(0, 3), (1, 0)])
@on_ranks(3, fresh=True)
def test_a_loss_that_cannot_be_made_up_for(rank, size, victim, max_retries):
    Channel().barrier().wait()
    with pytest.raises(PeerLostError) as caught:
        fn = lambda n: die() if rank == victim and n > 5000 else n  # noqa: E731
        for _ in Channel().imap(fn, itertools.count(), max_retries=max_retries, ordered=False):
            pass
    assert caught.value.ranks == [victim]


@on_ranks(2)
def test_a_rank_that_is_stuck_in_fn_is_named(rank, size):
    Channel().barrier().wait()
    fn = (lambda _: until("gave up")) if rank else None
    with pytest.raises(RemoteError if rank else DeadlineError, match="rank 1"):
        list(Channel().imap(fn, range(3), timeout=None if rank else 0.5))
    post("gave up")


@on_ranks(3)
async def test_an_async_function_has_several_items_under_way(rank, size):
    under_way, is_full = [], asyncio.Event()

    async def fn(n):
        under_way.append(n)
        assert len(under_way) <= 4
        if len(under_way) == 4 and not is_full.is_set():
            post(f"full {rank}")
            await asyncio.gather(*[until_async(f"full {other}") for other in range(size)])
            is_full.set()
        await is_full.wait()
        under_way.remove(n)
        return -n

    async def items():
        for n in range(200):
            await asyncio.sleep(0)
            yield n

    pairs = [pair async for pair in Channel().imap(fn, items(), concurrency=4)]
    assert pairs == [(n, -n) for n in range(0 if rank else 200)]


@on_ranks(1)
async def test_a_request_does_not_wake_every_idle_task(rank, size):
    requests, concurrency = asyncio.Queue(), 1000

    async def incoming():
        for _ in range(20):
            yield await requests.get()

    loop = asyncio.get_running_loop()
    requests.put_nowait(0)
    with mock.patch.object(loop, "create_future", wraps=loop.create_future) as create_future:
        async for index, _ in Channel().imap(abs, incoming(), concurrency=concurrency):
            requests.put_nowait(index)
    assert create_future.call_count < 5 * concurrency  # A task makes one each time that it waits.


@on_ranks(2)
async def test_a_cancelled_wait_loses_no_result(rank, size):
    pairs, got = Channel().imap(lambda n: time.sleep(0.002) or n, range(100)), []
    while True:
        asking = asyncio.ensure_future(anext(pairs, None))
        await asyncio.wait([asking], timeout=0.001)
        asking.cancel()
        await asyncio.wait([asking])
        if not asking.cancelled():
            if asking.result() is None:
                break
            got.append(asking.result())
    assert got == [(n, n) for n in range(0 if rank else 100)]


@on_ranks(3)
async def test_a_cancelled_rank_leaves_its_items_to_the_others(rank, size):
    is_holding = asyncio.Event()

    async def fn(n):
        if rank == 1:
            is_holding.set()
            await asyncio.Event().wait()
        await until_async("cancelled")
        return n

    async def work():
        return [result async for _, result in Channel().imap(fn, range(30))]

    task = asyncio.create_task(work())
    if rank == 1:
        await is_holding.wait()
        task.cancel()
        post("cancelled")
        await asyncio.wait([task])
    else:
        assert await task == list(range(0 if rank else 30))
    await Channel().barrier()


@pytest.mark.parametrize("front", ["map", "imap"])
@pytest.mark.parametrize("is_hidden", [False, True])
@on_ranks(1)
def test_an_async_function_needs_async_for(rank, size, front, is_hidden):
    async def fn(n):
        return n

    logging.getLogger("asyncobj").addHandler(handler := logging.Handler())
    handler.emit = (records := []).append
    with pytest.raises(TypeError, match=r"async for .* channel\.imap"):
        results_of(front, (lambda n: fn(n)) if is_hidden else fn, range(3), return_exceptions=True)
    assert_in_step()
    gc.collect()
    logging.getLogger("asyncobj").removeHandler(handler)
    assert not records


@on_ranks(2)
def test_wrong_arguments(rank, size):
    channel = Channel()
    with pytest.raises(ValueError, match="every rank has passed fn=None"):
        list(channel.imap(None, []))
    with pytest.raises(RemoteError if rank else TypeError, match="must be iterable"):
        list(channel.imap(str))
    for name in ("chunksize", "concurrency", "max_retries"):
        with pytest.raises(ValueError, match=name):
            channel.imap(str, [], **{name: -1})
    with pytest.raises(ValueError, match=r'transport="group".*imap'):
        Channel(transport="group").imap(str, [])
    assert_in_step()
    with pytest.raises(MismatchError, match="root=1"):
        list(channel.imap(str, [], root=rank))


@both_fronts
@pytest.mark.parametrize("inner", ["map", "imap"])
@on_ranks(2)
def test_a_job_inside_fn_on_the_same_channel_is_refused(rank, size, front, inner):
    with pytest.raises(RuntimeError, match="inside the fn of a map or imap"):
        results_of(front, lambda row: results_of(inner, abs, row), [[1, 2], [3, 4], [5, 6]])
    assert_in_step()


@on_ranks(2)
def test_sequences_are_read_by_position(rank, size):
    import pandas as pd

    channel, series = Channel(), pd.Series(["c", "a", "b"]).sort_values()
    assert channel.map(str.upper, series, None).wait() == ["A", "B", "C"]
    assert sorted(channel.all_reduce(list(channel.share(series))).wait()) == list(enumerate("abc"))
    assert channel.map(str.upper, OrderedDict({1: "b", 0: "a"}), None).wait() == ["A", "B"]
    for items, advice in [
        (series.to_frame(), "to_dict"),
        ({"a": 1}, r"list\(items.values"),
        (iter("ab"), "imap"),
    ]:
        for call in (channel.share, lambda items: channel.map(str, items)):
            with pytest.raises(TypeError, match=advice):
                call(items)


class Exhausted(list):
    def __getitem__(self, index):
        return next(iter(())) if index == 1 else index


def test_stop_iteration_from_an_item_does_not_end_a_share_quietly():
    shared = Channel().share(Exhausted([0] * 3))
    with pytest.raises(RuntimeError, match=r"items\[1\] raised StopIteration"):
        list(shared)
    assert list(shared) == [(2, 2)]


@on_ranks(2)
def test_a_slow_progress_is_no_deadline(rank, size):
    Channel().barrier().wait()
    progress = lambda count: time.sleep(0.08 * count)  # noqa: E731
    assert Channel().map(abs, range(30), None, progress=progress, timeout=1).wait() == [*range(30)]


@on_ranks(3, fresh=True)
def test_a_finished_job_leaves_nothing_behind(rank, size):
    def run_jobs():
        for front in ("map", "imap"):
            results_of(front, str, range(20))
        list(Channel().share(range(20)))
        assert_in_step()

    # Each look for a job then takes milliseconds. With all of torch's objects it holds the GIL for
    # seconds on a busy machine, while other threads may have yet to let go of the last job.
    gc.freeze()
    run_jobs()
    eventually(lambda: not is_scheduling())
    before = engine_entries()
    for _ in range(20):
        run_jobs()
    eventually(lambda: not is_scheduling() and engine_entries() < before + 10)


@pytest.mark.parametrize("nbytes", [40_000, 400_000])
@on_ranks(2, 3)
def test_every_rank_gets_results_that_take_several_messages(rank, size, nbytes):
    assert Channel().map(bytes, [nbytes] * 4, None).wait(20) == [bytes(nbytes)] * 4


@pytest.mark.parametrize("chunksize", [None, 4])
@on_ranks(2)
def test_a_slow_loop_on_the_root_is_no_deadline(rank, size, chunksize):
    Channel().barrier().wait()
    pairs = Channel().imap(time.sleep, [0.01] * 30, chunksize=chunksize, timeout=1)
    assert len([time.sleep(1.6 * (index == 9)) for index, _ in pairs]) == (0 if rank else 30)


@on_ranks(4, fresh=True)
async def test_an_item_that_kills_its_rank_fails_none_that_ran_beside_it(rank, size):
    async def fn(n):
        await asyncio.sleep(0.03 if n == 10 else 0.06)
        return die() if n == 10 else n

    await Channel().barrier()
    options = {"concurrency": 32, "max_retries": 1, "return_exceptions": True}
    pairs = [pair async for pair in Channel().imap(fn if rank else None, range(24), **options)]
    assert [index for index, result in pairs if result != index] == ([] if rank else [10])


@on_ranks(2)
def test_errors_reach_every_rank_through_the_restricted_loader(rank, size):
    channel = Channel(weights_only=True)
    one, error = channel.map(int, "1x", None, return_exceptions=True).wait()
    assert one == 1 and type(error) is RemoteError and "Item 1 failed" in str(error)
