"""Runs a kind of random program on many seeds. SIMULATOR_SEEDS sets how many."""

import math
import os
import random

import pytest

from asyncobj._protocol import topology
from tests.support.simulator import Simulation

FIRST = int(os.environ.get("SIMULATOR_FIRST_SEED", 0))
SEEDS = int(os.environ.get("SIMULATOR_SEEDS", 600))


def for_each_seed(run, share=1):
    """A kind of program that takes long gets only a `share` of the seeds."""
    with pytest.MonkeyPatch.context() as patch:
        for seed in range(FIRST, FIRST + math.ceil(share * SEEDS)):
            patch.setattr(topology, "WIDTH", [2, 3, 16][seed // 9 % 3])
            try:
                run(seed)
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error


def random_simulation(seed, size, through_bytes=True):
    """The ranks are on one machine, on one each, or on a few of unequal size, interleaved."""
    chosen = random.Random(seed)
    count = chosen.choice([1, 1, 2, 3, size])
    machines = [chosen.randrange(count) for _ in range(size)]
    return Simulation(machines, seed, through_bytes, through_bytes and chosen.random() < 0.7)
