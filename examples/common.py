"""The set-up that every example shares."""

import os

import torch
import torch.distributed as dist


def start():
    """Join torchrun's group, on NCCL if each rank has a GPU and else on Gloo. Return the device."""
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device
