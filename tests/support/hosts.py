"""Makes ranks on one machine act as if they were on several, for tests and benchmarks."""

import os

import torch

from asyncobj._net import address

# torch asks DNS for the name of each store connection's address, and a lost query costs 5 s.
LOCAL_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}


def pretend_host(number):
    """Listen on a loopback address of this number's own. Different addresses talk by TCP."""
    real = address._address_of
    address._address_of = lambda name: f"127.0.0.{number + 1}" if name == "lo" else real(name)


def share_gpus(rank, size):
    """Choose this rank's GPU. NCCL lets ranks share one if they seem to be on different hosts."""
    if torch.cuda.device_count() < size:
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    index = (rank + 1) % torch.cuda.device_count()  # never the rank itself, given two
    os.environ["LOCAL_RANK"] = str(index)  # which newer torch binds the group to
    return index
