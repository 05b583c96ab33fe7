"""Items that hang, ranks that freeze, and cancellations, in map and imap."""

import asyncio
import contextlib
import itertools
import os
import queue
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from asyncobj import AsyncObjError, Channel, DeadlineError, RemoteError
from tests.real_ranks.test_imap import assert_in_step, both_fronts, results_of
from tests.support.interrupts import AtLine, each_line, raising
from tests.support.ranks import eventually, is_posted, on_ranks, post, until, until_async

LIMIT = 0.5  # No healthy item comes near this.


def hang_until(name):
    eventually(lambda: is_posted(name))


async def hang():
    await asyncio.Event().wait()


def freeze():
    post("frozen", os.getpid())
    os.kill(os.getpid(), signal.SIGSTOP)


def thaw():
    os.kill(int(until("frozen")), signal.SIGCONT)


@pytest.mark.parametrize("option", ["item_timeout", "timeout"])
@pytest.mark.parametrize(("chunksize", "batch_size"), [(None, None), (50, None), (None, 8)])
@on_ranks(4)
def test_an_item_that_hangs_costs_one_item(rank, size, option, chunksize, batch_size):
    ran = []

    def fn(item):
        ran.extend(item if batch_size else [item])
        if 20 in (item if batch_size else [item]):
            hang_until("ended")
        return item

    Channel().barrier().wait()
    options = {"chunksize": chunksize, "batch_size": batch_size, option: None if rank else LIMIT}
    options |= {"max_retries": 1, "return_exceptions": True}
    got = results_of("imap", fn if rank else None, range(100), **options)
    if rank == 0:
        post("ended")  # The loop has ended with two ranks still inside `fn`.
        error = got.pop(20)
        assert got == [*range(20), *range(21, 100)]
        assert (type(error), error.index) == (DeadlineError, 20)
        assert f"Item 20 timed out on rank {error.ranks[0]}" in str(error)
        assert f"{option}=0.5 s" in str(error) and "in hang_until" in str(error)
    runs = Channel().all_reduce(ran).wait()
    assert runs.count(20) == 2 and (batch_size or len(runs) == 101)


@on_ranks(3)
def test_with_no_retries_a_batch_that_hangs_still_costs_one_item(rank, size):
    async def fn(batch):
        return await hang() if 5 in batch else batch

    async def run():
        options = {"batch_size": 8, "item_timeout": LIMIT, "return_exceptions": True}
        return [r async for _, r in Channel().imap(fn, range(20), **options)]

    failed = [(n, type(result)) for n, result in enumerate(asyncio.run(run())) if result != n]
    assert failed == ([] if rank else [(5, DeadlineError)])


@both_fronts
@on_ranks(1, 2)
def test_a_late_result_is_dropped_and_its_rank_goes_on(rank, size, front):
    def fn(n):
        if n == 2 and not is_posted("tried"):
            post("tried")
            time.sleep(3 * LIMIT)
            return "late"
        return n

    got = results_of(front, fn, range(6), item_timeout=LIMIT, max_retries=1)
    assert got == list(range(0 if rank else 6))


@both_fronts
@on_ranks(2)
def test_without_return_exceptions_it_ends_the_job_and_names_the_item(rank, size, front):
    with pytest.raises(DeadlineError, match=r"(?s)Item 4 timed out on rank \d.*<lambda>") as caught:
        results_of(front, lambda n: time.sleep(3 * LIMIT * (n == 4)), range(9), item_timeout=LIMIT)
    assert caught.value.index == 4
    assert_in_step()


@on_ranks(1, 2)
async def test_an_async_function_is_cancelled_and_the_others_beside_it_go_on(rank, size):
    cancelled = []

    async def fn(n):
        try:
            return await hang() if n == 3 else n
        except asyncio.CancelledError:
            cancelled.append(n)
            return "late"

    options = {"item_timeout": LIMIT, "max_retries": 1, "return_exceptions": True}
    got = [r async for _, r in Channel().imap(fn, range(40), concurrency=4, **options)]
    if rank == 0:
        error = got.pop(3)
        assert got == [0, 1, 2, *range(4, 40)] and error.index == 3
        assert "in fn\n" in str(error) and "in hang\n" in str(error)
    await asyncio.sleep(0)
    assert await Channel().all_reduce(cancelled) == [3, 3]


@on_ranks(2)
async def test_an_async_function_that_blocks_its_loop_is_shown_where_it_is(rank, size):
    async def fn(n):
        hang_until("ended")

    results = Channel().imap(fn if rank else None, [0], item_timeout=LIMIT, return_exceptions=True)
    async for _, error in results:
        post("ended")
        assert type(error) is DeadlineError and "in hang_until" in str(error)


