"""What a `Channel` holds, and the way from a call's `group` argument to its session."""

import dataclasses
import functools
import os

import torch.distributed as dist

from asyncobj._api import checks, sessions
from asyncobj._call.options import Options
from asyncobj._call.session import Session
from asyncobj._protocol.requests import DEFAULT_MAX_BUFFERED, Context, digest
from asyncobj._runtime import call_site

DEFAULT_MAX_BYTES = 32 * 2**30


@dataclasses.dataclass(slots=True)
class Handle:
    options: Options
    group: dist.ProcessGroup | None  # None is whichever group is the default at each call.
    transport: str
    why_group: str  # Why "auto" has become "group" whatever the group, if it has.
    is_shared: bool = False  # Whether it serves all the calls that are given no group.
    last_size: int = 1  # The number of ranks that it was last used with.

    def on_group(self, group: dist.ProcessGroup | None) -> "Handle":
        """Return a handle that has the same options, and has not been used."""
        return Handle(self.options, group, self.transport, self.why_group)

    def resolve_group(self) -> dist.ProcessGroup | None:
        """Return the group for a use made now. None is the group of a program that runs alone."""
        group = dist.group.WORLD if self.group is None else self.group
        if group is None:
            self._require_alone()
        elif self.group is None:
            self.last_size = group.size()
        return group

    def open(self) -> Session | None:
        """Return the session for a call made now, or None if this rank is not a member."""
        # Every call comes here, so this takes the size from the session and does not ask torch.
        group = dist.group.WORLD if self.group is None else self.group
        if group is None:
            self._require_alone()
        session = sessions.session_for(group, self.transport)
        if session is not None:
            self.last_size = session.size
        return session

    def describe_rank(self) -> str:
        """Say which rank this is. That never raises, and does not count as a use."""
        try:
            group = dataclasses.replace(self).resolve_group()
        except ValueError:
            return "no process group"
        if group is None:
            return "rank 0 of 1"
        if checks.is_non_member(group):
            return "rank -1 of -1"
        return f"rank {group.rank()} of {group.size()}"

    def require_host(self, what: str, session: Session | None = None) -> None:
        """Refuse something that only the host transport has."""
        if self.transport == "group" or (session and session.kind == "group"):
            why = self.why_group or (session.why if session and self.transport != "group" else "")
            because = f"; it is in use because {why}" if why else ""
            raise ValueError(
                f'transport="group" has one call order and cannot take {what}{because}'
            )

    def _require_alone(self) -> None:
        """With no process group, refuse to act as the only rank of a program that has several."""
        if self.last_size > 1 and not self.is_shared:
            raise ValueError(
                f"this Channel was used with a default process group of {self.last_size} ranks, "
                "which has been destroyed; make this call before destroy_process_group, or call "
                "torch.distributed.init_process_group again"
            )
        world_size = os.environ.get("WORLD_SIZE", "").strip()
        if world_size.isdecimal() and int(world_size) > 1:
            raise ValueError(
                f"WORLD_SIZE is {world_size}, but there is no default process group; make this "
                "call after torch.distributed.init_process_group and before "
                "destroy_process_group, or unset WORLD_SIZE if this process is to run alone"
            )


class ChannelBase:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle


def handle_for(group: ChannelBase | dist.ProcessGroup | None) -> Handle:
    if isinstance(group, ChannelBase):
        return group._handle
    default = _default_handle(dist.is_gloo_available())
    return default if group is None else default.on_group(checks.group(group))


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
    return Context(name, digest(name), max_bytes, max_buffered)


@functools.cache
def _default_handle(has_gloo: bool) -> Handle:
    options = Options(context_for("", DEFAULT_MAX_BYTES, DEFAULT_MAX_BUFFERED))
    return Handle(options, None, *choose_transport("auto"), is_shared=True)
