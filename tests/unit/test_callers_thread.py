"""What runs during unpickling sees the caller's world, and nothing is held longer than needed."""

import copyreg
import gc
import pickle
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

import asyncobj
from asyncobj import Channel
from tests.support.launch import environment
from tests.support.objects import Unloadable, assert_same
from tests.support.ranks import eventually

FORMS = {
    "blocking": lambda obj: asyncobj.all_gather_object(out := [None], obj) or out[0],
    "asynchronous": lambda obj: Channel().broadcast(obj).wait(20),
    "message": lambda obj: (Channel().send(obj, 0), Channel().recv(0).wait(20))[1],
}
each_form = pytest.mark.parametrize("form", FORMS)


def write_modules(folder, monkeypatch, **sources):
    monkeypatch.syspath_prepend(folder)
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source)
        monkeypatch.delitem(sys.modules, name, raising=False)


class Named:
    """Unpickles as a call of a function in a module that need not have been imported."""

    def __init__(self, module, function):
        self.pickled = f"c{module}\n{function}\n)R.".encode()

    def __reduce__(self):
        return pickle.loads, (self.pickled,)


@each_form
def test_an_objects_module_may_import_the_module_that_is_calling(form, tmp_path, monkeypatch):
    calling = (
        f"from {__name__} import FORMS, Named\ngot = FORMS[{form!r}](Named('other', 'make'))\n"
    )
    other = "import calling\ndef make(): return 'made'\n"
    write_modules(tmp_path, monkeypatch, calling=calling, other=other)
    assert __import__("calling").got == "made"


@pytest.mark.parametrize(
    "start", ["Channel().broadcast(obj)", "Channel().send(obj, 0) and Channel().recv(0)"]
)
def test_ctrl_c_in_an_importer_that_is_unpickling_harms_nothing(start, tmp_path, monkeypatch):
    calling = (
        f"from {__name__} import Channel, Named, pytest\n"
        "obj = Named('other', 'make')\n"
        f"future = {start}\n"
        "pytest.raises(KeyboardInterrupt, future.wait, 20)\n"
        "got = future.wait(20)\n"
    )
    other = (
        "interrupts = [KeyboardInterrupt()]\n"
        "def make():\n"
        "    if interrupts: raise interrupts.pop()\n"
        "    return 'made'\n"
    )
    write_modules(tmp_path, monkeypatch, calling=calling, other=other)
    assert __import__("calling").got == "made"


def test_no_object_sees_a_module_that_is_half_imported(tmp_path, monkeypatch):
    source = (
        "import time\n"
        "class Thing:\n"
        "    def __setstate__(self, state): self.value = READY\n"
        "time.sleep(0.5)\n"
        "READY = 'ready'\n"
    )
    write_modules(tmp_path, monkeypatch, slow_to_import=source)
    thing = __import__("slow_to_import").Thing()
    thing.value = "unset"
    channel = Channel(name="slow import")
    torch.futures.wait_all([channel.send(thing, 0) for _ in range(2)])
    del sys.modules["slow_to_import"]
    assert [f.wait().value for f in [channel.recv(0), channel.recv(0)]] == ["ready", "ready"]


def filled(value):
    return torch.nn.Parameter(torch.zeros(1)).copy_(value), threading.get_ident()


class Filled:
    def __reduce__(self):
        return filled, (torch.ones(1),)


@each_form
def test_unpickling_has_the_callers_grad_mode(form):
    with torch.no_grad():
        weight, thread = FORMS[form](Filled())
    assert weight == 1 and (thread == threading.get_ident()) == (form == "blocking")
    with pytest.raises(RuntimeError, match="leaf"):
        FORMS[form](Filled())


class Registered(torch.Tensor):
    pass


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_reducer_registered_with_copyreg_is_used(weights_only, monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, Registered, lambda tensor: (set, ([len(tensor)],)))
    obj = torch.ones(3).as_subclass(Registered)
    assert Channel(weights_only=weights_only).broadcast(obj).wait() == {3}


def from_buffer(arrived):
    return bytearray(memoryview(arrived).obj)


class Lender(bytearray):
    def __reduce_ex__(self, protocol):
        return from_buffer, (pickle.PickleBuffer(self),)


@pytest.mark.parametrize("length", [10, 5000, 10**6])
def test_a_lent_buffer_arrives_with_an_object_of_its_own_size(length):
    assert Channel().broadcast(Lender(b"x" * length)).wait() == b"x" * length


def test_big_endian_arrays_stay_so():
    arrays = [np.arange(length, dtype=">f8") for length in (3, 5000)]
    assert_same(Channel().broadcast(arrays).wait(), arrays)


@pytest.fixture
def no_cyclic_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("read", [lambda f: f.wait(), lambda f: torch.futures.wait_all([f]), id])
@pytest.mark.parametrize("is_message", [False, True])
def test_a_dropped_result_is_freed_however_it_was_read(read, is_message, no_cyclic_collector):
    channel, obj, seen = Channel(), torch.ones(10**6), []
    future = channel.send(obj, 0) and channel.recv(0) if is_message else channel.broadcast(obj)
    future.add_done_callback(lambda done: seen.append(weakref.ref(done.value().untyped_storage())))
    read(future)
    del future
    eventually(lambda: seen and seen[0]() is None, limit=5)


@pytest.mark.parametrize("bad", [threading.Lock, Unloadable])
@pytest.mark.parametrize("form", [*FORMS, "never read"])
def test_the_object_of_a_failed_call_is_freed(form, bad, no_cyclic_collector, caplog):
    def call():
        tensor = torch.ones(10**6)
        try:
            FORMS.get(form, Channel(copy=False).broadcast)([tensor, bad()])
        except (TypeError, KeyError, asyncobj.RemoteError):
            return weakref.ref(tensor)
        assert form == "never read"
        return weakref.ref(tensor)

    tensor = call()
    eventually(lambda: tensor() is None, limit=5)


def test_a_call_over_max_bytes_leaves_no_complaint_behind():
    program = (
        "import asyncobj, contextlib, gc\n"
        "with contextlib.suppress(ValueError):\n"
        "    asyncobj.Channel(max_bytes=9).broadcast('x' * 99).wait()\n"
        "gc.collect()"
    )
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")


def test_no_call_looks_at_other_threads_stacks(monkeypatch):
    """A garbage collection inside `sys._current_frames` freezes some releases of Python 3.11."""
    looks = []
    monkeypatch.setattr(sys, "_current_frames", lambda: looks.append(None) or {})
    for form in FORMS.values():
        assert form(torch.ones(1)) == 1
    assert not looks


def test_calls_with_tensors_go_on_beside_threads_that_make_garbage():
    program = (
        "import asyncobj, gc, threading, torch\n"
        "class Cycle:\n"
        "    def __init__(self): self.me, self.local = self, threading.local()\n"
        "def work(name):\n"
        "    for _ in range(300):\n"
        "        Cycle()\n"
        "        assert asyncobj.Channel(name=name).broadcast(torch.ones(1)).wait() == 1\n"
        "gc.set_threshold(5)\n"
        "threads = [threading.Thread(target=work, args=(name,)) for name in 'abcd']\n"
        "[thread.start() for thread in threads], [thread.join() for thread in threads]\n"
    )
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")
