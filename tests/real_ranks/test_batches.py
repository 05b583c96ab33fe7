"""`batch_size`, what an item's error says, and the bounds on memory, for map and imap."""

import asyncio
import contextlib
import contextvars
import gc
import itertools
import pickle
import queue
import threading
import time
import weakref

import numpy as np
import pytest
import torch

from asyncobj import Channel, PeerLostError, RemoteError
from tests.real_ranks.test_imap import assert_in_step, both_fronts, results_of
from tests.support.objects import Unloadable, assert_same
from tests.support.ranks import die, eventually, on_ranks

MIB = 2**20


def everyones(batches):
    return sorted(Channel().all_reduce(batches).wait())


def in_batches(length, batch_size):
    return [list(range(n, min(n + batch_size, length))) for n in range(0, length, batch_size)]


@both_fronts
@pytest.mark.parametrize(("length", "chunksize"), [(0, None), (1003, None), (1003, 40)])
@on_ranks(1, 3)
def test_batches_are_full_and_consecutive(rank, size, front, length, chunksize):
    batches = []

    def fn(batch):
        batches.append(batch)
        return -torch.tensor(batch)

    got = results_of(front, fn, range(length), batch_size=32, chunksize=chunksize)
    assert got == [-n for n in range(0 if rank else length)]
    assert everyones(batches) == in_batches(length, 32)


@on_ranks(2)
def test_batches_from_a_file_are_full_although_the_reader_runs_out_of_room(rank, size, tmp_path):
    batches, path = [], tmp_path / f"lines {rank}"
    path.write_text("".join(f"{n:<1000}\n" for n in range(200)))

    def fn(lines):
        batches.append([int(line) for line in lines])
        return lines

    with path.open() as lines:
        for _ in Channel(max_buffered=20_000).imap(fn, lines, batch_size=8):
            time.sleep(0.001)
    assert everyones(batches) == in_batches(200, 8)


@on_ranks(2)
def test_a_batch_that_cannot_fit_in_max_buffered_is_smaller(rank, size):
    items = [bytes(MIB)] * 10
    channel = Channel(max_buffered=3 * MIB)
    sizes = results_of(
        "imap", lambda batch: [len(batch)] * len(batch), items, channel, batch_size=8
    )
    assert rank or (len(sizes), max(sizes)) == (10, 3)


@on_ranks(1)
def test_a_batch_does_not_wait_for_the_room_that_a_later_error_takes(rank, size):
    items = [bytes(MIB), threading.Lock(), *[bytes(MIB)] * 9]
    options = {"batch_size": 8, "return_exceptions": True}
    channel = Channel(max_buffered=3 * MIB)
    got = results_of("imap", lambda batch: [*map(len, batch)], items, channel, **options)
    assert got.pop(1).index == 1 and got == [MIB] * 10


@on_ranks(2)
def test_a_slow_source_makes_no_batch_wait(rank, size):
    requests = queue.SimpleQueue()
    requests.put(0)
    for index, batch in Channel().imap(lambda b: [b], iter(requests.get, None), batch_size=32):
        assert batch == [index]
        requests.put(index + 1 if index < 5 else None)


@pytest.mark.parametrize("is_async", [False, True])
@on_ranks(1)
async def test_nor_does_one_that_pauses_after_a_burst_has_filled_max_buffered(rank, size, is_async):
    requests, got = asyncio.Queue() if is_async else queue.SimpleQueue(), []

    async def incoming():
        while (request := await requests.get()) is not None:
            yield request

    for _ in range(9):
        requests.put_nowait(bytes(10_000))
    items = incoming() if is_async else iter(requests.get, None)
    async for index, _ in Channel(max_buffered=60_000).imap(list, items, batch_size=4):
        got.append(index)
        await asyncio.sleep(0.01)
        if index == 8:
            requests.put_nowait(None)
    assert got == list(range(9))


@on_ranks(2)
async def test_an_async_source_gives_what_it_has_at_hand(rank, size):
    requests, sizes = asyncio.Queue(), []

    async def incoming():
        while (request := await requests.get()) is not None:
            yield request

    async def fn(batch):
        return [len(batch)] * len(batch)

    requests.put_nowait(0)
    async for index, length in Channel().imap(fn, incoming(), batch_size=4):
        sizes.append(length)
        requests.put_nowait(index + 1 if index < 3 else None)
    assert sizes == [1] * (0 if rank else 4)


