"""Long and large runs, outside CI: python -m tests.support.soak [mixed] [huge] [cut]

`huge` needs 12 GiB of memory. `cut` needs root and iproute2.
"""

import collections
import os
import random
import sys
import tempfile
import time
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from asyncobj import Channel, DeadlineError, RemoteError
from tests.real_ranks.test_lifecycle import held, resident_bytes
from tests.support import ranks
from tests.support.namespaces import Network
from tests.support.objects import Unpicklable

CALLS = int(os.environ.get("SOAK_CALLS", 100_000))
SIZE = 4


def parcel(step, src, nbytes):
    data = torch.randint(256, (nbytes,), dtype=torch.uint8)
    return step, src, data if nbytes > 50 else data.numpy().tobytes(), zlib.crc32(data.numpy())


def check(future, step, sources):
    if sources == "fails":
        try:
            future.wait()
        except (RemoteError, KeyError):
            return
        raise AssertionError(f"step {step} should have failed")
    result = future.wait()
    parcels = result if isinstance(result, list) else [result] * (result is not None)
    assert [entry[:2] for entry in parcels] == [(step, src) for src in sources]
    for _, _, data, checksum in parcels:
        assert zlib.crc32(data if isinstance(data, bytes) else data.numpy()) == checksum


def random_call(rng, channel, step, rank):
    """Make a call, and return its future with the ranks whose parcels it must give."""
    kind, root, everyone = rng.random(), rng.randrange(SIZE), range(SIZE)
    mine = parcel(
        step, rank, rng.choices([20, 3000, 100_000, 2 * 10**6], [900, 80, 18, 2])[0] + rank
    )
    if kind < 0.002:
        return channel.all_gather(Unpicklable(KeyError()) if rank == root else mine), "fails"
    if kind < 0.3:
        return channel.all_gather(mine), everyone
    if kind < 0.45:
        return channel.gather(mine, root), everyone if rank == root else []
    if kind < 0.6:
        return channel.broadcast(mine, root), [root]
    if kind < 0.7:
        return channel.scatter([mine] * SIZE, root), [root]
    if kind < 0.8:
        return channel.all_to_all([mine] * SIZE), everyone
    if kind < 0.85:
        return channel.all_reduce([mine]), everyone
    channel.send(mine, (rank + 1) % SIZE, root)
    return channel.recv((rank - 1) % SIZE, root), [(rank - 1) % SIZE]


def mixed(rank):
    rng, channels = random.Random(0), [Channel(name=name) for name in "ab"]
    model = DistributedDataParallel(torch.nn.Linear(64, 64))
    in_flight = collections.deque()
    for step in range(CALLS):
        future, sources = random_call(rng, rng.choice(channels), step, rank)
        in_flight.append((future, step, sources))
        while len(in_flight) > (0 if (step + 1) % (CALLS // 5) == 0 else 8 << rank):
            check(*in_flight.popleft())
        if step % 100 == 0:
            model(torch.randn(8, 64)).sum().backward()
        if rank == 0 and not in_flight:
            print(
                f"{step + 1} calls: (fds, threads) {held()}, {resident_bytes() >> 20} MiB",
                flush=True,
            )


def huge(rank):
    length = int(2.1 * 2**30)
    for make in (lambda: torch.arange(length // 8), lambda: b"1234567" * (length // 7)):
        obj = make() if rank == 0 else None
        checksum = lambda o: zlib.crc32(o if isinstance(o, bytes) else o.numpy())  # noqa: E731
        expected = Channel().broadcast(rank or checksum(obj)).wait()
        if rank == 0:
            Channel().send(obj, 1).wait()
        else:
            assert checksum(Channel().recv(0).wait()) == expected
        result = Channel().gather(obj, root=1).wait()
        assert rank == 0 or checksum(result[0]) == expected
        del obj, result


def cut_rank(folder):
    """Rank 2 vanishes in mid-call, and later comes back."""
    dist.init_process_group("gloo")
    channel, rank = Channel(), dist.get_rank()
    assert len(channel.all_gather(torch.ones(200_000)).wait()) == SIZE
    future = channel.all_gather(torch.ones(2**24), timeout=10)
    while "payload" not in repr(future):
        time.sleep(0.001)
    (folder / f"moving {rank}").touch()
    try:
        future.wait()
    except DeadlineError as error:
        print(f"rank {rank}: {error}", flush=True)
        assert error.ranks == ([0, 1, 3] if rank == 2 else [2])
        (folder / f"expired {rank}").touch()
    assert channel.all_gather(rank, timeout=120).wait() == list(range(SIZE))


def cut():
    with tempfile.TemporaryDirectory() as name, Network(SIZE) as network:
        processes = network.start("-m", "tests.support.soak", FOLDER=name)
        ranks.eventually(lambda: len(list(Path(name).glob("moving *"))) == SIZE, 120)
        network.cut.add(2)
        ranks.eventually(lambda: len(list(Path(name).glob("expired *"))) == SIZE, 30)
        network.cut.clear()
        assert [process.wait(150) for process in processes] == [0] * SIZE


def on_ranks(function, size):
    ranks.TIME_LIMIT = 1800
    group = ranks.Ranks(size, "gloo", ranks.MACHINES)
    try:
        group.run(function)
    finally:
        group.stop()


if __name__ == "__main__" and "FOLDER" in os.environ:
    cut_rank(Path(os.environ["FOLDER"]))
elif __name__ == "__main__":
    runs = {"mixed": lambda: on_ranks(mixed, SIZE), "huge": lambda: on_ranks(huge, 2), "cut": cut}
    for name in sys.argv[1:] or runs:
        began = time.monotonic()
        runs[name]()
        print(f"{name}: passed in {time.monotonic() - began:.0f} s", flush=True)
