"""DDP training on scikit-learn's digits. Each step's metrics are gathered during the next step.

torchrun --standalone --nproc-per-node 2 examples/train_digits.py
"""

import torch
import torch.distributed as dist
from common import start
from sklearn.datasets import load_digits
from torch import nn

from asyncobj import all_gather_object

STEPS, BATCH = 200, 64

device = start()
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)
images, labels = load_digits(return_X_y=True)
images = torch.tensor(images[rank::size] / 16, dtype=torch.float32, device=device)
labels = torch.tensor(labels[rank::size], device=device)

model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def report(everyones):
    step = everyones[0]["step"]
    if rank == 0 and step % 50 == 0:
        loss = sum(metrics["loss"] for metrics in everyones) / size
        accuracy = torch.cat([metrics["correct"] for metrics in everyones]).float().mean()
        print(f"step {step}: loss {loss:.3f}, training accuracy {accuracy:.3f}")


gathering = None
for step in range(1, STEPS + 1):
    batch = torch.randint(len(images), (BATCH,))
    logits = model(images[batch])
    loss = nn.functional.cross_entropy(logits, labels[batch])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    if gathering:  # the previous step's, which travelled while this one computed
        report(gathering.wait())
    metrics = {"step": step, "loss": loss.detach(), "correct": logits.argmax(1) == labels[batch]}
    gathering = all_gather_object([None] * size, metrics, async_op=True)

report(gathering.wait())
dist.destroy_process_group()
