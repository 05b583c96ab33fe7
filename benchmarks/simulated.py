"""Counts per call from the simulator, not from real ranks: python -m benchmarks.simulated"""

from asyncobj._protocol.call import Op
from tests.support.simulator import count_one_call

CASES = {
    "small all-gather": (Op.ALL_GATHER, 0),
    "large broadcast": (Op.BROADCAST, 2**20),
    "large gather": (Op.GATHER, 2**20),
}

for name, (op, nbytes) in CASES.items():
    for size in (2, 16, 64, 256, 1024, 4096):
        print(
            f"simulated, {name}, {size} ranks, most at any rank: {count_one_call(size, op, nbytes)}"
        )
