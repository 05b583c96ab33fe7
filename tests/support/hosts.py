"""Makes ranks on one machine act as if they were on several, for tests and benchmarks."""

import os

import torch

from tests.support.private import addresses

# torch asks DNS for the name of each store connection's address, and a lost query costs 5 s.
LOCAL_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}


def pretend_host(number):
    """Act as a rank on the machine with this number. Ranks of different machines talk by TCP."""
    addresses.machine_id = lambda: f"{number:016x}"


def share_gpus(rank, size):
    """Choose this rank's GPU. NCCL lets ranks share one if they seem to be on different hosts."""
    if torch.cuda.device_count() < size:
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    index = (rank + 1) % torch.cuda.device_count()  # never the rank itself, given two
    os.environ["LOCAL_RANK"] = str(index)  # which newer torch binds the group to
    return index
