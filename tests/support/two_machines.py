"""Programs for ranks in two network namespaces: python -m tests.support.two_machines NAME"""

import ctypes
import os
import sys

import torch
import torch.distributed as dist

from asyncobj import Channel

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def a_file_store_and_no_interface():
    dist.init_process_group(
        "gloo", f"file://{os.environ['FOLDER']}/store", rank=RANK, world_size=SIZE
    )
    del os.environ["GLOO_SOCKET_IFNAME"]  # An NCCL job has no reason to set this.
    gathered = Channel().all_gather(torch.full((10**6,), RANK)).wait(30)
    assert [tensor[-1] for tensor in gathered] == list(range(SIZE))


def a_root_that_holds_the_gil():
    dist.init_process_group("gloo")
    Channel().barrier().wait()
    with Channel().collector() as collector:
        if RANK == 0:
            Channel().barrier().wait()
            ctypes.PyDLL(None).sleep(6)
        else:
            Channel().barrier().wait()
            for number in range(16):
                collector.put((number, bytes(100_000)))
    expected = [(src, number) for src in range(1, SIZE) for number in range(16)] * (RANK == 0)
    assert sorted((src, item[0]) for src, item in collector) == expected


if __name__ == "__main__":
    globals()[sys.argv[1]]()
