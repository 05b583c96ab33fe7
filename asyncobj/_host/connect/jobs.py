"""What this process knows of its job's other processes, whichever group it learned that in.

A job lasts from `init_process_group` to the next. A subgroup's first call can then reach its
members without the store, and knows of the deaths that other groups have seen.

Who may touch what: any thread may call the functions. Only the I/O thread changes a `Job`.
"""

import os
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

from asyncobj._protocol.agreement import Loss
from asyncobj._runtime.process import shared


class Job:
    def __init__(self, world: dist.ProcessGroup | None) -> None:
        self.token = os.urandom(16).hex()
        self.endpoints: dict[int, bytes] = {}  # By global rank.
        self.deaths: dict[int, Loss] = {}  # By global rank.
        self.world = None if world is None else weakref.ref(world)

    def is_replaced(self) -> bool:
        """Return whether the default group has been made anew since this job began."""
        return self.world is not None and _latest_job() is not self


class Place(NamedTuple):
    """Where a group stands in its job."""

    job: Job
    global_ranks: Sequence[int]
    name: str


class _Jobs:
    def __init__(self) -> None:
        self.latest = Job(None)
        self.subgroups: weakref.WeakKeyDictionary[object, Place] = weakref.WeakKeyDictionary()
        self.by_world: weakref.WeakKeyDictionary[object, Job] = weakref.WeakKeyDictionary()


def place_of(group: dist.ProcessGroup) -> Place:
    """A group that is outside the default world, and not made from another, is a job of its own."""
    place = shared(_Jobs).subgroups.get(group)
    if place:
        return place
    if is_registered(group):
        return Place(_latest_job(), dist.get_process_group_ranks(group), group.group_name)
    return Place(Job(None), range(group.size()), "")


def note_subgroup(group: dist.ProcessGroup, place: Place) -> None:
    shared(_Jobs).subgroups[group] = place


def is_registered(group: dist.ProcessGroup | None) -> bool:
    """Return whether `group` belongs to the default world, and so has global ranks."""
    if group is None:
        return False
    try:
        dist.get_global_rank(group, 0)
    except ValueError:
        return False
    return True


def is_of_threads(group: dist.ProcessGroup) -> bool:
    """Return whether a group is a world of its own inside this process, as `run_ranks` makes."""
    return not is_registered(group) and isinstance(group.get_group_store(), dist.HashStore)


def _latest_job() -> Job:
    """Return the job of the default group last seen, which stays when that is destroyed too."""
    jobs = shared(_Jobs)
    world = dist.group.WORLD
    if world is not None:
        # If two threads make a job at once, `setdefault` gives both the same one.
        jobs.latest = jobs.by_world.get(world) or jobs.by_world.setdefault(world, Job(world))
    return jobs.latest