@both_fronts
@pytest.mark.parametrize("fault", ["raise", "short", "none", "text"])
@on_ranks(3)
def test_only_the_items_that_fail_alone_have_failed(rank, size, front, fault):
    batches = []

    def fn(batch):
        batches.append(batch.copy())
        if 37 not in batch:
            return batch
        batch.pop()
        return {"short": batch, "none": None, "text": "x"}[fault]

    got = results_of(front, fn, range(100), batch_size=8, return_exceptions=True)
    if [*range(32, 40)] in batches:
        assert [batch for batch in batches if len(batch) == 1] == [[n] for n in range(32, 40)]
    if rank == 0:
        error = got.pop(37)
        assert got == [*range(37), *range(38, 100)] and error.index == 37
        assert error.type_name == {"raise": "KeyError", "short": "ValueError"}.get(
            fault, "TypeError"
        )


@on_ranks(1)
def test_a_data_frame_is_no_sequence_of_results(rank, size):
    pandas = pytest.importorskip("pandas")
    with pytest.raises(TypeError, match="one result for each item, and not a DataFrame"):
        results_of("map", lambda batch: pandas.DataFrame({"n": batch}), range(4), batch_size=2)
    assert results_of("map", pandas.Series, range(4), batch_size=2) == [0, 1, 2, 3]


@pytest.mark.parametrize("make", [torch.ones, np.ones, bytearray])
@pytest.mark.parametrize("length", [3, 10**6])
@on_ranks(2)
def test_items_that_a_failed_batch_has_changed_run_again_as_they_were(rank, size, make, length):
    def fn(batch):
        for item in batch:
            item[0] += 1
        assert len(batch) == 1
        return [int(batch[0][0])]

    items = [make(length) for _ in range(6)]
    got = results_of("imap", fn, items, batch_size=3)
    assert got == [int(items[0][0]) + 1] * (0 if rank else 6)


@pytest.mark.parametrize("is_async", [False, True])
@on_ranks(1)
async def test_a_failed_batchs_tensors_are_freed_before_its_items_run_again(rank, size, is_async):
    made = []

    def fn(batch):
        alive = sum(reference() is not None for reference in made)
        activations = torch.zeros(len(batch))
        made.append(weakref.ref(activations))
        if len(batch) > 1:
            raise MemoryError
        return [alive]

    async def async_fn(batch):
        return fn(batch)

    gc.disable()
    try:
        results = Channel().imap(async_fn if is_async else fn, range(4), batch_size=4)
        assert [alive async for _, alive in results] == [0] * 4
    finally:
        gc.enable()


@on_ranks(2)
async def test_an_item_that_cannot_travel_costs_no_other_in_its_batch(rank, size):
    async def fn(batch):
        return [threading.Lock() if item == 6 else item for item in batch]

    items = [0, Unloadable(), 2, threading.Lock(), 4, 5, 6, 7]
    results = Channel().imap(fn, items, batch_size=8, return_exceptions=True)
    failed = [result.index async for index, result in results if result != index]
    assert failed == ([] if rank else [1, 3, 6])


@on_ranks(4, fresh=True)
def test_an_item_that_kills_its_process_costs_none_of_its_neighbours(rank, size):
    Channel().barrier().wait()
    fn = (lambda batch: die() if 70 in batch else batch) if rank else None
    got = results_of("imap", fn, range(200), batch_size=32, max_retries=1, return_exceptions=True)
    if rank == 0:
        error = got.pop(70)
        assert got == [*range(70), *range(71, 200)]
        assert (type(error), error.index) == (PeerLostError, 70)
        assert f"Rank {error.ranks[0]} was lost while it held item 70, on its last" in str(error)
        assert "shrink" not in str(error)


@pytest.mark.parametrize("root", [0, None])
@on_ranks(2)
def test_an_items_error_has_its_index_type_and_message(rank, size, root):
    def fn(n):
        if n == 3:
            raise ValueError("too long\nby far")

    got = Channel().map(fn, range(5), root, return_exceptions=True).wait()
    for error in (got[3], pickle.loads(pickle.dumps(got[3]))) if got else ():
        assert type(error) is RemoteError
        assert (error.index, error.type_name, error.message) == (
            3,
            "ValueError",
            "too long\nby far",
        )
        assert f"Item 3 failed on rank {error.ranks[0]} with ValueError: too long\n" in str(error)
    assert got or (rank, root) == (1, 0)


