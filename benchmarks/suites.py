"""The measurements. Each suite runs on every rank and yields (case, unit, value by side)."""

import asyncio
import math
import os
import random
import statistics
import subprocess
import sys
import threading
import time
from collections import deque
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

import asyncobj
from benchmarks import workloads
from benchmarks.jobs import batches, streaming
from benchmarks.workloads import MIB, OBJECTS


def _channel(bench, **options):
    return asyncobj.Channel(transport=bench.transport, **options)


def _both(bench, operation, obj, **options):
    calls = partial(workloads.operations, obj=obj, rank=bench.rank, size=bench.size)
    return {
        "torch": calls(dist)[operation],
        "asyncobj": calls(asyncobj, group=_channel(bench, **options))[operation],
    }


def _race_all_gather(bench, make, **options):
    everyones = [make(rank, bench.device) for rank in range(bench.size)]
    obj = everyones[bench.rank]
    sides, channel = _both(bench, "all_gather", obj, **options), _channel(bench, **options)

    async def awaited():
        return await channel.all_gather(obj)

    sides["awaited"] = awaited
    for side, comm in bench.mpi_sides().items():
        sides[side] = partial(comm.allgather, obj)
    return bench.race(sides, everyones)


def forms(bench):
    """Each form of a call on a 4-key dict, and then its time over mpi4py's in the same rounds."""
    everyones = [workloads.small(rank) for rank in range(bench.size)]
    obj, channel, in_flight = everyones[bench.rank], _channel(bench), 1000
    named = _channel(bench, name="named" * (bench.transport == "host"))

    def waited():
        return asyncobj.all_gather_object([None] * bench.size, obj, channel, async_op=True).wait()

    async def awaited():
        return await channel.all_gather(obj)

    def burst():
        return [future.wait() for future in [channel.all_gather(obj) for _ in range(in_flight)]][-1]

    def round_trip():
        if bench.rank == 0:
            channel.send(obj, 1)
            return [channel.recv(1).wait()]
        channel.send(received := channel.recv(0).wait(), 0)
        return [received]

    def rows(sides, operation, expected):
        if bench.mpi:
            sides["mpi4py"] = workloads.mpi_operations(bench.mpi, obj)[operation]
        times = bench.race(sides, expected)
        theirs = {"mpi4py": times.pop("mpi4py")} if bench.mpi else {}
        for form, seconds in times.items():
            seconds /= in_flight if form == "in flight, each" else 1
            yield form, "s", {"asyncobj": seconds} | theirs
            if theirs:
                yield f"{form}, over mpi4py", "x", {"asyncobj": seconds / theirs["mpi4py"]}

    sides = {
        "blocking": _both(bench, "all_gather", obj)["asyncobj"],
        "call, then wait": waited,
        "the same on a named channel": lambda: named.all_gather(obj).wait(),
        "awaited": awaited,
        "in flight, each": burst,
    }
    yield from rows(sides, "all_gather", everyones)
    if bench.size == 2:
        yield from rows({"send and recv, round trip": round_trip}, "round_trip", everyones[:1])


def idle(bench):
    """The share of a core that a receiver uses when a message comes every so often."""
    channel, count = _channel(bench), 1000

    def share(pause, send, receive):
        dist.barrier(bench.control)
        began, used = time.perf_counter(), time.process_time()
        for number in range(count):
            if bench.rank:
                time.sleep(pause)
                send([number])
            else:
                receive([None])
        used = 0 if bench.rank else time.process_time() - used
        return bench.slowest(used / (time.perf_counter() - began))

    sides = {
        "torch": (partial(dist.send_object_list, dst=0), partial(dist.recv_object_list, src=1)),
        "asyncobj": (
            partial(asyncobj.send_object_list, dst=0, group=channel),
            partial(asyncobj.recv_object_list, src=1, group=channel),
        ),
    }
    for pause in (0.001, 0.005):
        yield f"every {pause * 1e3:g} ms", "x", {s: share(pause, *c) for s, c in sides.items()}


