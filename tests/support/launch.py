"""Starts whole interpreters, with a time limit."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.support.hosts import LOCAL_ONLY

ROOT = Path(__file__).parents[2]
TIME_LIMIT = 200


def environment(**extra):
    base = LOCAL_ONLY | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    return os.environ | base | {name: str(value) for name, value in extra.items()}


def torchrun(ranks, *args, cwd=ROOT, **env):
    """Return the output of a run that must succeed."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr", "127.0.0.1", "--nproc-per-node", ranks, *args]
    return run(*command, cwd=cwd, **env)


def run(*command, cwd=ROOT, **env):
    """Return the output of a command that must succeed."""
    command = list(map(str, command))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=cwd, env=environment(**env), **pipes) as process:
        try:
            output = process.communicate(timeout=TIME_LIMIT)[0]
        finally:
            process.send_signal(signal.SIGTERM)  # torchrun then ends its workers
    assert process.returncode == 0 and "terminate called" not in output, output
    return output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def started_ranks(size, *args, **env):
    """Start ranks with no launcher, so that one may die and leave the others running."""
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    env |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    processes = [
        subprocess.Popen(
            [sys.executable, *args], cwd=ROOT, env=environment(RANK=rank, LOCAL_RANK=rank, **env)
        )
        for rank in range(size)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run_program(name, folder, limit=25, module="tests.support.programs"):
    """Run one of a module's programs on two ranks. Return their exit codes and their output."""
    port = free_port()
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": 2, "FOLDER": folder}
    with open(folder / "output", "a") as log:
        command = [sys.executable, "-m", module, name]
        processes = [
            subprocess.Popen(command, env=environment(RANK=rank, **shared), stdout=log, stderr=log)
            for rank in range(2)
        ]
    give_up_at = time.monotonic() + limit
    try:
        for rank, process in enumerate(processes):
            process.wait(give_up_at - time.monotonic())
            (folder / f"ended {rank}").touch()
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], (folder / "output").read_text()