@both_fronts
@on_ranks(3)
def test_an_error_that_ends_the_job_has_its_index_on_every_rank(rank, size, front):
    with pytest.raises((RemoteError, ZeroDivisionError)) as caught:
        results_of(front, lambda batch: [1 / (n - 50) for n in batch], range(99), batch_size=4)
    assert caught.value.index == 50
    assert caught.type is ZeroDivisionError or caught.value.type_name == "ZeroDivisionError"


@on_ranks(2)
def test_an_error_whose_text_is_over_max_bytes_is_shortened(rank, size):
    def fn(n):
        raise KeyError("start" + "\N{SNAKE}" * MIB + "end")

    job = ("imap", fn if rank else None, range(1), Channel(max_bytes=1000))
    errors = results_of(*job, return_exceptions=True)
    with pytest.raises(KeyError if rank else RemoteError) as caught:
        results_of(*job)
    for error in () if rank else (errors[0], caught.value):
        assert (error.index, error.type_name) == (0, "KeyError")
        assert error.message.startswith("'start") and error.message.endswith("end'")


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize(("tiny", "chunksize", "bound"), [(5000, None, 16), (0, 256, 8)])
@on_ranks(3)
def test_max_buffered_bounds_the_results_made_ahead(rank, size, ordered, tiny, chunksize, bound):
    store, length = torch.distributed.group.WORLD.get_group_store(), tiny + 300
    key = f"made {ordered} {tiny} {Channel().broadcast(time.time()).wait()}"

    def fn(n):
        if n < tiny:
            return b""
        store.add(key, 1)
        return bytes(MIB)

    channel, taken, count = Channel(max_buffered=bound * MIB), 0, 0
    results = channel.imap(
        fn if rank else None, range(length), ordered=ordered, chunksize=chunksize
    )
    for _, result in results:
        count += 1
        taken += len(result) // MIB
        if result and taken == 1:
            eventually(lambda: store.add(key, 0) >= bound)
            time.sleep(0.3)  # Without the bound, this is time enough to make hundreds.
        assert not result or store.add(key, 0) - taken <= bound + 2 * size
    assert count == (0 if rank else length)


@on_ranks(1)
def test_errors_that_fill_max_buffered_hold_up_no_earlier_item(rank, size):
    def fn(n):
        time.sleep(0.02)
        return n

    items = [*range(5), *[threading.Lock()] * 20]
    got = results_of("imap", fn, items, Channel(max_buffered=3000), return_exceptions=True)
    assert got[:5] == items[:5] and [error.index for error in got[5:]] == list(range(5, 25))


@pytest.mark.parametrize("nbytes", [1000, 400_000])
@on_ranks(3)
def test_max_bytes_bounds_each_result_and_not_their_sum(rank, size, nbytes):
    channel, count = Channel(max_bytes=2 * nbytes), 3 * MIB // nbytes
    make = lambda n: torch.full((nbytes,), n % 100, dtype=torch.uint8)  # noqa: E731
    assert_same(channel.map(make, range(count), None).wait(), [*map(make, range(count))])
    got = channel.map(bytes, [1, 3 * nbytes, 2], None, return_exceptions=True).wait()
    assert got[::2] == [bytes(1), bytes(2)] and "max_bytes" in got[1].message
    items = [bytes(nbytes)] * count
    got = results_of("imap", list, items, channel, batch_size=8, chunksize=count)
    assert got == ([] if rank else items)


def modes():
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("mode", ["none", "no_grad", "inference_mode"])
@on_ranks(1)
async def test_items_are_read_in_the_modes_of_the_call(rank, size, mode, is_async):
    async def async_items():
        for _ in range(3):
            await asyncio.sleep(0)
            yield modes()

    outside = modes()
    items = async_items() if is_async else (modes() for _ in range(3))
    grad_mode = torch.enable_grad() if mode == "none" else getattr(torch, mode)()
    with grad_mode, torch.autocast("cpu", torch.float16, enabled=mode != "none"):
        expected, results = modes(), Channel().imap(lambda item: (item, modes()), items)
    assert [result async for _, result in results] == [(expected, outside)] * 3


