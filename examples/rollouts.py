"""Rollout ranks feed a learner, which takes from whichever is ready and never waits for one.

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


def learn(channel):
    logits = torch.zeros(len(PAYOUTS), requires_grad=True)
    optimizer = torch.optim.SGD([logits], lr=0.5)
    taken = Counter()
    for _ in range(STEPS):
        rank, (arms, rewards) = channel.recv_any().wait()
        optimizer.zero_grad()
        (logits.log_softmax(0)[arms] * (rewards.mean() - rewards)).mean().backward()
        optimizer.step()
        # One reply for each rollout keeps weights from piling up for a slow rank.
        channel.send(logits.detach(), rank)
        taken[rank] += 1
    print(f"best arm {logits.argmax()}, rollouts by rank {dict(sorted(taken.items()))}")

    for rank in range(1, channel.size):
        channel.send(None, rank)
    for rank in range(1, channel.size):  # A rank that is waiting for room needs it to finish.
        while channel.recv(rank).wait() is not None:
            pass


def roll_out(channel):
    logits, update = torch.zeros(len(PAYOUTS)), channel.recv(0)
    while logits is not None:
        time.sleep(0.002 * channel.rank**3)  # Higher ranks have slower environments.
        arms = torch.multinomial(logits.softmax(0), 64, replacement=True)
        # This waits while the learner holds `max_buffered` bytes of rollouts.
        channel.send((arms, torch.bernoulli(PAYOUTS[arms])), 0).wait()
        while logits is not None and update.done():
            if (logits := update.wait()) is not None:
                update = channel.recv(0)
    channel.send(None, 0).wait()


start()
channel = Channel(name="rollouts", max_buffered=16 * 1024)
torch.manual_seed(channel.rank)
(roll_out if channel.rank else learn)(channel)
dist.destroy_process_group()
