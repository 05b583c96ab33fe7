"""What a job's scheduler and its runners say to each other, and the terms that they work under."""

import enum
import math
from typing import NamedTuple

TO_SCHEDULER, TO_RUNNER = 0, 1  # These are tags.


class Says(enum.IntEnum):
    """The first field of a header. The comments give the others."""

    # A runner says these.
    REPORT = 1  # The indices done, those failed, those returned, and how many more it wants.
    LEAVE = 2
    STOP = 3  # A problem, which ends the job.
    PING = 4
    BYE = 5  # This answers END or MOVE, and is the last.
    # The scheduler says these.
    GRANT = 6  # Indices.
    DISMISS = 7  # No item is left for this rank, though the job has not ended.
    PONG = 8
    END = 9  # A problem or None. This is the last.
    MOVE = 10  # The next scheduler's rank, and its state. This is the last too.


class Problem(NamedTuple):
    """Why an item or a job has failed."""

    is_loss: bool
    ranks: list[int]
    text: str


class Terms(NamedTuple):
    root: int
    length: int | None  # With None, the root adds the items as it reads them, and they travel.
    is_share: bool = False  # Whether there are no results, and so any rank can schedule.
    timeout: float = math.inf
    chunksize: int | None = None
    return_exceptions: bool = False
    max_retries: int = 0
    max_buffered: float = math.inf  # No new item is granted while results of this size wait.
