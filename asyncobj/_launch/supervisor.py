"""`--max-lost`: the launcher stays as the program's parent, and hides the job's first failures.

Whenever a launcher cannot tell whether a failure is among the first, it lets torchrun see it.
"""

import contextlib
import os
import sys
import time
from typing import NoReturn

from asyncobj._launch import child, journal
from asyncobj._launch.child import Child
from asyncobj._launch.journal import Journal, Place

_HEARTBEAT_EVERY = 5.0
_MAX_SILENCE = 60.0  # With no heartbeat for so long, no other launcher is taken to be running.
_POLL_EVERY = 0.5


def find_place(max_lost: int) -> Place:
    """Return this rank's place in the job, or raise `ValueError` if the option cannot work here."""
    if not hasattr(os, "fork"):
        raise ValueError("--max-lost needs an operating system that has fork")
    no_store = (
        "--max-lost counts the lost ranks in torchrun's store, but {}. Start it as in: torchrun "
        f"--nproc-per-node 8 -m asyncobj --max-lost {max_lost} train.py"
    )
    try:
        place = Place.from_environment()
    except KeyError as error:
        why = f"torchrun has not started this process ({error.args[0]} is not set)"
        raise ValueError(no_store.format(why)) from None
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        why = (
            "torchrun does not share it with the ranks (TORCHELASTIC_USE_AGENT_STORE is not True), "
            "as with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
        )
        raise ValueError(no_store.format(why))
    if max_lost >= place.size:
        raise ValueError(f"--max-lost must be below WORLD_SIZE, {place.size}, but is {max_lost}")
    return place


def supervise(program: Child, place: Place, max_lost: int) -> NoReturn:
    """Wait for the program, and exit with the status that torchrun is to see."""
    try:
        record = journal.connect(place)
        # This is written even if the program has ended by now, since the starts mark the attempts.
        record.write("started")
    except RuntimeError as error:
        sys.exit(f"asyncobj: --max-lost cannot reach torchrun's store: {_first_line(error)}")
    status = _wait_with_heartbeats(program, record)
    if status == 0 or program.was_told_to_stop:
        with contextlib.suppress(RuntimeError):
            record.write("succeeded" if status == 0 else "failed")
        child.exit_with(status)
    failure = f"rank {place.rank} {child.describe(status)}"
    try:
        is_tolerated = _tolerate(record, place, max_lost, failure)
    except RuntimeError as error:
        _report(f"{failure}, and torchrun's store has failed: {_first_line(error)}")
        is_tolerated = False
    child.exit_with(0 if is_tolerated else status)


def _wait_with_heartbeats(program: Child, record: Journal) -> int:
    status, store_works = program.wait(_HEARTBEAT_EVERY), True
    while status is None:
        if store_works:  # torch prints a long warning at each failure.
            try:
                record.send_heartbeat()
            except RuntimeError:
                store_works = False
        status = program.wait(_HEARTBEAT_EVERY)
    return status


def _tolerate(record: Journal, place: Place, max_lost: int, failure: str) -> bool:
    """Count and report this rank's failure. Return whether torchrun is to see a success."""
    record.write("failed")
    attempt = record.read()
    if attempt is None:
        _report(f"{failure}, and the job has restarted without it.")
        return False
    count = list(attempt.failed).index(place.rank) + 1
    if count > max_lost:
        _report(f"{failure}. That is lost rank number {count}, above --max-lost {max_lost}.")
        return False
    _report(f"{failure}. The job goes on, having lost {count} of at most {max_lost} (--max-lost).")
    machines = list(attempt.failed.values())[:count]
    if machines.count(place.machine) < place.ranks_on_machine:
        return True
    return wait_for_other_machines(record, max_lost)


def wait_for_other_machines(record: Journal, max_lost: int) -> bool:
    """Stay until the job is over. Return whether it has ended within the limit.

    The launcher of a machine's last rank does this. Once all its ranks have succeeded, that
    machine's agent would take no part in a restart. And it would exit after five minutes, which
    ends the job if it hosts the store.
    """
    heartbeat, heard_at = record.last_heartbeat(), time.monotonic()
    # A launcher that is killed, or whose machine vanishes, never writes that it has ended.
    while time.monotonic() < heard_at + _MAX_SILENCE:
        attempt = record.read()
        if attempt is None or len(attempt.failed) > max_lost:
            return False
        if attempt.is_over():
            return True
        time.sleep(_POLL_EVERY)
        newest = record.last_heartbeat()
        if newest != heartbeat:
            heartbeat, heard_at = newest, time.monotonic()
    _report(f"no other rank's launcher has been heard from for {_MAX_SILENCE:g} s")
    return False


def _report(text: str) -> None:
    # One write keeps the line whole among those of other ranks. A closed stderr changes no status.
    with contextlib.suppress(OSError):
        os.write(2, f"asyncobj: {text}\n".encode())


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
