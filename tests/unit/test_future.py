"""Future, in a group of one."""

import asyncio
import datetime
import gc
import os
import signal
import threading
import time
import weakref

import pytest
import torch

import asyncobj
from asyncobj import Channel, Future
from tests.support.objects import Unloadable, Unpicklable
from tests.support.ranks import eventually


def test_torch_takes_it_as_its_own():
    futures = [Channel().all_gather(i) for i in range(3)]
    assert isinstance(futures[0], torch.futures.Future)
    assert torch.futures.wait_all(futures) == [[0], [1], [2]]
    assert [f.wait() for f in torch.futures.collect_all(futures).wait()] == [[0], [1], [2]]
    with pytest.raises(KeyError, match="will not load"):
        torch.futures.wait_all([*futures, Channel().broadcast(Unloadable())])


def test_ctrl_c_interrupts_a_wait():
    future = Future()

    def interrupt():
        eventually(lambda: future._promise._wakers)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        future.wait()
    signal.signal(signal.SIGINT, previous)
    future.set_result(1)
    assert future.wait() == 1


def test_then_keeps_the_class_and_the_type_of_an_error():
    chained = Channel().broadcast(1).then(lambda f: f.value() + 1).then(lambda f: f.value() * 5)
    assert type(chained) is Future and chained.wait() == 10
    for error in (KeyError("k"), SystemExit(3)):
        source = Future()
        chained = source.then(lambda f: f.value()).then(lambda f: f.wait())
        source.set_exception(error)
        with pytest.raises(type(error)):
            chained.wait()


def test_a_second_completion_is_refused_and_corrupts_nothing():
    future = Future()
    future.set_result(1)
    with pytest.raises(RuntimeError, match="once"):
        future.set_exception(KeyError())
    assert future.wait() == 1 and torch.futures.wait_all([future]) == [1]


def test_a_backlog_of_callbacks_does_not_come_before_unpickling():
    source = Future()
    backlog = [source.then(lambda _: time.sleep(0.002)) for _ in range(300)]
    source.set_result(None)
    assert Channel().broadcast(torch.ones(1)).wait() == 1
    assert not backlog[-1].done()
    torch.futures.wait_all(backlog)


def test_only_a_failure_that_nobody_read_is_logged(caplog):
    with pytest.raises(KeyError):
        Channel().broadcast(Unpicklable(KeyError("was read"))).wait()
    with pytest.raises(KeyError):
        torch.futures.wait_all([Channel().broadcast(Unpicklable(KeyError("was read")))])
    Channel().broadcast(Unpicklable(KeyError("was dropped")))
    asyncobj.close()
    gc.collect()
    (line,) = [line for line in caplog.messages if "KeyError" in line]
    assert "was dropped" in line and __file__ in line


def test_a_failed_future_does_not_leak_its_readers_frames():
    def read():
        local = torch.ones(1)
        future = Channel().broadcast(Unloadable())
        with pytest.raises(KeyError):
            future.wait()
        return weakref.ref(local)

    local = read()
    asyncobj.close()
    gc.collect()
    assert local() is None


def test_a_result_is_freed_without_the_cyclic_collector():
    gc.disable()
    try:
        result = weakref.ref(Channel().broadcast(torch.ones(10**5)).wait())
        eventually(lambda: result() is None, limit=5)
    finally:
        gc.enable()


def test_await_works_in_any_loop_again_and_again_and_holds_no_thread():
    future = Future()

    async def abandon_many():
        threads = threading.active_count()
        tasks = [asyncio.ensure_future(future) for _ in range(100)]
        await asyncio.sleep(0)
        assert threading.active_count() <= threads
        return tasks

    async def complete():
        asyncio.get_running_loop().call_soon(future.set_result, 7)
        return await future, await future

    assert all(task.cancelled() for task in asyncio.run(abandon_many()))
    assert not future.done() and not future._promise._wakers
    assert asyncio.run(complete()) == (7, 7)


def test_result_and_exception_are_as_in_concurrent_futures():
    future = Future()
    for read in (future.result, future.exception):
        with pytest.raises(TimeoutError):
            read(timeout=0)
    future.set_exception(KeyError("k"))
    assert isinstance(future.exception(), KeyError)
    with pytest.raises(KeyError):
        future.result()


@pytest.mark.parametrize("timeout", [datetime.timedelta.max, 1e300])
def test_the_longest_timeouts_do_not_overflow(timeout):
    future = Future()
    threading.Timer(0.05, future.set_result, [1]).start()
    assert list(asyncobj.as_completed([future], timeout)) == [future]
    channel = Channel(timeout=timeout)
    threading.Timer(0.1, channel.send, [2, 0]).start()
    assert channel.recv(0).wait(timeout) == 2
    assert list(channel.imap(str, [1])) == [(0, "1")]
    assert 0 in channel.stacks(timeout=timeout).wait()
    asyncobj.close(timeout=timeout)
