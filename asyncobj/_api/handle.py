"""What a `Channel` holds, and the way from a call's `group` argument to its session."""

import dataclasses
import functools
from typing import NamedTuple

import torch.distributed as dist

from asyncobj._api import checks, sessions
from asyncobj._call.options import Options
from asyncobj._call.session import Session
from asyncobj._protocol.requests import DEFAULT_MAX_BUFFERED, Context, digest
from asyncobj._runtime import call_site

DEFAULT_MAX_BYTES = 32 * 2**30


class Handle(NamedTuple):
    options: Options
    group: dist.ProcessGroup | None  # None is whichever group is the default at each call.
    transport: str
    why_group: str  # Why "auto" has become "group" whatever the group, if it has.

    def resolve_group(self) -> dist.ProcessGroup | None:
        return dist.group.WORLD if self.group is None else self.group

    def open(self) -> Session | None:
        """Return the session for a call made now, or None if this rank is not a member."""
        return sessions.session_for(self.resolve_group(), self.transport)

    def require_host(self, what: str, session: Session | None = None) -> None:
        """Refuse something that only the host transport has."""
        if self.transport == "group" or (session and session.kind == "group"):
            why = self.why_group or (session.why if session and self.transport != "group" else "")
            because = f"; it is in use because {why}" if why else ""
            raise ValueError(
                f'transport="group" has one call order and cannot take {what}{because}'
            )


class ChannelBase:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle


def handle_for(group: ChannelBase | dist.ProcessGroup | None) -> Handle:
    if isinstance(group, ChannelBase):
        return group._handle
    default = _default_handle(dist.is_gloo_available())
    return default if group is None else default._replace(group=checks.group(group))


def override(
    options: Options, weights_only: bool, map_location: checks.Device, device: checks.Device
) -> Options:
    """Apply the arguments that one of torch's six calls has beside its channel."""
    if not weights_only and map_location is None and device is None:
        return options
    return dataclasses.replace(
        options,
        weights_only=options.weights_only or bool(weights_only),
        map_location=checks.device(map_location, "map_location") or options.map_location,
        device=checks.device(device, "device"),
    )


def choose_transport(transport: str) -> tuple[str, str]:
    if transport not in ("auto", "host", "group"):
        raise ValueError(f'transport must be "auto", "host" or "group", not {transport!r}')
    if transport != "auto" or dist.is_gloo_available():
        return transport, ""
    call_site.warn(
        'torch was built without Gloo, so asyncobj uses transport="group", where calls wait for '
        'the other ranks\' sizes; pass transport="host" for private connections'
    )
    return "group", "torch was built without Gloo"


@functools.lru_cache(maxsize=1024)
def context_for(name: str, max_bytes: float, max_buffered: float) -> Context:
    """The cache also keeps a bound in force after the handle that set it has been dropped."""
    return Context(name, digest(name), max_bytes, max_buffered)


@functools.cache
def _default_handle(has_gloo: bool) -> Handle:
    options = Options(context_for("", DEFAULT_MAX_BYTES, DEFAULT_MAX_BUFFERED))
    return Handle(options, None, *choose_transport("auto"))
