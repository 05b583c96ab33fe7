"""With no process group there is one rank, unless the program plainly has several."""

import os

import pytest
import torch.distributed as dist

import asyncobj
from asyncobj import Channel
from tests.support.every_call import CALLS, TORCH_STYLE_CALLS
from tests.support.launch import torchrun
from tests.support.processes import run_processes

QUESTIONS = [
    lambda channel: channel.rank,
    lambda channel: channel.size,
    lambda channel: channel.members,
    lambda channel: channel.pending(),
]


def assert_refuses(channel, match):
    for use in CALLS + QUESTIONS:
        with pytest.raises(ValueError, match=match):
            use(channel)
    assert repr(channel) == "<asyncobj.Channel '', no process group>"
    asyncobj.close(channel)
    asyncobj.close()


def assert_world_size_refuses(channel):
    match = "WORLD_SIZE is 2.*init_process_group"
    assert_refuses(channel, match)
    for call in TORCH_STYLE_CALLS:
        with pytest.raises(ValueError, match=match):
            call(None)
    with asyncobj.patch_torch(max_buffered=2**20), pytest.raises(ValueError, match=match):
        dist.all_gather_object([None, None], 1)


def under_torchrun():
    channel = Channel(max_buffered=2**20)
    assert_world_size_refuses(channel)
    dist.init_process_group("gloo")
    assert channel.all_reduce(1).wait() == channel.size == 2
    dist.destroy_process_group()
    assert_refuses(channel, "2 ranks, which has been destroyed")
    assert_world_size_refuses(Channel())
    print("all were refused")


def test_under_torchrun_before_init_and_after_destroy():
    assert torchrun(2, "-m", __name__).count("all were refused") == 2


@pytest.mark.parametrize("world_size", ["1", "0", "", "many"])
def test_any_other_world_size_gives_one_rank(world_size, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", world_size)
    channel = Channel()
    assert (channel.rank, channel.size, channel.all_reduce(1).wait()) == (0, 1, 1)
    assert repr(channel) == "<asyncobj.Channel '', rank 0 of 1>"


def test_a_group_that_is_given_needs_no_default_one(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    channel = Channel(dist.ProcessGroup(dist.HashStore(), 0, 1))
    assert channel.all_reduce(1).wait() == channel.size == 1
    asyncobj.close(channel)


def loses_its_default_group(rank, size, folder):
    os.environ.pop("WORLD_SIZE", None)
    called, asked, only_shown = Channel(), Channel(), Channel()
    assert called.all_reduce(1).wait() == 1
    dist.init_process_group("gloo", f"file://{folder}/first", rank=rank, world_size=size)
    assert called.all_reduce(1).wait() == asked.size == 2
    assert repr(only_shown) == f"<asyncobj.Channel '', rank {rank} of 2>"
    asyncobj.all_gather_object([None, None], 1)
    pending = called.all_gather(rank)
    dist.destroy_process_group()
    assert pending.wait() == [0, 1]
    for channel in (called, asked):
        assert_refuses(channel, "2 ranks, which has been destroyed.*init_process_group")
    assert only_shown.all_reduce(1).wait() == Channel().all_reduce(1).wait() == 1
    asyncobj.all_gather_object(out := [None], "alone")
    assert out == ["alone"]

    dist.init_process_group("gloo", f"file://{folder}/second", rank=rank, world_size=size)
    assert called.all_reduce(1).wait() == 2
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert called.all_reduce(1).wait() == 1
    dist.destroy_process_group()
    assert called.all_reduce(1).wait() == 1


def test_a_channel_refuses_while_its_default_group_is_gone(tmp_path):
    assert run_processes(2, loses_its_default_group, tmp_path) == [0, 0]


if __name__ == "__main__":
    under_torchrun()