def logging(bench):
    """The CPU time of logging a mean at each step of 1 ms, beyond that of the steps themselves."""
    channel, steps, loss = _channel(bench), 500, torch.ones((), device=bench.device)

    def cpu_time(start, is_done):
        dist.barrier(bench.control)
        in_flight, began = deque(), time.process_time()
        for _ in range(steps):
            time.sleep(0.001)
            in_flight.append(start())
            while in_flight and (len(in_flight) > 8 or is_done(in_flight[0])):
                in_flight.popleft().wait()
        for handle in in_flight:
            handle.wait()
        return bench.slowest(time.process_time() - began) / steps

    def mean_of(value):
        return partial(channel.all_reduce, {"loss": value}, dist.ReduceOp.AVG), asyncobj.Future.done

    finished = torch.futures.Future()
    finished.set_result(None)
    sides = {
        "floor": (lambda: finished, torch.futures.Future.done),
        "torch": (lambda: dist.all_reduce(loss.clone(), async_op=True), dist.Work.is_completed),
        "a tensor": mean_of(loss),
        "a float": mean_of(1.0),
    }
    rounds = [{side: cpu_time(*calls) for side, calls in sides.items()} for _ in range(3)]
    extra = {side: statistics.median(r[side] - r["floor"] for r in rounds) for side in sides}
    for case in ("a tensor", "a float"):
        yield case, "s", {"torch": extra["torch"], "asyncobj": extra[case]}


def objects(bench):
    """all_gather_object on each kind of object."""
    for name, make in OBJECTS.items():
        if bench.wants(name) and (bench.size == 2 or make is not workloads.records):
            yield name, "s", _race_all_gather(bench, make)
    name = "64 MiB of NumPy arrays, copy=False"
    if bench.wants(name):
        yield name, "s", _race_all_gather(bench, workloads.arrays, copy=False)


def scale(bench):
    """A small all-gather and a large broadcast as the group grows."""
    yield "all_gather, a 4-key dict", "s", _race_all_gather(bench, workloads.small)
    obj = torch.ones(MIB, device=bench.device)
    yield "broadcast, 4 MiB", "s", bench.race(_both(bench, "broadcast", obj), [obj])


def _race_operation(bench, operation, obj):
    expected = workloads.expected(operation, obj, bench.rank, bench.size)
    sides = _both(bench, operation, obj)
    for side, comm in bench.mpi_sides().items():
        sides[side] = workloads.mpi_operations(comm, obj)[operation]
    return bench.race(sides, expected)


def operations(bench):
    """The other calls, small and large."""
    for name in ("a 4-key dict", "16 tensors of 4 MiB"):
        for operation in ("round_trip", "broadcast", "gather", "scatter"):
            obj = OBJECTS[name](0, bench.device)
            if bench.wants(case := f"{operation}, {name}"):
                yield case, "s", _race_operation(bench, operation, obj)


def sweep(bench):
    """Every call from 8 bytes to 256 MiB, as a tensor and as plain bytes."""
    powers = [2**power for power in (3, 10, 13, 16, 18, 19, 20, 21, 22, 24, 26, 28)]
    just_above_inline = 320 * 1024
    for kind in ("tensor", "bytes"):
        for nbytes in sorted([*powers, just_above_inline]):
            tensor = torch.ones(nbytes, dtype=torch.uint8, device=bench.device)
            obj = tensor if kind == "tensor" else b"x" * nbytes
            for operation in ("all_gather", "gather", "broadcast", "scatter", "round_trip"):
                if bench.wants(case := f"{operation}, {kind}, {nbytes}"):
                    yield case, "s", _race_operation(bench, operation, obj)


def overlap(bench):
    """100 steps that each sleep 0 to 40 ms and gather 200 records; floor gathers nothing."""
    yield "flat records", "s", _race_loop(bench, workloads.flat_records)
    yield "records that each hold a list", "s", _race_loop(bench, workloads.records)


