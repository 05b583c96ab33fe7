"""A channel's options, checked once, and the way from them to a session."""

import functools
import pickle
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch
import torch.distributed as dist

from asyncobj._api import checks, sessions
from asyncobj._api.sessions import Session
from asyncobj._protocol.requests import Context, digest


@dataclass(frozen=True)
class Options:
    """These refer to no group, so a pending call that holds them keeps none alive."""

    context: Context
    timeout: float | None
    map_location: torch.device | None
    weights_only: bool
    pickle_module: ModuleType
    copy: bool

    def __post_init__(self) -> None:
        if not hasattr(self.pickle_module, "Pickler"):
            raise TypeError(f"pickle_module needs a Pickler, unlike {self.pickle_module!r}")
        if self.weights_only and self.pickle_module is not pickle:
            raise ValueError("weights_only=True has its own loader and takes no pickle_module")


class Handle(NamedTuple):
    """All that a `Channel` is."""

    options: Options
    group: dist.ProcessGroup | None = None  # None is whichever group is the default at each call.
    transport: str = "auto"
    why_group: str = ""  # Why "auto" has become "group" whatever the group, if it has.
    session: Session | None = None  # A collector stays with the session in which it was opened.

    def resolve_group(self) -> dist.ProcessGroup | None:
        return dist.group.WORLD if self.group is None else self.group

    def open(self) -> Session | None:
        """Return the session for a call made now, or None if this rank is not a member."""
        if self.session:
            return self.session
        group = self.resolve_group()
        return None if checks.is_non_member(group) else sessions.session_for(group, self.transport)

    def require_host(self, what: str, session: Session | None = None) -> None:
        """Refuse something that only the host transport has."""
        if self.transport == "group" or (session and session.kind == "group"):
            why = self.why_group or (session.why if session and self.transport != "group" else "")
            because = f"; it is in use because {why}" if why else ""
            raise ValueError(
                f'transport="group" has one call order and cannot take {what}{because}'
            )


@functools.lru_cache(maxsize=1024)
def context_for(name: str, max_bytes: float, max_buffered: float) -> Context:
    """The cache also keeps a bound in force after the handle that set it has been dropped."""
    return Context(name, digest(name), max_bytes, max_buffered)
