"""What a job's scheduler and its runners say to each other, and the terms that they work under."""

import enum
import json
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from asyncobj._protocol.requests import Encoded
from asyncobj._services import records
from asyncobj._services.jobs.problems import Problem
from asyncobj._services.records import Arrived

TO_SCHEDULER, TO_RUNNER = 0, 1  # These are tags.
# No record names more items than this. No more are read ahead either, so no batch can be larger.
MAX_ITEMS = 10_000

Batch = Sequence[int]  # The indices of the items for one call of the user's function.
Made = tuple[int, Encoded | Problem]  # An index and its result, as a rank sends them.
Result = tuple[int, Arrived | Problem]  # The same, as they arrive.


class Says(enum.IntEnum):
    """The first field of a header. The comments give the others."""

    # A runner says these.
    REPORT = 1  # The two lists of a `Parcel`, the indices that it returns, and an `Ask` or None.
    TIMED_OUT = 2  # The indices of one call, and a text on how long it took and where it is.
    EXPIRED = 3  # This answers EXPIRE, after the TIMED_OUT and REPORT that follow from that.
    LEAVE = 4
    STOP = 5  # A problem, which ends the job.
    BYE = 6  # This answers END or MOVE, and is the last.
    # The scheduler says these.
    GRANT = 7  # Indices, their batch size, the bytes of results allowed, the root's item_timeout.
    CANCEL = 8  # An index.
    EXPIRE = 9  # A reason to treat the calls under way as timed out, and to return all else.
    DISMISS = 10  # No item is left for this rank, though the job has not ended.
    RESULTS = 11  # The two lists of a `Parcel`, in a map whose results every rank gets.
    END = 12  # A problem or None. This is the last.
    MOVE = 13  # The `Start` of the next scheduler. This is the last too.


class Terms(NamedTuple):
    """One rank's options. The scheduler follows the root's, and each runner its own rank's."""

    root: int
    length: int | None  # With None, the root adds the items as it reads them, and they travel.
    is_share: bool = False  # Whether there are no results, and so any rank can schedule.
    timeout: float = math.inf
    chunksize: int | None = None
    return_exceptions: bool = False
    max_retries: int = 0
    batch_size: int | None = None
    item_timeout: float = math.inf
    max_buffered: float = math.inf  # This bounds the results that wait for the root's loop.

    @property
    def is_imap(self) -> bool:
        return self.length is None

    @property
    def is_map(self) -> bool:
        return not self.is_share and not self.is_imap


class Ask(NamedTuple):
    wanted: int  # This is a number of items.
    batch_size: int


class Start(NamedTuple):
    """What a scheduler begins with."""

    members: list[int]
    runners: list[int]  # The members that run items.
    first_fresh: int = 0
    returned: Sequence[int] = ()


class Parcel(NamedTuple):
    """The results that share one record. A failed item's object is its problem."""

    indices: list[int]
    failed: list[int]  # These are places in the other two lists.
    objects: list[Encoded]


def pack(results: Iterable[Made]) -> list[Parcel]:
    """Return one parcel or more, so that no small result needs a message of its own."""
    parcel = Parcel([], [], [])
    parcels, nbytes = [parcel], 0
    for index, result in results:
        content = json.dumps(result).encode() if isinstance(result, Problem) else result
        size = len(content) if type(content) is bytes else 0
        if nbytes + size > records.BATCH_BYTES or len(parcel.indices) == MAX_ITEMS:
            if parcel.indices:
                parcel = Parcel([], [], [])
                parcels.append(parcel)
            nbytes = 0
        nbytes += size
        if content is not result:
            parcel.failed.append(len(parcel.indices))
        parcel.indices.append(index)
        parcel.objects.append(content)
    return parcels


def unpack(indices: list[int], failed: list[int], objects: list[Arrived]) -> list[Result]:
    results: list[Result] = list(zip(indices, objects, strict=True))
    for place in failed:
        content = objects[place]
        if isinstance(content, bytes):
            results[place] = indices[place], Problem(*json.loads(content))
    return results
