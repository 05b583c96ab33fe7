"""Gather each step's metrics while the next step computes.

torchrun --standalone --nproc-per-node 3 examples/demo.py
"""

import time

import torch
import torch.distributed as dist
from common import start

import asyncobj

device = start()
rank, size = dist.get_rank(), dist.get_world_size()

x = torch.randn(384, 384, device=device)
for step in range(5):
    metrics = {"rank": rank, "step": step, "sample": x[0, :4]}
    gathered = [None] * size
    began = time.perf_counter()
    future = asyncobj.all_gather_object(gathered, metrics, async_op=True)
    called = time.perf_counter()
    for _ in range(10):
        x = torch.tanh(x @ x.T / len(x))
    computed = time.perf_counter()
    future.wait()
    waited = time.perf_counter()

    assert [(entry["rank"], entry["step"]) for entry in gathered] == [
        (r, step) for r in range(size)
    ]
    if rank == 0:
        print(
            f"step {step}: gathered from {size} ranks; call {(called - began) * 1e3:.2f} ms, "
            f"compute {(computed - called) * 1e3:.1f} ms, wait {(waited - computed) * 1e3:.2f} ms"
        )

dist.destroy_process_group()
