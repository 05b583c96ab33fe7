"""What rank 0 sees when the last rank is late, cannot pickle, makes another call, and leaves.

torchrun --standalone --nproc-per-node 3 examples/faults.py
"""

import threading

import torch.distributed as dist
from common import start

import asyncobj

start()
channel = asyncobj.Channel()
culprit = channel.rank == channel.size - 1
channel.barrier().wait()


def show(title, future):
    try:
        outcome = future.wait()
    except (asyncobj.AsyncObjError, TypeError) as error:
        outcome = f"{type(error).__name__}: {error}"
    if channel.rank == 0:
        print(f"\n== {title}\n{outcome}", flush=True)


if culprit:
    channel.recv(0).wait()  # stuck, until rank 0 has given up
show("A straggler", channel.all_gather("on time", timeout=1))
if channel.rank == 0:
    last = channel.size - 1
    show("Where it is", channel.stacks([last]).then(lambda done: done.value()[last]))
    channel.send("come", last)

show("An object that will not pickle", channel.all_gather(threading.Lock() if culprit else 1))
show("The channel still works", channel.all_gather(channel.rank))

other = asyncobj.Channel(name="validation")
show("Different calls", other.barrier() if culprit else other.all_gather(1))

channel.barrier().wait()
if not culprit:
    show("A rank that has left", channel.all_gather(1))
    survivors = channel.shrink().wait()
    show(f"The survivors, {survivors.members}, go on", survivors.all_gather(channel.rank))
dist.destroy_process_group()
asyncobj.close()
