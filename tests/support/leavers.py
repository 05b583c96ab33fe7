"""Whole programs for test_sharing.py, in which rank 0 exits while rank 1 still has work.

python -m tests.support.leavers NAME, with torchrun's variables set.
"""

import sys
import time

import torch
import torch.distributed as dist

from asyncobj import Channel
from tests.support.programs import RANK, until

kept = []


def break_and_exit():
    mine = []
    for index, _ in Channel().share(range(50)):
        mine.append(index)
        if RANK == 0:
            return
        until("ended 0")
    assert len(mine) == 49


def exit_holding_the_iterator():
    kept.append(shared := Channel().share(range(50)))
    next(shared)
    if RANK == 1:
        until("ended 0")
        assert len(list(shared)) == 48


def exit_without_waiting_for_map():
    future = Channel().map(str, range(50), root=1)
    if RANK == 1:
        assert future.wait() == [str(n) for n in range(50)]


def exit_while_the_items_are_being_read():
    def items():
        matrix = torch.rand(600, 600)
        while True:
            yield len([matrix @ matrix for _ in range(20)])

    for _ in Channel().imap(abs, items()):
        break
    time.sleep(0.02)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]]()
