"""The code of docs/recipes.md, as it stands there."""

import ast
import asyncio
import itertools
import os
import re
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from asyncobj import Channel, PeerLostError, RemoteError
from tests.support.launch import ROOT, run
from tests.support.ranks import die, eventually, is_posted, on_ranks, post, until


def follow(title, **names):
    return follow_in(title, names)


def follow_in(title, names):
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
def test_a_stream(rank, size):
    written = {}
    names = {"read_prompts": lambda: iter("12x4"), "write": written.__setitem__}
    follow("Evaluate a stream", predict=int, **names)
    assert rank or (type(written.pop(2)), written) == (RemoteError, {0: 1, 1: 2, 3: 4})


@on_ranks(3, fresh=True)
def test_a_model_that_makes_collectives(rank, size):
    def model(batch):
        dist.all_reduce(torch.ones(1))
        return batch.upper()

    names = follow("Evaluate a model that makes collectives", model=model, batches="abcdefg")
    assert list(names["outputs"].items()) == ([] if rank else list(enumerate("ABCDEFG")))


async def serve_clients_that_give_up(rank):
    async def answer(request):
        if request % 3 == 0:
            await asyncio.Event().wait()  # Unless these are cancelled, they fill every rank.
        return 100 // (request - 7)

    async def client(request):
        try:
            return await asyncio.wait_for(names["ask"](request), 20 if request % 3 else 0.02)
        except asyncio.TimeoutError:
            return None
        except RemoteError:
            return "failed"

    names = follow("Serve requests", answer=answer)
    serving = asyncio.create_task(names["serve"]())
    if rank == 0:
        for first in (0, 90):
            requests = range(first, first + 90)
            assert await asyncio.gather(*map(client, requests)) == [
                None if n % 3 == 0 else "failed" if n == 7 else 100 // (n - 7) for n in requests
            ]
        names["requests"].put_nowait(None)
    await serving
    assert not names["replies"]


@on_ranks(3)
async def test_a_server_whose_clients_give_up(rank, size):
    await serve_clients_that_give_up(rank)


async def test_a_server_in_a_single_process():
    await serve_clients_that_give_up(0)


@on_ranks(3)
def test_rollouts(rank, size):
    learnt, model = [], torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(model.weight)

    def learn(rollout):
        learnt.append(rollout)
        torch.nn.init.constant_(model.weight, len(learnt))

    def roll_out():
        assert model.weight == names["version"]
        if (count := next(counts)) == 2:
            eventually(lambda: names["weights"].version)
        return rank, count

    counts, names = itertools.count(), {"steps": 5, "model": model}
    follow_in("Feed a learner", names := names | {"roll_out": roll_out, "learn": learn})
    assert sorted(learnt) == [(src, n) for src in (1, 2) for n in range(5 * (rank == 0))]
    assert model.weight > 0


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


@pytest.mark.parametrize("signalled_at", [{1: 20}, {0: 21, 2: 20}, {}])
@on_ranks(3)
def test_preemption(rank, size, signalled_at):
    steps, saved, handler = itertools.count(), [], signal.getsignal(signal.SIGTERM)

    def train_step():
        step = next(steps)
        time.sleep(0.003 * (step % size == rank))  # The ranks take turns at being the slow one.
        if signalled_at.get(rank) == step:
            signal.raise_signal(signal.SIGTERM)

    follow(
        "Checkpoint on preemption", steps=40, train_step=train_step, save_checkpoint=saved.append
    )
    signal.signal(signal.SIGTERM, handler)
    assert (saved, next(steps)) == (([22], 23) if signalled_at else ([], 40))


def test_testing():
    follow("Test your own code")["test_accuracy"]()


@on_ranks(3)
def test_the_watchdog(rank, size):
    printed = []

    def train_step():
        eventually(lambda: is_posted("printed"))

    def record(text):
        printed.append(text)
        if len(printed) == size:
            post("printed")

    names = {"steps": 1, "seconds_per_step": 0.5, "train_step": train_step, "print": record}
    follow("Print every rank's stack when a step takes too long", **names)
    assert ["in train_step" in text for text in printed] == ([] if rank else [True] * size)


@on_ranks(3)
def test_the_slow_rank(rank, size):
    load_batch = partial(time.sleep, 0.05 * (rank == 1))
    names = follow("Find the rank that is usually slow", steps=7, load_batch=load_batch)
    assert names["slowest"].most_common(1)[0][0] == 1


@on_ranks(3, fresh=True, hosts_store=False)
def test_the_survivors_when_no_rank_dies(rank, size):
    names = follow("Go on with the survivors", steps=5, count=lambda step: step)
    assert (names["totals"], names["group"].size()) == ([0, 3, 6, 9, 12], 3)


@on_ranks(3, fresh=True, hosts_store=False)
def test_the_survivors_when_only_one_sees_a_death_in_the_last_barrier(rank, size):
    real = Channel.barrier

    def barrier(channel):
        done = real(channel)
        if channel.size == size:
            done.wait()
            post(f"past {rank}")
            for other in range(size):
                until(f"past {other}")
            if rank == 2:
                die()
            if rank == 1:
                eventually(lambda: channel.lost)
                raise PeerLostError(ranks=[2])
        return done

    Channel.barrier = barrier
    names = follow("Go on with the survivors", steps=5, count=lambda step: step)
    dist.all_reduce(total := torch.ones(1), group=names["group"])
    assert (names["totals"], names["channel"].members, total) == ([0, 3, 6, 9, 12], [0, 1], 2)


SURVIVING = """
import os, pathlib, threading
import torch, torch.distributed as dist
from tests.real_ranks.test_recipes import follow
from tests.support.ranks import die

dist.init_process_group("gloo")
rank = dist.get_rank()

def count(step):
    if (rank, step) == (0, 20):
        threading.Timer(0.002, die).start()
    if (rank, step) in [(0, 100), (2, 150)]:
        die()
    return 10**rank

names = follow("Go on with the survivors", steps=200, count=count)
dist.all_reduce(total := torch.tensor(10**rank), group=names["group"])
pathlib.Path(f"{rank}.out").write_text(repr((names["totals"], total.item())))
dist.barrier(names["group"])
"""


@pytest.mark.slow
def test_the_survivors_under_their_launch_command(tmp_path):
    command = re.search(r"```sh\n(.*?)```", (ROOT / "docs" / "recipes.md").read_text(), re.DOTALL)[
        1
    ]
    (tmp_path / "train.py").write_text(SURVIVING)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    script = command.replace("torchrun", "torchrun --standalone --local-addr 127.0.0.1")
    output = run("timeout", 150, "sh", "-c", script, cwd=tmp_path, PATH=path)
    assert sorted(file.name for file in tmp_path.glob("*.out")) == ["1.out", "3.out"], output
    (text,) = {file.read_text() for file in tmp_path.glob("*.out")}
    totals, total = ast.literal_eval(text)
    assert [key for key, _ in itertools.groupby(totals)] == [1111, 1110, 1010]
    assert (len(totals), total) == (200, 1010)
