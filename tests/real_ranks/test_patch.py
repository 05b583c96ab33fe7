"""patch_torch."""

import functools
import importlib.metadata
import pickle
import sys
import types

import pytest
import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel, DeadlineError, patch_torch
from tests.support.ranks import on_ranks, post, until

NAMES = [name for name in asyncobj.__all__ if "_object" in name]
ORIGINALS = {name: getattr(dist, name) for name in NAMES}


def gathered_device(call, **kwargs):
    call(out := [None], torch.ones(1), **kwargs)
    return out[0].device.type


def test_every_way_to_the_six_calls_is_covered_and_then_restored(monkeypatch):
    early, late = types.ModuleType("early"), types.ModuleType("late")
    for module in (early, late):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    imports = f"from torch.distributed import {', '.join(NAMES)}, gather_object as renamed"
    exec(imports, vars(early))
    modules = [dist, dist.distributed_c10d, early, late]
    with patch_torch():
        exec(imports, vars(late))
        assert len(NAMES) == 6 and early.renamed is dist.gather_object
        for name in NAMES:
            (function,) = {getattr(module, name) for module in modules}
            assert function.__module__.startswith("asyncobj") and function.__name__ == name
    assert all(getattr(m, name) is ORIGINALS[name] for m in modules for name in NAMES)
    assert early.renamed is late.renamed is ORIGINALS["gather_object"]


def with_wraps(function, seen):
    @functools.wraps(function)
    def traced(*args, **kwargs):
        seen.append(1)
        return function(*args, **kwargs)

    return traced


def without_wraps(function, seen):
    return lambda *args, **kwargs: seen.append(1) or function(*args, **kwargs)


def twice(function, seen):
    return with_wraps(without_wraps(function, []), seen)


def opaque(function, seen):
    return functools.partial(function)


@pytest.mark.parametrize("wrap", [with_wraps, without_wraps, twice, opaque])
@pytest.mark.parametrize("where", ["distributed", "c10d", "both"])
def test_a_call_that_a_tracer_has_wrapped_is_patched_too(monkeypatch, wrap, where):
    early, seen, stock = types.ModuleType("early"), [], ORIGINALS["all_gather_object"]
    monkeypatch.setitem(sys.modules, "early", early)
    early.all_gather_object, early.own = stock, with_wraps(stock, [])
    wrapper, homes = wrap(stock, seen), {"distributed": dist, "c10d": dist.distributed_c10d}
    for home in homes.values() if where == "both" else [homes[where]]:
        monkeypatch.setattr(home, "all_gather_object", wrapper)
    modules = [early, *homes.values()]
    before = [module.all_gather_object for module in modules]
    with patch_torch(map_location="meta"):
        # Torch's own call would fail, since there is no process group.
        for call in [early.own, *(module.all_gather_object for module in modules)]:
            assert gathered_device(call) == "meta"
    assert len(seen) == (0 if wrap is opaque else 1 + (where == "both"))
    assert [module.all_gather_object for module in modules] == before
    with pytest.raises(ValueError, match="not been initialized"):
        gathered_device(wrapper)


def test_the_patched_calls_can_be_pickled():
    with patch_torch():
        for name in NAMES:
            assert pickle.loads(pickle.dumps(getattr(dist, name))) is getattr(dist, name)


def test_odd_entries_among_the_modules_are_left_alone(monkeypatch):
    class Lazy(types.ModuleType):
        def __getattribute__(self, name):
            touched.append(name)
            return super().__getattribute__(name)

    touched = []
    monkeypatch.setitem(sys.modules, "lazy", Lazy("lazy"))
    monkeypatch.setitem(sys.modules, "blocked", None)
    with patch_torch():
        assert not touched


def test_the_options_apply_to_torchs_calls_only():
    with patch_torch(map_location="meta"):
        assert gathered_device(dist.all_gather_object) == "meta"
        assert gathered_device(dist.all_gather_object, map_location="cpu") == "cpu"
        assert gathered_device(dist.all_gather_object, group=Channel()) == "cpu"
        assert gathered_device(asyncobj.all_gather_object) == "cpu"
        assert Channel().broadcast(torch.ones(1)).wait().device.type == "cpu"


def test_a_second_call_replaces_the_options_and_each_undoes_itself():
    with patch_torch(map_location="meta"):
        held = dist.all_gather_object
        with pytest.raises(KeyError), patch_torch(timeout=5):
            assert gathered_device(held) == gathered_device(dist.all_gather_object) == "cpu"
            raise KeyError
        assert gathered_device(dist.all_gather_object) == "meta"
    assert dist.all_gather_object is ORIGINALS["all_gather_object"]


def test_the_patch_holds_without_being_entered():
    undo = patch_torch()
    try:
        assert dist.all_gather_object([None], 1, async_op=True).wait() == [1]
    finally:
        undo.__exit__(None, None, None)


@pytest.mark.parametrize("options", [{"group": None}, {"colour": 1}, {"transport": "post"}])
def test_wrong_options_patch_nothing(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        patch_torch(**options)
    assert dist.gather_object is ORIGINALS["gather_object"]


@pytest.mark.parametrize("transport", ["host", "group"])
@on_ranks(3)
def test_patched_calls_pair_with_asyncobjs_own(rank, size, transport):
    group = dist.new_group([1, 2])
    if rank == 0:
        return
    with patch_torch(transport=transport):
        # Torch's own calls could not pair with those of rank 2.
        calls, on = (dist, group) if rank == 1 else (asyncobj, Channel(group, transport=transport))
        calls.all_gather_object(everyones := [None] * 2, rank, on)
        calls.gather_object(rank, gathered := [None] * 2 if rank == 2 else None, 2, group=on)
        calls.broadcast_object_list(copied := [rank], 2, on)
        calls.scatter_object_list(mine := [None], ["one", "two"], src=1, group=on)
        assert (everyones, gathered) == ([1, 2], [1, 2] if rank == 2 else None)
        assert (copied, mine) == ([2], ["one" if rank == 1 else "two"])
        if rank == 1:
            calls.send_object_list(["ping"], 2, on)
        assert calls.recv_object_list(mine, 3 - rank, on) == 3 - rank
        if rank == 2:
            calls.send_object_list(mine, 1, on)
        assert mine == ["ping"]
    asyncobj.close(group)


@on_ranks(3)
def test_the_patchs_timeout_names_a_late_rank(rank, size):
    Channel().barrier().wait()
    if rank == 2:
        return until("gave up 0"), until("gave up 1")
    with patch_torch(timeout=0.2), pytest.raises(DeadlineError, match=r"test_patch\.py") as caught:
        dist.all_gather_object([None] * size, rank)
    post(f"gave up {rank}")
    assert 2 in caught.value.ranks


def test_the_version_is_the_installed_one():
    assert asyncobj.__version__ == importlib.metadata.version("asyncobj")
    assert not hasattr(asyncobj, "__author__")
