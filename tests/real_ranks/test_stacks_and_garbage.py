"""Reading the threads' stacks is safe beside the garbage collector, and leaves it as it was."""

import contextlib
import gc
import sys
import threading
import time
import weakref

import pytest

from asyncobj import Channel
from tests.support.ranks import on_ranks


@contextlib.contextmanager
def repeated_on_threads(*functions):
    stop = threading.Event()

    def repeat(function):
        while not stop.is_set():
            function()

    threads = [threading.Thread(target=repeat, args=(function,)) for function in functions]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def recurse(depth=50, at_the_bottom=lambda: time.sleep(0)):
    return recurse(depth - 1, at_the_bottom) if depth else at_the_bottom()


@on_ranks(1, fresh=True)
def test_threads_that_return_during_a_collection_do_no_harm(rank, size):
    """Python 3.11 crashes if such a collection has started while it made one of their frames."""
    is_deep, may_return = threading.Event(), threading.Event()

    def wait_at_the_bottom():
        is_deep.set()
        may_return.wait()

    def let_the_thread_return(phase, info):
        if threading.current_thread().name == "asyncobj-io":
            may_return.set()
            thread.join()

    Channel().stacks(timeout=60).wait()
    thread = threading.Thread(target=recurse, args=(800, wait_at_the_bottom))
    thread.start()
    is_deep.wait()
    gc.collect(0)
    gc.set_threshold(400)  # The next collection is due halfway through the thread's frames.
    gc.callbacks.append(let_the_thread_return)
    assert "in wait_at_the_bottom" in Channel().stacks(timeout=60).wait()[0]
    assert gc.isenabled() and gc.get_threshold()[0] == 400
    may_return.set()


@on_ranks(1, fresh=True)
def test_another_thread_never_finds_its_setting_of_the_collector_changed(rank, size):
    seen = set()

    def switch_and_look():
        gc.disable()
        time.sleep(0)
        seen.add(("off", gc.isenabled()))
        gc.enable()
        time.sleep(0)
        seen.add(("on", gc.isenabled()))

    sys.setswitchinterval(1e-6)
    with repeated_on_threads(switch_and_look, recurse):
        for _ in range(200):
            Channel().stacks(timeout=60).wait()
    assert seen == {("off", False), ("on", True)}


@pytest.mark.parametrize("is_on", [True, False])
@on_ranks(1, fresh=True)
def test_the_collector_is_as_it_was_if_the_stacks_cannot_be_read(rank, size, is_on):
    settings = []

    def refuse(event, args):
        if event == "sys._current_frames":
            settings.append(gc.isenabled())
            raise PermissionError("this program allows no look at its stacks")

    if not is_on:
        gc.disable()
    sys.addaudithook(refuse)
    assert Channel().stacks(timeout=0.1).wait() == {0: None}
    assert settings == [False] and gc.isenabled() == is_on


@on_ranks(1, fresh=True)
def test_reading_the_stacks_keeps_no_variable_alive(rank, size):
    def ask():
        variable = threading.Event()
        assert "in ask" in Channel().stacks(timeout=60).wait()[0]
        return weakref.ref(variable)

    gc.disable()
    assert ask()() is None
