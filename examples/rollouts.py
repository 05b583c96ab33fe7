"""Rollout ranks feed a learner and take its newest weights. No rank waits for a slower one.

torchrun --standalone --nproc-per-node 3 examples/rollouts.py

With `-m asyncobj --max-lost 1` before the script, it goes on when a rollout rank is killed.
"""

import contextlib
import time
from collections import Counter

import torch
import torch.distributed as dist
from common import start

from asyncobj import Channel, PeerLostError

STEPS = 200
FINISHED_TAG = 1
PAYOUTS = torch.tensor([0.1, 0.2, 0.9, 0.4])  # The chance that each arm of a bandit pays.


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.zeros(len(PAYOUTS)))


def learn():
    optimizer, taken = torch.optim.SGD(policy.parameters(), lr=0.5), Counter()
    lost = ()
    for step in range(1, STEPS + 1):
        rank, (arms, rewards) = channel.recv_any().wait()
        if channel.lost != lost:
            lost = channel.lost
            print(f"step {step}: going on without ranks {list(lost)}")
        optimizer.zero_grad()
        (policy.logits.log_softmax(0)[arms] * (rewards.mean() - rewards)).mean().backward()
        optimizer.step()
        weights.publish(policy.state_dict(), version=step)
        taken[rank] += 1
    print(f"best arm {policy.logits.argmax()}, rollouts by rank {dict(sorted(taken.items()))}")


def wait_for_rollout_ranks():
    """Stay until each has had the last version. A barrier would fail once a rank is lost."""
    for rank in range(1, channel.size):
        with contextlib.suppress(PeerLostError):
            channel.recv(rank, FINISHED_TAG).wait()


def roll_out():
    step = 0
    while step < STEPS:
        time.sleep(0.002 * channel.rank**3)  # Higher ranks have slower environments.
        arms = torch.multinomial(policy.logits.detach().softmax(0), 64, replacement=True)
        channel.send((arms, torch.bernoulli(PAYOUTS[arms])), 0).wait()
        if weights.version > step:
            step, _ = weights.get(step, into=policy).wait()
    channel.send(None, 0, FINISHED_TAG).wait()


start()
channel, policy = Channel(name="rollouts"), Policy()
torch.manual_seed(channel.rank)
with channel.latest() as weights:
    if channel.rank == 0:
        learn()
        wait_for_rollout_ranks()
    else:
        roll_out()
dist.destroy_process_group()
