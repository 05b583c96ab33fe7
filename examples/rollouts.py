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


def learn():
    optimizer, taken = torch.optim.SGD([logits], lr=0.5), Counter()
    for step in range(STEPS):
        rank, (arms, rewards) = channel.recv_any().wait()
        optimizer.zero_grad()
        (logits.log_softmax(0)[arms] * (rewards.mean() - rewards)).mean().backward()
        optimizer.step()
        weights.publish({"logits": logits, "is_last": step == STEPS - 1})
        taken[rank] += 1
    print(f"best arm {logits.argmax()}, rollouts by rank {dict(sorted(taken.items()))}")


def roll_out():
    version, state = 0, {"logits": logits, "is_last": False}
    while not state["is_last"]:
        time.sleep(0.002 * channel.rank**3)  # Higher ranks have slower environments.
        arms = torch.multinomial(logits.detach().softmax(0), 64, replacement=True)
        channel.send((arms, torch.bernoulli(PAYOUTS[arms])), 0).wait()
        if weights.version > version:
            version, state = weights.get(version, into=state).wait()


start()
channel, logits = Channel(name="rollouts"), torch.zeros(len(PAYOUTS), requires_grad=True)
torch.manual_seed(channel.rank)
with channel.latest() as weights:
    roll_out() if channel.rank else learn()
    channel.barrier().wait()  # The learner stays until every rank has had the last version.
dist.destroy_process_group()
