"""The objects that the benchmarks send, and each library's way of sending them."""

import time

import numpy as np
import torch

from asyncobj._codec import memory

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


def small_arrays(rank, device=None):
    return [np.full(20, float(rank + i)) for i in range(5000)]


def one_bytes(rank, device=None):
    return bytes([rank]) * (64 * MIB)


def many_bytes(rank, device=None):
    return [bytes([(rank + i) % 256]) * 100_000 for i in range(500)]


def medium_tensors(rank, device):
    return [torch.full((128, 128), float(rank + i), device=device) for i in range(100)]


OBJECTS = {
    "a 4-key dict": small,
    "100,000 dicts, each holding a list": records,
    "300 dicts of 3 small tensors": detections,
    "5,000 NumPy arrays of 20 floats": small_arrays,
    "16 tensors of 4 MiB": tensors,
    "64 MiB on rank 0, an int elsewhere": lopsided,
    "one 64 MiB bytes": one_bytes,
    "500 bytes of 100 KB": many_bytes,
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


def mpi_operations(comm, obj):
    """Return mpi4py's forms of the same calls, with results of the same shape."""

    def round_trip():
        if comm.rank == 0:
            comm.send(obj, 1)
            return [comm.recv(source=1)]
        comm.send(received := comm.recv(source=0), 0)
        return [received]

    return {
        "all_gather": lambda: comm.allgather(obj),
        "gather": lambda: comm.gather(obj),
        "broadcast": lambda: [comm.bcast(obj)],
        "scatter": lambda: [comm.scatter([obj] * comm.size)],
        "round_trip": round_trip,
    }


def fresh_copy(tensor):
    """Copy into new memory in the quickest way, which is with huge pages."""
    return memory.snapshot(tensor.numpy().data.cast("B")) if tensor.is_cpu else tensor.clone()


def expected(operation, obj, rank, size):
    """Return what `operations` gives when every rank has the same `obj`."""
    everyones = [obj] * size
    return {"all_gather": everyones, "gather": None if rank else everyones}.get(operation, [obj])


def pause(seconds):
    if seconds:
        time.sleep(seconds)
    return seconds


def pause_by_rank(rank, item):
    time.sleep(0.005 if rank else 0.1)
    return item
