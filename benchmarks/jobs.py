"""The measurements of `imap`: quick items beside a process pool, and batches through a model."""

import contextlib
import multiprocessing
import random
from collections import deque
from functools import partial

import torch
import torch.distributed as dist

import asyncobj
from benchmarks.workloads import MIB

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 32
BATCHES = 36
WORDS = ["rain", "chess", "bread", "river", "music", "paper", "garden", "winter"]


def streaming(bench):
    """20,000 trivial items beside two pools of as many processes, and the root's peak memory."""
    channel, items = asyncobj.Channel(transport=bench.transport), list(range(20_000))

    def on_root(call):
        return lambda: None if bench.rank else list(call())

    def executor():
        from mpi4py.futures import MPICommExecutor

        with MPICommExecutor(bench.mpi) as pool:
            return pool and list(pool.map(abs, items))

    def stream(count):
        deque(channel.imap(abs, range(count)), maxlen=1)

    context = multiprocessing.get_context("spawn")
    with contextlib.nullcontext() if bench.rank else context.Pool(bench.size) as pool:
        sides = {
            "map": lambda: channel.map(abs, items).wait(),
            "imap": lambda: [result for _, result in channel.imap(abs, items)] or None,
            "Pool.map": on_root(lambda: pool.map(abs, items)),
            "Pool.imap": on_root(lambda: pool.imap(abs, items)),
        }
        if bench.mpi:
            sides["mpi4py"] = executor
        yield "20,000 items", "s", bench.race(sides, None if bench.rank else items)
    for count in (100_000, 1_000_000):
        case = f"the root's peak MiB for {count:,} items"
        if bench.wants(case):
            peak = bench.slowest(bench.peak_bytes(partial(stream, count)) * (bench.rank == 0))
            yield case, "x", {"imap": peak / MIB}


def batches(bench):
    """Texts through MiniLM in batches of 32; torch is a static split that is batched by hand."""
    try:
        embed = _load_model(bench.device)
    except (ImportError, OSError):
        if bench.rank == 0:
            print(f"left out; to run it, install transformers and run `hf download {MODEL}`")
        return
    channel, chosen = asyncobj.Channel(transport=bench.transport), random.Random(0)
    # Each case has the number of words in the texts of each batch.
    uneven = [chosen.choice([2, 2, 2, 2, 30]) for _ in range(BATCHES)]
    cases = {
        "even texts": [6] * BATCHES,
        "uneven texts, in random order": uneven,
        "uneven texts, sorted by length": sorted(uneven),
    }
    for case, lengths in cases.items():
        if not bench.wants(case):
            continue
        texts = [" ".join(chosen.choices(WORDS, k=n)) for n in lengths for _ in range(BATCH_SIZE)]
        sides = {
            "torch": partial(_split_by_hand, bench, embed, texts),
            "asyncobj": partial(_with_imap, channel, embed, texts),
        }
        yield case, "s", bench.race(sides, sides["torch"]())


def _load_model(device):
    from transformers import AutoModel, AutoTokenizer

    # The ranks are started with DNS turned off, so they cannot download it.
    tokenizer = AutoTokenizer.from_pretrained(MODEL, local_files_only=True)
    model = AutoModel.from_pretrained(MODEL, local_files_only=True).to(device)

    @torch.inference_mode()
    def embed(texts):
        inputs = tokenizer(texts, padding=True, return_tensors="pt").to(device)
        return model(**inputs).last_hidden_state.mean(1).cpu().numpy()

    return embed


def _split_by_hand(bench, embed, texts):
    """Each rank takes an equal run of whole batches."""
    share = -(-BATCHES // bench.size) * BATCH_SIZE
    mine, rows = texts[bench.rank * share : (bench.rank + 1) * share], []
    for start in range(0, len(mine), BATCH_SIZE):
        rows.extend(embed(mine[start : start + BATCH_SIZE]))
    everyones = None if bench.rank else [None] * bench.size
    dist.gather_object(rows, everyones, group=bench.control)
    return everyones and [row for rows in everyones for row in rows]


def _with_imap(channel, embed, texts):
    return [row for _, row in channel.imap(embed, texts, batch_size=BATCH_SIZE)] or None
