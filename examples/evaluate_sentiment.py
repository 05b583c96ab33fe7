"""An asyncio evaluation loop. Predictions stream to rank 0's progress bar and JSON Lines file.

torchrun --standalone --nproc-per-node 3 examples/evaluate_sentiment.py [predictions.jsonl]
"""

import asyncio
import itertools
import json
import sys

import torch.distributed as dist
from common import start
from tqdm import tqdm
from transformers import pipeline

from asyncobj import Channel

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH = 4

# 49 made-up reviews, which no group of 2 to 6 ranks divides evenly.
SUBJECTS = ["film", "plot", "acting", "score", "ending", "dialogue", "pacing"]
VERDICTS = ["a delight", "dull", "superb", "a mess", "moving", "tedious", "worth the ticket"]
TEXTS = [f"The {a} was {b}." for a, b in itertools.product(SUBJECTS, VERDICTS)]


async def predict(classify, indices, collector):
    async with collector:
        for at in range(0, len(indices), BATCH):
            batch = indices[at : at + BATCH]
            outputs = await asyncio.to_thread(classify, [TEXTS[i] for i in batch], batch_size=BATCH)
            for index, output in zip(batch, outputs, strict=True):
                await collector.put({"index": index, "text": TEXTS[index], **output})


async def write(collector, path):
    with open(path, "w") as file, tqdm(total=len(TEXTS)) as progress:
        async for rank, prediction in collector:
            print(json.dumps({**prediction, "rank": rank}), file=file)
            progress.update()


async def main(path="predictions.jsonl"):
    classify = pipeline("text-classification", MODEL, device=start())
    channel = Channel()
    collector = channel.collector(root=0)
    tasks = [predict(classify, range(channel.rank, len(TEXTS), channel.size), collector)]
    if channel.rank == 0:
        tasks.append(write(collector, path))
    await asyncio.gather(*tasks)
    dist.destroy_process_group()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
