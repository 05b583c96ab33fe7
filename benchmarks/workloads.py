"""The objects that the benchmarks send, and each library's way of sending them."""

import numpy as np
import torch

MIB = 2**20


def small(rank, device=None):
    return {"loss": 0.25 + rank, "step": 1000, "rank": rank, "split": "validation"}


def records(rank, device=None, count=100_000):
    return [{"id": rank * count + i, "tokens": [i, i + 1, i + 2]} for i in range(count)]


def flat_records(rank, count):
    return [{"id": rank * count + i, "label": "cat", "score": i / count} for i in range(count)]


def detections(rank, device):
    return [
        {
            "boxes": torch.full((10, 4), float(rank + i), device=device),
            "scores": torch.full((10,), float(i), device=device),
            "labels": torch.arange(10, device=device),
        }
        for i in range(300)
    ]


def tensors(rank, device):
    return [torch.full((MIB,), float(rank + i), device=device) for i in range(16)]


def lopsided(rank, device):
    return torch.full((16 * MIB,), 1.0, device=device) if rank == 0 else rank


def arrays(rank, device=None):
    return [np.full(MIB, rank + i, np.float32) for i in range(16)]


OBJECTS = {
    "a 4-key dict": small,
    "100,000 dicts, each holding a list": records,
    "300 dicts of 3 small tensors": detections,
    "16 tensors of 4 MiB": tensors,
    "64 MiB on rank 0, an int elsewhere": lopsided,
}


def operations(library, obj, rank, size, **group):
    """Return torch's object calls from `library` as functions of nothing that return the result."""

    def all_gather():
        library.all_gather_object(out := [None] * size, obj, **group)
        return out

    def gather():
        library.gather_object(obj, out := [None] * size if rank == 0 else None, **group)
        return out

    def broadcast():
        library.broadcast_object_list(out := [obj if rank == 0 else None], **group)
        return out

    def scatter():
        library.scatter_object_list(out := [None], [obj] * size if rank == 0 else None, **group)
        return out

    def round_trip():
        out = [None]
        if rank == 0:
            library.send_object_list([obj], 1, **group)
            library.recv_object_list(out, 1, **group)
        else:
            library.recv_object_list(out, 0, **group)
            library.send_object_list(out, 0, **group)
        return out

    return {f.__name__: f for f in (all_gather, gather, broadcast, scatter, round_trip)}


def expected(operation, obj, rank, size):
    """Return what `operations` gives when every rank has the same `obj`."""
    everyones = [obj] * size
    return {"all_gather": everyones, "gather": None if rank else everyones}.get(operation, [obj])
