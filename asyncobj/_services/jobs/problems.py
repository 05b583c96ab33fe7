"""Why an item or a job has failed, as plain data that can travel, and the error that this means."""

import contextlib
import enum
from collections.abc import Sequence
from typing import NamedTuple

from asyncobj._errors import AsyncObjError, DeadlineError, PeerLostError, RemoteError
from asyncobj._runtime.failures import add_note, describe, shorten

_MAX_NAMED = 8
# A problem has a traceback and twice this, and must fit in a record, which may take 1 MiB. JSON
# needs up to 12 bytes for a character.
_MAX_MESSAGE = 10_000


class Kind(enum.IntEnum):
    RAISED = 1
    LOST = 2
    LATE = 3


_ERRORS: dict[Kind, type[AsyncObjError]] = {
    Kind.RAISED: RemoteError,
    Kind.LOST: PeerLostError,
    Kind.LATE: DeadlineError,
}


class Problem(NamedTuple):
    kind: Kind
    ranks: list[int]
    text: str
    item: int | None = None  # The index of the item that has failed, if it is one item.
    type_name: str | None = None  # These two are of the exception, if one was raised.
    message: str | None = None

    @property
    def nbytes(self) -> int:
        """About how much memory it takes, for the bounds on what waits."""
        return len(self.text) + len(self.message or "")

    def to_error(self, call: object) -> AsyncObjError:
        """`call` names the operation and its call site."""
        error = _ERRORS[self.kind](f"{call}: {self.text}", ranks=self.ranks)
        error.index = self.item
        if isinstance(error, RemoteError):
            error.type_name, error.message = self.type_name, self.message
        return error


def raised(rank: int, error: BaseException, what: str, index: int | None = None) -> Problem:
    """Describe an exception. `what` begins the text, as "Item 3 failed" does."""
    type_name = type(error).__name__
    try:
        message = shorten(str(error), _MAX_MESSAGE)
    except Exception:
        message = "<exception str() failed>"
    first_line = message.partition("\n")[0]
    headline = f"{type_name}: {first_line}" if first_line else type_name
    text = f"{what} on rank {rank} with {headline}\n{describe(error)}"
    return Problem(Kind.RAISED, [rank], text, index, type_name, message)


def annotate(error: BaseException, what: str, index: int) -> None:
    """Name the item in an exception that the program is to get as it is."""
    add_note(error, what)
    with contextlib.suppress(AttributeError):  # It may be a frozen dataclass.
        if getattr(error, "index", None) is None:  # The class may have its own use for the name.
            error.index = index  # type: ignore[attr-defined]


def name_items(indices: Sequence[int]) -> str:
    """Return "item 3" or "items 3, 4", cut short so that a large batch stays readable."""
    if len(indices) == 1:
        return f"item {indices[0]}"
    text = "items " + ", ".join(map(str, indices[:_MAX_NAMED]))
    if len(indices) > _MAX_NAMED:
        text += f" and {len(indices) - _MAX_NAMED} more"
    return text