@on_ranks(3)
async def test_a_plain_function_that_hangs_in_a_loop_gets_its_rank_no_more_items(rank, size):
    def fn(n):
        if n == 0:
            hang_until("ended")
        return n

    requests, failed = asyncio.Queue(), []
    requests.put_nowait(0)

    async def incoming():
        for _ in range(9):
            yield await requests.get()

    options = {"concurrency": 4, "chunksize": 1, "item_timeout": LIMIT, "return_exceptions": True}
    async for index, result in Channel().imap(fn if rank else None, incoming(), **options):
        failed += [index] if result != index else []
        requests.put_nowait(index + 1)
    if rank == 0:
        post("ended")
        assert failed == [0]


@on_ranks(2)
async def test_an_async_function_that_hangs_is_cancelled_after_the_job_has_ended_too(rank, size):
    async def fn(n):
        post("started")
        await hang()

    results = Channel().imap(fn if rank else None, [0], item_timeout=None if rank else 2 * LIMIT)
    taking = asyncio.ensure_future(anext(results, "ended"))
    del results
    if rank == 0:
        await until_async("started")
        taking.cancel()
        await asyncio.wait([taking])
        del taking  # This drops the iterator, which ends the job.
    else:
        assert await asyncio.wait_for(taking, 20 * LIMIT) == "ended"
    await Channel().barrier()


@on_ranks(2)
async def test_an_async_generator_can_be_closed_after_the_job_has_failed(rank, size):
    async def incoming():
        yield 0
        await hang()

    items = incoming()
    with pytest.raises((RemoteError, ZeroDivisionError)):
        [pair async for pair in Channel().imap(lambda n: 1 / n, items)]
    await items.aclose()


@on_ranks(1)
async def test_the_rest_of_a_failed_batch_runs_once_after_one_item_has_timed_out(rank, size):
    ran = []

    async def fn(batch):
        if len(batch) > 1 and 0 in batch:
            raise ValueError
        ran.extend(batch)
        try:
            await (hang() if batch == [0] else asyncio.sleep(0.1))
        except asyncio.CancelledError:
            await asyncio.sleep(0.05)  # The rest of the batch is granted anew in this time.
        return batch

    options = {"batch_size": 3, "concurrency": 2, "item_timeout": LIMIT, "return_exceptions": True}
    got = [result async for _, result in Channel().imap(fn, range(3), **options)]
    assert type(got[0]) is DeadlineError and got[1:] == [1, 2]
    assert sorted(ran) == [0, 1, 2]


@on_ranks(3)
def test_the_job_ends_once_no_rank_can_take_items(rank, size):
    Channel().barrier().wait()
    fn, got = (lambda n: hang_until("ended")) if rank else None, []
    options = {"item_timeout": 0.1, "timeout": None if rank else 1, "return_exceptions": True}
    with pytest.raises(RemoteError if rank else DeadlineError, match="no rank could take items"):
        try:
            got += Channel().imap(fn, range(9), **options)
        finally:
            post("ended")
    assert [(index, type(error)) for index, error in got] == [
        (index, DeadlineError) for index in range(0 if rank else 2)
    ]


@both_fronts
@pytest.mark.parametrize("option", ["max_retries", "return_exceptions"])
@on_ranks(3, fresh=True)
def test_a_job_outlives_a_frozen_rank(rank, size, front, option):
    def fn(n):
        if rank == 2:
            return freeze()
        until("frozen")
        return n

    Channel().barrier().wait()
    with contextlib.suppress(AsyncObjError) if rank == 2 else contextlib.nullcontext():
        got = results_of(front, fn, range(50), timeout=1 if rank == 0 else None, **{option: 1})
    if rank == 0:
        thaw()
        errors = [result for index, result in enumerate(got) if result != index]
        assert len(got) == 50 and len(errors) == (option == "return_exceptions")
        for error in errors:
            assert (type(error), error.ranks, got[error.index]) == (DeadlineError, [2], error)
            assert "stopped" in str(error)
    assert_in_step()


@on_ranks(3, fresh=True)
def test_a_frozen_rank_fails_none_of_several_items_untried(rank, size):
    def fn(n):
        if rank == 2 and not is_posted("frozen"):
            freeze()
        until("frozen")
        return n

    Channel().barrier().wait()
    options = {"chunksize": 10, "item_timeout": 2 * LIMIT, "return_exceptions": True}
    got = results_of("imap", fn, range(50), **options)
    if rank == 0:
        thaw()
        assert got == list(range(50))
    assert_in_step()


