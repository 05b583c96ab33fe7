"""Keeps an exception for later without keeping the frames that it passed through.

A traceback holds its frames, and they hold the object of the call and often the future itself. So
what is kept has its traceback as text, and no exception that has been raised is kept at all.
"""

import copy
import traceback
import weakref
from typing import NoReturn, TypeVar

from asyncobj._runtime.process import logger

E = TypeVar("E", bound=BaseException)

_MAX_FRAMES = 20
_MAX_NOTES = 20
_MAX_CHARACTERS = 50_000


class EarlierTraceback(Exception):
    """Shows where an exception was first raised, as its `__cause__`."""


class _LogEntry:
    text = ""
    is_read = False

    def write(self) -> None:
        if not self.is_read:
            logger.error(self.text)


class Failed:
    """A future's error. The first reader gets the exception itself, and later ones get copies."""

    def __init__(self, error: BaseException) -> None:
        self.copy = clone(error)
        self._unread = [error]
        self._log = _LogEntry()

    def log_if_never_read(self, origin: object) -> None:
        if not self._log.is_read and not self._log.text:
            self._log.text = f"{origin} failed and nobody read the error: {summary(self.copy)}"
            weakref.finalize(self, self._log.write)

    def mark_read(self) -> None:
        self._log.is_read = True

    def take(self) -> BaseException:
        self.mark_read()
        try:
            return self._unread.pop()
        except IndexError:
            return clone(self.copy)

    def raise_copy(self) -> NoReturn:
        self.mark_read()
        raise clone(self.copy)


def describe(error: BaseException) -> str:
    """Return a traceback as text of bounded length, which is how an error goes to other ranks."""
    report = traceback.TracebackException.from_exception(error, limit=-_MAX_FRAMES, compact=True)
    # From Python 3.14 on, pickle adds a note for each level of an object. Only the end of a long
    # text travels, and that must have the cause.
    notes = getattr(report, "__notes__", None)
    if isinstance(notes, list):
        report.__notes__ = notes[:_MAX_NOTES]
    return shorten("".join(report.format()), _MAX_CHARACTERS)


def shorten(text: str, limit: int) -> str:
    """Keep the two ends of a text that has more than `limit` characters."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit} characters left out] {text[-limit // 2 :]}"


def summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def add_note(error: BaseException, note: str) -> None:
    """Do as `error.add_note` does, which Python 3.10 lacks and a frozen dataclass refuses."""
    BaseException.__setattr__(error, "__notes__", [*getattr(error, "__notes__", []), note])


def detach(error: E) -> E:
    """Replace an exception's traceback, and those of its causes, with text."""
    where = EarlierTraceback("\n" + describe(error))
    if cause := error.__cause__:
        BaseException.__setattr__(cause, "__context__", None)
        cause.with_traceback(None)
    # This goes round a frozen dataclass's own `__setattr__`.
    BaseException.__setattr__(error, "__cause__", cause or where)
    BaseException.__setattr__(error, "__context__", None)
    return error.with_traceback(None)


def clone(error: BaseException) -> BaseException:
    """Copy an exception without its traceback. This never raises, since turns depend on it."""
    try:
        twin = copy.copy(error)
        BaseException.__setattr__(twin, "args", error.args)  # Its constructor may reword them.
    except Exception:  # Its constructor does not take its own `args`, or it is frozen.
        try:
            twin = type(error).__new__(type(error), *error.args)
            twin.__dict__.update(error.__dict__)
        except Exception:
            return RuntimeError(summary(error))
    BaseException.__setattr__(twin, "__cause__", error.__cause__)
    return twin
