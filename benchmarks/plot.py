"""Plots time against size: python -m benchmarks.plot SWEEP.jsonl OUT.png"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

rows = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
series = {}
for row in rows:
    if row["suite"] == "sweep":
        operation, kind, nbytes = row["case"].split(", ")
        series.setdefault(operation, {}).setdefault(kind, []).append((int(nbytes), row))

figure, axes = plt.subplots(1, len(series), figsize=(14, 3.4), sharey=True, layout="constrained")
for axis, (operation, kinds) in zip(axes, series.items(), strict=True):
    for side, colour in (("torch", "tab:orange"), ("asyncobj", "tab:blue")):
        for (kind, points), style in zip(kinds.items(), ("-", "--"), strict=True):
            sizes, times = zip(*[(nbytes, row[side] * 1e3) for nbytes, row in points], strict=True)
            axis.loglog(sizes, times, style, color=colour, label=f"{side}, {kind}")
    axis.set_xticks([8, 2**10, 2**20, 2**28], ["8 B", "1 KiB", "1 MiB", "256 MiB"])
    axis.set(title=operation.replace("_", " "), xlabel="object size")
    axis.grid(alpha=0.3)
axes[0].set_ylabel("ms per call, 2 ranks")
axes[0].legend()
figure.savefig(sys.argv[2], dpi=90)