@pytest.mark.parametrize("option", ["item_timeout", "timeout"])
@on_ranks(3, fresh=True)
def test_a_busy_server_notices_a_frozen_rank_and_uses_it_again_later(rank, size, option):
    def fn(request):
        if rank == 2 and not is_posted("frozen"):
            post("its request", request)
            freeze()
        time.sleep(0.005)
        return rank

    Channel().barrier().wait()
    requests, numbers, has_thawed = queue.SimpleQueue(), itertools.count(), False
    for _ in range(4):
        requests.put(next(numbers))
    options = {"ordered": False, "max_retries": 1, "return_exceptions": True}
    options[option] = None if rank else 1
    for index, server in Channel().imap(fn if rank else None, iter(requests.get, None), **options):
        requests.put(next(numbers))
        if not has_thawed and is_posted("frozen") and index == int(until("its request")):
            assert server == 1
            thaw()
            has_thawed = True
        elif server == 2:
            assert has_thawed
            requests.put(None)
            break
    assert_in_step()


@on_ranks(3)
def test_an_item_may_outlast_timeout_while_other_results_come(rank, size):
    def fn(pause):
        time.sleep(pause)
        return pause

    Channel().barrier().wait()
    pauses = [1.5, *[0.05] * 36]
    got = results_of("imap", fn if rank else None, pauses, timeout=1, return_exceptions=True)
    assert got == ([] if rank else pauses)


@on_ranks(2, fresh=True, hosts_store=False)
def test_a_frozen_root_is_a_deadline_on_the_others(rank, size):
    def items():
        yield 0
        freeze()

    Channel().barrier().wait()
    with pytest.raises(DeadlineError if rank else RemoteError, match="root, rank 0, had stopped"):
        try:
            list(Channel().imap(abs, itertools.chain(items(), itertools.count()), timeout=1))
        finally:
            thaw()


@pytest.mark.parametrize("return_exceptions", [True, False])
@on_ranks(3)
async def test_a_cancelled_error_out_of_fn_is_that_items_failure(rank, size, return_exceptions):
    async def fn(n):
        inner = asyncio.create_task(asyncio.sleep(0, n))
        if n == 1:
            inner.cancel()
        return await inner

    results = Channel().imap(fn, range(40), concurrency=4, return_exceptions=return_exceptions)
    if return_exceptions:
        got = [result async for _, result in results]
        if rank:
            return
        error = got.pop(1)
        assert got == [0, *range(2, 40)]
    else:
        with pytest.raises(RemoteError) as caught:
            [pair async for pair in results]
        error = caught.value
    assert (type(error), error.index, error.type_name) == (RemoteError, 1, "CancelledError")


@both_fronts
@on_ranks(1)
def test_so_is_one_out_of_a_plain_function(rank, size, front):
    def fn(n):
        raise asyncio.CancelledError

    got = results_of(front, fn, range(2), return_exceptions=True)
    assert [error.type_name for error in got] == ["CancelledError"] * 2


@on_ranks(1, 3)
async def test_requests_that_were_given_up_do_not_run(rank, size):
    started, ended, requests = [], [], asyncio.Queue()

    async def fn(request):
        if request == "next":
            return "answer"
        started.append(request)
        post("started")
        try:
            await hang()
        finally:
            ended.append(request)

    async def incoming():
        for request in range(160):
            yield request
        yield await requests.get()

    async def give_up():
        await until_async("started")
        # The last come first, or else each would start in the place of one that had gone.
        assert all(results.cancel(index) for index in reversed(range(160)))
        requests.put_nowait("next")

    results = Channel().imap(fn, incoming(), concurrency=2, ordered=False)
    giving_up = asyncio.create_task(give_up() if rank == 0 else asyncio.sleep(0))
    assert [pair async for pair in results] == ([] if rank else [(160, "answer")])
    await giving_up
    assert sorted(started) == sorted(ended) and len(started) <= 2


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("batch_size", [None, 4])
@on_ranks(1)
def test_an_item_that_the_loop_cancels_does_not_start(rank, size, ordered, batch_size):
    ran = []

    def fn(item):
        ran.extend(item if batch_size else [item])
        return item

    items = [*range(30), threading.Lock()]
    results = Channel().imap(fn, items, ordered=ordered, batch_size=batch_size, chunksize=99)
    assert results.cancel(0) and results.cancel(30) and not results.cancel(0)
    got, in_time = [], []
    for index, _ in results:
        got.append(index)
        assert not results.cancel(index)
        if index % 3 == 1 and index < 27:
            in_time += [index + 1] if index + 1 not in ran else []
            assert results.cancel(index + 1)
    assert sorted(got) == [n for n in range(1, 30) if n % 3 != 2 or n > 27]
    assert not {0, *in_time} & set(ran) and not results.cancel(99)


