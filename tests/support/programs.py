"""Whole programs for test_lifecycle.py, where how the interpreter ends is what matters.

python -m tests.support.programs NAME, with torchrun's variables set.
"""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import asyncobj
from asyncobj import Channel

RANK = int(os.environ["RANK"])
FOLDER = Path(os.environ["FOLDER"])


def until(name):
    while not (FOLDER / name).exists():
        time.sleep(0.01)


def unmatched_receive():
    Channel().barrier().wait()
    Channel().recv(1 - RANK)
    Channel().all_gather(torch.ones(10**6))
    sys.exit(RANK * 3)


def right_after_a_send():
    if RANK == 0:
        Channel().send("small", 1)
        Channel().send(torch.ones(10**7), 1)
        (FOLDER / "sent").touch()
    else:
        until("sent")
        assert Channel().recv(0).wait() == "small"
        assert Channel().recv(0).wait().sum() == 10**7


def uncaught_while_connecting():
    if RANK == 0:
        Channel().all_gather(1)
        Channel().send(1, 1)
        raise KeyError("uncaught")
    until("ended 0")


def uncaught_wrong_argument():
    dist.barrier()
    with contextlib.suppress(asyncobj.RemoteError):
        Channel().gather(1, root=5 * RANK).wait()
        sys.exit(9)


def uncaught_during_a_backend_send():
    if RANK == 0:
        # The peer leaves while this interpreter is finalising, which would wake a waiting thread.
        sys.modules["slow to finalise"] = SlowToFinalise()
        Channel(transport="group").send(1, 1)
        raise KeyError("uncaught")
    until("finalising")
    os._exit(0)


class SlowToFinalise:
    def __del__(self, make=os.mkdir, path=str(FOLDER / "finalising"), sleep=time.sleep):
        make(path)
        sleep(0.5)


def ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    Channel().barrier().wait()
    if RANK == 0:
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        asyncobj.all_gather_object([None, None], torch.ones(10**6))
    until("ended 0")


def killed_root():
    Channel().barrier().wait()
    dist.barrier()
    if RANK == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        Channel().broadcast().wait()
    except asyncobj.PeerLostError:
        sys.exit(7)


def destroy_and_init_again():
    channel = Channel()
    for life in range(3):
        dist.barrier()  # Torch fails if a rank destroys a group that another is still making.
        future = channel.all_gather(torch.full((200_000,), life))
        if life == 1:
            channel.recv(1 - RANK)
        dist.destroy_process_group()
        assert [t[0] for t in future.wait()] == [life] * 2
        dist.init_process_group("gloo", f"file://{FOLDER}/{life}", rank=RANK, world_size=2)
    assert channel.all_gather(RANK).wait() == [0, 1]


class SlowTensors:
    def __reduce__(self):
        return compute_for, (1.5,)


def compute_for(seconds):
    (FOLDER / f"computing {RANK}").touch()
    give_up_at = time.monotonic() + seconds
    while time.monotonic() < give_up_at:
        torch.ones(300, 300) @ torch.ones(300, 300)


def uncaught_while_workers_are_in_torch():
    if RANK == 0:
        Channel().send(SlowTensors(), 0), Channel().recv(0)
    else:
        (source := asyncobj.Future()).then(lambda _: compute_for(4))
        source.set_result(None)
    until(f"computing {RANK}")
    raise KeyError("uncaught")


class CallsWhenFinalised:
    def __del__(self, channel=Channel(), leave=os._exit):  # noqa: B008
        try:
            channel.barrier(timeout=1).wait()
        except RuntimeError:
            return
        leave(9)


def a_call_from_a_finalizer_at_shutdown():
    Channel().barrier().wait()
    sys.modules["finalised late"] = CallsWhenFinalised()


def exit_with_a_call_pending():
    if RANK == 0:
        Channel().all_gather(0)
        sys.exit(1)
    while "exit is waiting" not in (FOLDER / "output").read_text():
        time.sleep(0.01)
    assert Channel().all_gather(1).wait() == [0, 1]


def under_gevent():
    from gevent import monkey

    monkey.patch_all()
    for group in (None, dist.new_group()):
        for obj in (RANK, torch.full((10**6,), RANK)):
            asyncobj.all_gather_object(out := [None, None], obj, group, timeout=15)
            assert torch.as_tensor(out[1]).max() == 1


def restart():
    """Under torchrun, whose store outlives the workers."""
    first_life = not (FOLDER / f"started {RANK}").exists()
    (FOLDER / f"started {RANK}").touch()
    time.sleep(0.3 * RANK)  # so that rank 0 meets rank 1's old endpoint
    assert Channel().all_gather((RANK, first_life)).wait() == [(0, first_life), (1, first_life)]
    if first_life:
        if RANK == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        Channel().barrier().wait()
    (FOLDER / f"restarted {RANK}").touch()


if __name__ == "__main__":
    if sys.argv[1] == "restart":
        # Gloo's own rendezvous trips over its stale keys, so this group has no backend.
        store, rank, size = next(dist.rendezvous("env://"))
        group = dist.ProcessGroup(store, rank, size)
        Channel = lambda: asyncobj.Channel(group)  # noqa: E731
    else:
        dist.init_process_group("gloo")
    globals()[sys.argv[1]]()
    (FOLDER / f"returned {RANK}").touch()