@pytest.mark.parametrize("how", ["break", "error"])
@on_ranks(2)
def test_a_generator_can_be_closed_after_the_loop(rank, size, how):
    is_reading, closed = threading.Event(), []

    def generate():
        try:
            for n in itertools.count():
                yield n
                is_reading.set()
                time.sleep(0.1)
        finally:
            closed.append(threading.current_thread())

    items = generate()
    if how == "break":
        for _ in Channel().imap(abs, items):
            is_reading.wait()
            break
    else:
        with pytest.raises((RemoteError, ZeroDivisionError)):
            list(Channel().imap(lambda n: 1 / n, items))
    items.close()
    assert closed == ([] if rank else [threading.current_thread()])
    assert_in_step()


@pytest.mark.parametrize("how", ["break", "raise"])
@pytest.mark.parametrize("waits_in", ["queue", "sleep", "yield"])
@on_ranks(2)
async def test_an_async_generator_can_be_closed_directly_after_the_loop(rank, size, how, waits_in):
    closed, setting = [], contextvars.ContextVar("setting")

    async def generate():
        token = setting.set(1)
        try:
            while True:
                yield 0
                if waits_in != "yield":
                    await (asyncio.Queue().get() if waits_in == "queue" else asyncio.sleep(0))
        except asyncio.CancelledError:
            setting.reset(token)  # This raises in any other context.
            raise
        finally:
            closed.append(waits_in)

    own_task = asyncio.current_task()
    with contextlib.suppress(LookupError):
        async with contextlib.aclosing(generate()) as items:
            async for _ in Channel().imap(abs, items):
                if how == "raise":
                    raise LookupError
                break
    assert closed == ([] if rank else [waits_in]) and asyncio.current_task() is own_task
    await Channel().barrier()


@on_ranks(1)
async def test_an_async_generators_clean_up_runs_to_its_end_in_its_own_task(rank, size):
    tasks, has_ended = [], asyncio.Event()

    async def generate():
        tasks.append(asyncio.current_task())
        try:
            yield 0
            await asyncio.Event().wait()
        finally:
            tasks.append(asyncio.current_task())
            await asyncio.sleep(0.01)
            has_ended.set()

    async for _ in Channel().imap(abs, generate()):
        break
    await asyncio.wait_for(has_ended.wait(), 20)
    assert tasks[0] is tasks[1] is not asyncio.current_task()


@pytest.mark.parametrize("start", [asyncio.create_task, asyncio.gather], ids=["task", "gather"])
@on_ranks(1)
async def test_an_async_generators_clean_up_follows_that_of_the_task_it_awaits(rank, size, start):
    ended, has_ended = [], asyncio.Event()

    async def fetch():
        try:
            await asyncio.Event().wait()
        finally:
            ended.append("task")

    async def generate():
        try:
            yield 0
            await start(fetch())
        finally:
            ended.append("generator")
            has_ended.set()

    async for _ in Channel().imap(abs, generate()):
        break
    await asyncio.wait_for(has_ended.wait(), 20)
    assert ended == ["task", "generator"]


@on_ranks(1)
async def test_the_program_may_await_what_its_generators_clean_up_awaits(rank, size):
    closing, has_ended = asyncio.Event(), asyncio.Event()
    producer = asyncio.create_task(closing.wait())

    async def generate():
        try:
            yield 0
            await asyncio.Event().wait()
        finally:
            closing.set()
            await producer
            has_ended.set()

    async for _ in Channel().imap(abs, generate()):
        break
    assert await producer
    await asyncio.wait_for(has_ended.wait(), 20)


@on_ranks(1)
def test_leaving_the_loop_does_not_wait_for_a_source_that_is_blocked(rank, size):
    requests = queue.SimpleQueue()
    requests.put(-1)
    for pair in Channel().imap(abs, iter(requests.get, None)):
        assert pair == (0, 1)
        break
    requests.put(None)


@on_ranks(2)
def test_wrong_options(rank, size):
    for name, value, kind in [
        ("batch_size", 0, ValueError),
        ("batch_size", 1.5, TypeError),
        ("item_timeout", 0, ValueError),
        ("item_timeout", float("nan"), ValueError),
        ("item_timeout", "1", TypeError),
    ]:
        for call in (Channel().map, Channel().imap):
            with pytest.raises(kind, match=name):
                call(str, [], **{name: value})
    assert_in_step()
