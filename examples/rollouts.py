"""Rollout ranks feed a learner and take its newest weights. No rank waits for a slower one.

torchrun --standalone --nproc-per-node 3 examples/rollouts.py
"""

import time
from collections import Counter

import torch
import torch.distributed as dist
from common import start

from asyncobj import Channel

STEPS = 200
PAYOUTS = torch.tensor([0.1, 0.2, 0.9, 0.4])  # The chance that each arm of a bandit pays.


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.zeros(len(PAYOUTS)))


def learn():
    optimizer, taken = torch.optim.SGD(policy.parameters(), lr=0.5), Counter()
    for step in range(1, STEPS + 1):
        rank, (arms, rewards) = channel.recv_any().wait()
        optimizer.zero_grad()
        (policy.logits.log_softmax(0)[arms] * (rewards.mean() - rewards)).mean().backward()
        optimizer.step()
        weights.publish(policy.state_dict(), version=step)
        taken[rank] += 1
    print(f"best arm {policy.logits.argmax()}, rollouts by rank {dict(sorted(taken.items()))}")


def roll_out():
    step = 0
    while step < STEPS:
        time.sleep(0.002 * channel.rank**3)  # Higher ranks have slower environments.
        arms = torch.multinomial(policy.logits.detach().softmax(0), 64, replacement=True)
        channel.send((arms, torch.bernoulli(PAYOUTS[arms])), 0).wait()
        if weights.version > step:
            step, _ = weights.get(step, into=policy).wait()


start()
channel, policy = Channel(name="rollouts"), Policy()
torch.manual_seed(channel.rank)
with channel.latest() as weights:
    if channel.rank == 0:
        learn()
    else:
        roll_out()
    channel.barrier().wait()  # The learner stays until every rank has had the last version.
dist.destroy_process_group()
