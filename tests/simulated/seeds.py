"""Runs a kind of random program on many seeds. SIMULATOR_SEEDS sets how many."""

import os

import pytest

from asyncobj._protocol import topology

FIRST = int(os.environ.get("SIMULATOR_FIRST_SEED", 0))
SEEDS = int(os.environ.get("SIMULATOR_SEEDS", 600))


def for_each_seed(run):
    with pytest.MonkeyPatch.context() as patch:
        for seed in range(FIRST, FIRST + SEEDS):
            patch.setattr(topology, "WIDTH", [2, 3, 16][seed // 9 % 3])
            try:
                run(seed)
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error


def random_machines(random, size):
    """Return one machine, one for each rank, or a few of unequal size with interleaved ranks."""
    count = random.choice([1, 2, 3, size])
    return [random.randrange(count) for _ in range(size)]
