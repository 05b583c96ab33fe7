"""Counts per call from the simulator, not from real ranks: python -m benchmarks.simulated"""

from asyncobj._protocol.operations import ALL_GATHER, BROADCAST
from tests.support.counting import SMALL, count_large_all_gather, count_one_call

LARGE = 2**20
RANKS_PER_MACHINE = 8
MOST_SIMULATED = 32  # Past this many machines, a large all-gather is counted from its routes.

print("The most at any rank, and the objects that enter any one machine:")
for name, operation, nbytes in [
    ("small all-gather", ALL_GATHER, 0),
    ("large broadcast", BROADCAST, LARGE),
    ("large all-gather", ALL_GATHER, LARGE),
]:
    for count in (2, 8, 32, 128, 512):
        machines = [rank // RANKS_PER_MACHINE for rank in range(count * RANKS_PER_MACHINE)]
        if operation is ALL_GATHER and nbytes and count > MOST_SIMULATED:
            counts = count_large_all_gather(machines, nbytes)
        else:
            counts = count_one_call(machines, operation, nbytes)
        counts["objects"] = counts.pop("bytes") // (nbytes or SMALL)
        print(f"{name}, {count} machines of {RANKS_PER_MACHINE}: {counts}", flush=True)