@pytest.mark.parametrize("ordered", [True, False])
@on_ranks(3)
def test_threads_that_cancel_race_with_the_reader_and_the_loop(rank, size, ordered):
    length, cancelled, got = 3000, [], []
    results = Channel(max_buffered=1000).imap(abs, range(length), ordered=ordered)

    def cancel():
        for index in range(0, length, 3):
            eventually(lambda: len(got) + len(cancelled) + 50 * (index % 4) >= index)  # noqa: B023
            cancelled.extend([index] if results.cancel(index) else [])

    threads = [threading.Thread(target=cancel) for _ in range(0 if rank else 2)]
    for thread in threads:
        thread.start()
    for index, _ in results:
        got.append(index)
    for thread in threads:
        thread.join()
    assert sorted(got + cancelled) == list(range(0 if rank else length))
    assert got == sorted(got) or not ordered


@pytest.mark.parametrize("is_second", [False, True], ids=["first", "second"])
@on_ranks(1)
def test_only_the_first_cancel_is_true_wherever_the_reader_is(rank, size, is_second):
    def is_reached(line):
        answers, has_read = [], threading.Event()
        at_line = AtLine(line, lambda: answers.append(results.cancel(0)))

        def generate():
            with at_line:
                yield "cancelled"
            answers.append(results.cancel(0))
            has_read.set()
            yield "kept"

        # The item cannot be yielded while the reader is paused.
        results = Channel().imap(lambda item: has_read.wait(20) and item, generate())
        if is_second:
            answers.append(results.cancel(0))
        assert list(results) == [(1, "kept")]
        assert answers[0] and not any(answers[1:]), at_line.where
        return at_line.where

    assert len(list(itertools.takewhile(is_reached, itertools.count()))) > 10


@on_ranks(1)
def test_a_cancel_is_true_at_whatever_line_the_reader_passes_it(rank, size):
    def is_reached(line):
        may_read, has_read, has_cancelled = (threading.Event() for _ in range(3))

        def generate():
            may_read.wait(20)
            yield "cancelled"
            has_read.set()
            yield "kept"

        results = Channel().imap(lambda item: has_cancelled.wait(20) and item, generate())
        with ThreadPoolExecutor(1) as pool:
            got = pool.submit(list, results)
            with AtLine(line, lambda: may_read.set() or has_read.wait(20)) as at_line:
                answer = results.cancel(0)
            may_read.set()
            has_cancelled.set()
            assert answer and got.result() == [(1, "kept")], at_line.where
        return at_line.where

    assert len(list(itertools.takewhile(is_reached, itertools.count()))) > 10


@on_ranks(3)
def test_cancelling_the_item_in_turn_frees_the_results_behind_it(rank, size):
    def fn(n):
        post(f"started {n}")
        return hang_until("ended") if n == 0 else n

    def items():
        yield from range(9)
        hang_until("started 8")
        assert results.cancel(0)

    results = Channel().imap(fn if rank else None, items(), chunksize=1)
    assert [index for index, _ in results] == ([] if rank else list(range(1, 9)))
    if rank == 0:
        post("ended")


@on_ranks(1)
def test_ctrl_c_at_any_line_of_cancel_costs_no_other_item(rank, size):
    for _, at_line in each_line(rank, raising(KeyboardInterrupt)):
        results = Channel(max_buffered=1).imap(abs, range(6))
        got = [next(results)]
        with contextlib.suppress(KeyboardInterrupt), at_line:
            results.cancel(1)
            results.cancel(4)
        got += results
        assert [index for index, _ in got if index not in (1, 4)] == [0, 2, 3, 5], at_line.where


@on_ranks(2)
def test_a_wrong_cancel_is_refused_and_changes_nothing(rank, size):
    results = Channel().imap(abs, range(3))
    with pytest.raises(TypeError, match="index must be an int"):
        results.cancel("1")
    with pytest.raises(ValueError, match="only the root" if rank else "0 or more"):
        results.cancel(1 if rank else -1)
    assert len(list(results)) == (0 if rank else 3)
