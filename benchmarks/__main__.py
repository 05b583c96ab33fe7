"""Starts the ranks for each suite and prints a table. See docs/performance.md for the method."""

import argparse
import gc
import importlib.util
import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import time

import torch
import torch.distributed as dist

from benchmarks.measure import Bench
from benchmarks.suites import SUITES
from tests.support.hosts import LOCAL_ONLY, pretend_host, share_gpus
from tests.support.namespaces import Cable, Network

TIME_LIMIT = 1800
BY_NAME = {suite.__name__: suite for suite in SUITES}
WITH_MPI = ("forms", "objects", "operations", "streaming", "scale")
MPI_LINKS = {"shm": "vader,self", "tcp": "tcp,self"}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"{', '.join(BY_NAME)} (default: up to machines)")
    parser.add_argument("--backend", default="gloo", help="the process group's")
    parser.add_argument("--device", default="cpu", help="where the objects' tensors are")
    parser.add_argument("--transport", default="host", choices=["host", "group"])
    parser.add_argument("--ranks", type=int, nargs="+", help="instead of each suite's own sizes")
    parser.add_argument(
        "--mpi", choices=MPI_LINKS, help="mpi4py's link; tcp puts asyncobj on TCP too"
    )
    parser.add_argument("--no-mpi", action="store_true", help="leave mpi4py out")
    parser.add_argument("--only", help="a regular expression for the cases to run")
    parser.add_argument("--delay", type=float, help="ms each way between network namespaces (root)")
    parser.add_argument("--json", help="append the rows to this JSON Lines file")
    parser.add_argument(
        "--join", action="store_true", help="be one rank, as torchrun or mpirun set"
    )
    args = parser.parse_args()
    if unknown := set(args.suites) - set(BY_NAME):
        parser.error(f"no such suite: {', '.join(unknown)}")
    return args


def run_rank(args, suite, rank, size):
    mpi = None
    if args.mpi and args.join:
        from mpi4py.MPI import COMM_WORLD as mpi

        rank, size = mpi.rank, mpi.size
    if args.mpi == "tcp":
        pretend_host(rank)
    torch.set_num_threads(1)
    if args.device != "cpu" or "nccl" in args.backend:
        torch.cuda.set_device(share_gpus(rank, size))
    dist.init_process_group(args.backend, rank=rank, world_size=size)
    bench = Bench(torch.device(args.device), args.transport, mpi, args.only)
    for case, unit, values in BY_NAME[suite](bench):
        if rank == 0:
            report(args, {"suite": suite, "ranks": size, "case": case, "unit": unit, **values})
    dist.barrier(bench.control)
    dist.destroy_process_group()


def report(args, row):
    def show(value):
        return f"{value * 1e3:.3f} ms" if row["unit"] == "s" else f"{value:.2f}x"

    sides = [side for side in row if side not in ("suite", "ranks", "case", "unit")]
    gain = (
        f"{row['torch'] / row['asyncobj']:5.1f}x" if {"torch", "asyncobj"} <= set(row) else " " * 6
    )
    cells = ", ".join(f"{side} {show(row[side])}" for side in sides)
    print(f"{row['ranks']:3} ranks  {row['case']:<48} {gain}  {cells}", flush=True)
    if args.json:
        with open(args.json, "a") as file:
            print(json.dumps(row | {"mpi": args.mpi, "delay": args.delay}), file=file)


def launch(args, suite, size):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    os.environ.update(LOCAL_ONLY, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    one_rank = ["-m", "benchmarks", suite, "--join"]
    for option in ("backend", "device", "transport", "delay", "json", "only"):
        one_rank += [f"--{option}", str(value)] if (value := getattr(args, option)) else []
    if suite == "machines" and os.geteuid():
        print("left out, since network namespaces need root")
    elif suite == "machines":
        launch_in_namespaces(Cable([2 * rank // size for rank in range(size)], "1gbit"), one_rank)
    elif args.delay is not None:
        launch_in_namespaces(Network(size, args.delay / 1000), one_rank)
    elif suite in WITH_MPI and not args.no_mpi and (args.mpi or has_mpi()):
        launch_with_mpi(args.mpi or "shm", size, [*one_rank, "--mpi", args.mpi or "shm"])
    else:
        launch_by_fork(args, suite, size)


def has_mpi():
    if shutil.which("mpirun") and importlib.util.find_spec("mpi4py"):
        return True
    print("mpi4py is left out; to compare with it, install Open MPI")
    return False


def launch_in_namespaces(network, one_rank):
    with network:
        if any(process.wait(TIME_LIMIT) for process in network.start(*one_rank)):
            sys.exit("a rank failed")


def launch_with_mpi(link, size, one_rank):
    command = ["mpirun", "-np", str(size), "--oversubscribe", "--bind-to", "none"]
    command += ["--allow-run-as-root", "--mca", "pml", "ob1", "--mca", "btl", MPI_LINKS[link]]
    command += ["--mca", "btl_tcp_if_include", "lo", "--mca", "oob_tcp_if_include", "lo"]
    subprocess.run([*command, sys.executable, *one_rank], check=True, timeout=TIME_LIMIT)


def launch_by_fork(args, suite, size):
    # Otherwise each rank's first collections would touch the young objects that it has inherited,
    # and so copy their pages, in the midst of whatever is being timed.
    gc.collect()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(args, suite, r, size)) for r in range(size)]
    for process in ranks:
        process.start()
    give_up_at = time.monotonic() + TIME_LIMIT
    try:
        while any(p.exitcode is None for p in ranks) and not any(p.exitcode for p in ranks):
            if time.monotonic() > give_up_at:
                sys.exit(f"{suite} ran past {TIME_LIMIT} s")
            time.sleep(0.5)
        if any(process.exitcode for process in ranks):
            sys.exit(f"{suite} failed")
    finally:
        for process in ranks:
            process.kill()


def main():
    args = parse_arguments()
    for suite in args.suites or list(BY_NAME)[: list(BY_NAME).index("machines") + 1]:
        if args.join:
            run_rank(args, suite, int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1)))
            continue
        print(f"\n{suite}: {BY_NAME[suite].__doc__}", flush=True)
        for size in args.ranks or SUITES[BY_NAME[suite]]:
            launch(args, suite, size)


if __name__ == "__main__":
    main()
