"""Runs a function on processes that have no group yet, for tests that make an unusual one."""

import os
import socket
import time

from tests.support.hosts import LOCAL_ONLY
from tests.support.ranks import context

TIME_LIMIT = 60


def run_processes(size, function, *args):
    """Call `function(rank, size, *args)` on each, and return their exit codes."""
    processes = [
        context.Process(target=_run, args=(function, rank, size, *args)) for rank in range(size)
    ]
    for process in processes:
        process.start()
    give_up_at = time.monotonic() + TIME_LIMIT
    try:
        for process in processes:
            process.join(max(0, give_up_at - time.monotonic()))
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _run(function, *args):
    os.environ.update(LOCAL_ONLY)
    function(*args)
