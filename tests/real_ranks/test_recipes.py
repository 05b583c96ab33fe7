"""The code of docs/recipes.md, as it stands there."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from asyncobj import Channel, PeerLostError
from tests.support.launch import ROOT
from tests.support.ranks import die, on_ranks


def follow(title, **names):
    page = (ROOT / "docs" / "recipes.md").read_text()
    for heading in ("Recipes", title):
        exec(re.search(rf"# {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1], names)
    return names


@on_ranks(3)
def test_logging(rank, size):
    losses, logged = iter(range(rank, 99)), []
    follow("Log every step", steps=30, train_step=lambda: next(losses), log=logged.append)
    assert logged == [{"loss": step + 1} for step in range(30)]


@on_ranks(3)
def test_evaluation(rank, size):
    names = follow("Evaluate", predict=str.upper, dataset="abcdefg")
    assert names["predictions"] == (None if rank else list("ABCDEFG"))


@on_ranks(3)
def test_rollouts(rank, size):
    learnt = []
    follow("Feed a learner", steps=5, roll_out=lambda: rank, learn=learnt.append)
    assert sorted(learnt) == ([] if rank else [1] * 5 + [2] * 5)


@pytest.mark.slow
@on_ranks(3, fresh=True)
def test_a_background_checkpoint(rank, size, tmp_path):
    def train_step():
        dist.all_reduce(gradient := torch.ones(100))
        assert gradient.sum() == 100 * size

    names = {"state": {"weight": torch.arange(9)}, "folder": tmp_path, "steps": 200}
    follow("Save a checkpoint in the background", train_step=train_step, **names)
    dcp.load(loaded := {"weight": torch.zeros(9, dtype=torch.int64)}, checkpoint_id=tmp_path)
    assert loaded["weight"].tolist() == list(range(9))


@on_ranks(3, fresh=True)
def test_survivors(rank, size):
    channel = Channel()
    channel.barrier().wait()
    if rank == 1:
        channel.recv(0).wait(), channel.recv(2).wait()
        die()
    channel.send("past the barrier", 1)
    with pytest.raises(PeerLostError):
        channel.recv(1).wait()
    names = follow("Go on with the survivors", count=rank + 1)
    assert (names["total"], names["survivors"]) == (4, [0, 2])