def _race_loop(bench, make):
    pauses = random.Random(bench.rank).choices([ms / 1000 for ms in range(41)], k=100)
    everyones = [make(rank, count=200) for rank in range(bench.size)]
    obj, channel = everyones[bench.rank], _channel(bench)

    def loop(gather):
        results = []
        for pause in pauses:
            time.sleep(pause)
            results.append(gather())
        return results

    def overlapped():
        out = lambda: [None] * bench.size  # noqa: E731
        futures = loop(lambda: asyncobj.all_gather_object(out(), obj, channel, async_op=True))
        return torch.futures.wait_all(futures)

    sides = {
        "floor": partial(loop, lambda: None),
        "torch": partial(loop, _both(bench, "all_gather", obj)["torch"]),
        "asyncobj": overlapped,
    }
    return bench.race(sides, [everyones] * 100)


def flight(bench):
    """The cost of each small call when many are in flight."""
    channel, obj = _channel(bench), workloads.small(0)

    def burst(count):
        for _ in range(10_000 // count):
            for future in [channel.all_gather(obj) for _ in range(count)]:
                result = future.wait()
        return result

    sides = {f"{count} in flight": partial(burst, count) for count in (1, 1000, 10_000)}
    for case, total in bench.race(sides, [obj] * bench.size).items():
        yield case, "s", {"asyncobj": total / 10_000}


def hold(bench):
    """How long an asynchronous call holds its caller; floor is one clone of the tensors."""
    channel = _channel(bench)
    for name, repeats in [
        ("a 4-key dict", 2000),
        ("100,000 dicts, each holding a list", 7),
        ("16 tensors of 4 MiB", 21),
    ]:
        obj = OBJECTS[name](bench.rank, bench.device)
        held, cloned = [], []
        for _ in range(repeats):
            began = time.perf_counter()
            future = asyncobj.all_gather_object([None] * bench.size, obj, channel, async_op=True)
            held.append(time.perf_counter() - began)
            future.wait()
            del future
            if OBJECTS[name] is workloads.tensors:
                cloned.append(bench.time(lambda obj=obj: [t.clone() for t in obj], 1))
        samples = {"asyncobj": held} | ({"floor": cloned} if cloned else {})
        yield name, "s", {k: bench.slowest(statistics.median(v)) for k, v in samples.items()}


def memory(bench):
    """Peak extra memory in units of the result's size, with shared pages counted once."""
    for name, result in [
        ("16 tensors of 4 MiB", bench.size),
        ("64 MiB on rank 0, an int elsewhere", 1),
    ]:
        sides = _both(bench, "all_gather", OBJECTS[name](bench.rank, bench.device))
        peaks = {side: bench.peak_bytes(call) / (result * 64 * MIB) for side, call in sides.items()}
        yield f"{name}, all ranks", "x", {side: bench.mean(peak) for side, peak in peaks.items()}
        yield f"{name}, worst", "x", {side: bench.slowest(peak) for side, peak in peaks.items()}
    sides = _both(bench, "gather", workloads.tensors(bench.rank, bench.device))
    peaks = {side: bench.peak_bytes(call) * (bench.rank > 0) for side, call in sides.items()}
    senders = {side: bench.slowest(peak) / (64 * MIB) for side, peak in peaks.items()}
    yield "a sender to a gather, in units of its own object", "x", senders


def stalls(bench):
    """The longest pause of other work while 100,000 records arrive; a call beside busy Python."""
    channel = _channel(bench)
    obj = workloads.records(0) if bench.rank == 0 else None

    async def longest_pause(future, pause):
        longest, last = 0.0, time.perf_counter()
        while not future.done():
            await pause()
            longest, last = max(longest, (now := time.perf_counter()) - last), now
        assert len(future.wait()) == 100_000
        return longest

    async def compute():
        np.sin(np.arange(1000))

    for name, pause in [("an asyncio loop", partial(asyncio.sleep, 0.001)), ("a thread", compute)]:
        runs = [asyncio.run(longest_pause(channel.broadcast(obj), pause)) for _ in range(15)]
        yield f"{name}, median run", "s", {"asyncobj": bench.slowest(statistics.median(runs))}
        yield f"{name}, worst run", "s", {"asyncobj": bench.slowest(max(runs))}

    def beside_python(start):
        done = start()
        while not done():
            sum(range(100))

    def in_thread():
        thread = threading.Thread(target=_both(bench, "all_gather", 1)["torch"])
        thread.start()
        return lambda: not thread.is_alive()

    sides = {"torch": in_thread, "asyncobj": lambda: channel.all_gather(1).done}
    sides = {name: partial(beside_python, start) for name, start in sides.items()}
    yield "a small call beside pure Python (torch: in a thread)", "s", bench.race(sides, None)


def busy(bench):
    """An asynchronous all-gather beside a pure-Python loop; floor is the same call when idle."""
    channel = _channel(bench)
    for name, make in [
        ("900 small tensors", workloads.detections),
        ("100 tensors of 64 KiB", workloads.medium_tensors),
        ("16 tensors of 4 MiB", workloads.tensors),
    ]:
        everyones = [make(rank, bench.device) for rank in range(bench.size)]
        start = partial(channel.all_gather, everyones[bench.rank])

        def beside_python(start=start):
            future = start()
            while not future.done():
                sum(range(100))
            return future.wait()

        sides = {"asyncobj": beside_python, "floor": lambda start=start: start().wait()}
        yield name, "s", bench.race(sides, everyones)


def copies(bench):
    """16 tensors of 4 MiB from each rank; floor is one local copy of each rank's."""
    everyones = [workloads.tensors(rank, bench.device) for rank in range(bench.size)]
    obj = everyones[bench.rank]

    def copy():
        return [[workloads.fresh_copy(tensor) for tensor in obj] for _ in range(bench.size)]

    sides = {"asyncobj": _both(bench, "all_gather", obj)["asyncobj"], "floor": copy}
    yield "all_gather", "s", bench.race(sides, everyones)


def sharing(bench):
    """Uneven items; floor is the work over the ranks, and torch a static split."""
    uneven = [0.1 if index % 4 == 0 else 0.005 for index in range(160)]
    cases = {
        "every fourth of 160 items 20 times slower": uneven,
        "the same after 5,000 instant items": [0] * 5000 + uneven,
        "800 items, which take the root 20 times longer": uneven,
    }
    for case, pauses in cases.items():
        if "root" in case:
            fn, ideal = (
                partial(workloads.pause_by_rank, bench.rank),
                160 / (10 + 200 * (bench.size - 1)),
            )
            pauses, ideal = pauses * 5, ideal * 5
        else:
            fn, ideal = workloads.pause, sum(pauses) / bench.size

        def static(fn=fn, pauses=pauses):
            mine = [fn(pause) for pause in pauses[bench.rank :: bench.size]]
            dist.all_gather_object(out := [None] * bench.size, mine)
            everyones = [out[i % bench.size][i // bench.size] for i in range(len(pauses))]
            return None if bench.rank else everyones

        sides = _job_sides(bench, fn, pauses) | ({"torch": static} if pauses is uneven else {})
        yield case, "s", bench.race(sides, None if bench.rank else pauses) | {"floor": ideal}

    def draw():
        # Rank 0 hands the indices out, and here it takes none until the others have had them all.
        share, began = _channel(bench).share(range(3000)), time.perf_counter()
        count = sum(1 for _ in share) if bench.rank else 1
        took = time.perf_counter() - began
        _channel(bench).barrier().wait()
        return bench.slowest(took / count)

    yield "one index of a share", "s", {"asyncobj": statistics.median(draw() for _ in range(5))}


def _job_sides(bench, fn, items):
    channel = _channel(bench)
    return {
        "map": lambda: channel.map(fn, items).wait(),
        "imap": lambda: [result for _, result in channel.imap(fn, items)] or None,
    }


def weights(bench):
    """256 MiB into a model; torch broadcasts each tensor in place, and floor is one local copy."""
    channel, make = _channel(bench), partial(torch.full, (MIB,), device=bench.device)
    state = {f"layer{n}": make(float(n * (bench.rank == 0))) for n in range(64)}
    expected = {name: make(float(n)) for n, name in enumerate(state)}
    model = torch.nn.Module()
    for name, tensor in state.items():
        model.register_buffer(name, tensor)

    def into():
        channel.broadcast(model.state_dict() if bench.rank == 0 else None, into=model).wait()
        return state

    def loaded():
        for name, tensor in channel.broadcast(state if bench.rank == 0 else None).wait().items():
            if bench.rank:
                state[name].copy_(tensor)
        return state

    def in_place():
        for tensor in state.values():
            dist.broadcast(tensor, 0)
        return state

    def copy():
        for name, tensor in expected.items() if bench.rank else ():
            state[name].copy_(tensor)

    sides = {"asyncobj": into, "without into": loaded, "torch": in_place, "floor": copy}
    yield "broadcast", "s", bench.race(sides, expected)
    peak = bench.slowest(bench.peak_bytes(into) * (bench.rank > 0))
    yield "a receiver's peak extra memory, in % of the model", "x", {"asyncobj": peak / MIB / 2.56}


def shrink(bench):
    """Three ranks die in a loop of all_reduce. This is the last thing that its processes do."""
    channel, first_error = _channel(bench), math.inf
    channel.barrier().wait()
    if bench.rank % 3 == 1:
        threading.Timer(0.2 + 0.003 * bench.rank, os._exit, [0]).start()
    while True:
        try:
            channel.all_reduce(1).wait()
            if not any(member % 3 == 1 for member in channel.members):
                break
        except asyncobj.PeerLostError:
            first_error = min(first_error, time.monotonic())
            channel = channel.shrink().wait()
    times = channel.all_gather((first_error, time.monotonic())).wait()
    took = max(done for _, done in times) - min(error for error, _ in times)
    yield "from the first error to the survivors' next result", "s", {"asyncobj": took}
    channel.barrier().wait()
    asyncobj.close()
    time.sleep(0 if bench.rank else 0.5)  # Rank 0 hosts the store, so it goes last.
    os._exit(0)  # Torch's own group is broken.


def startup(bench):
    """A child that never imports torch, under the launcher; floor is the same child without it."""
    launcher = [sys.executable, "-m", "asyncobj", "env", "-0"]
    lines = subprocess.check_output(launcher, text=True).rstrip("\0").split("\0")
    environments = {"asyncobj": dict(line.split("=", 1) for line in lines), "floor": os.environ}
    child = [sys.executable, "-c", "pass"]
    sides = {side: partial(subprocess.call, child, env=env) for side, env in environments.items()}
    yield "python -c pass", "s", bench.race(sides, 0)


def machines(bench):
    """Two equal machines, as network namespaces on a 1 Gbit/s cable (needs root)."""
    half = bench.size // 2
    yield f"all_gather, a 4-key dict, 2 x {half}", "s", _race_all_gather(bench, workloads.small)
    if not bench.wants("KiB"):
        return
    for operation, nbytes, crossings in [
        ("all_gather", 4 * MIB, bench.size),
        ("broadcast", 16 * MIB, 1),
        ("all_gather", 8 * 1024, bench.size),
        ("broadcast", 8 * 1024, 1),
    ]:
        obj = torch.ones(nbytes, dtype=torch.uint8, device=bench.device)
        sides = _both(bench, operation, obj)
        case = f"{operation}, {nbytes // 1024} KiB, 2 x {half}"
        yield case, "s", bench.race(sides, workloads.expected(operation, obj, 0, bench.size))
        least = nbytes * crossings
        yield (
            f"{case}, cable bytes / least",
            "x",
            {s: bench.cable_bytes(c) / least for s, c in sides.items()},
        )


# Each suite's group sizes. A plain run makes those up to `machines`.
SUITES = {
    forms: (2, 4),
    idle: (2,),
    logging: (2,),
    objects: (2, 4),
    operations: (2,),
    overlap: (4,),
    sharing: (4,),
    streaming: (2,),
    batches: (3,),
    weights: (2, 4, 8),
    shrink: (8,),
    startup: (1,),
    machines: (8,),
    busy: (2,),
    copies: (8,),
    flight: (2,),
    hold: (2,),
    memory: (4,),
    stalls: (2,),
    scale: (2, 4, 8, 16, 32),
    sweep: (2,),
}
