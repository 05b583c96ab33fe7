"""Turns what a transport has brought into objects, under the caller's options and modes."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

from asyncobj._call.options import Options
from asyncobj._call.promise import Promise
from asyncobj._call.results import Objects
from asyncobj._call.transport import Arrived, Work
from asyncobj._codec import inline, load
from asyncobj._compat import devices, torch_private
from asyncobj._protocol import agreement
from asyncobj._protocol.requests import Content
from asyncobj._runtime import call_site, workers

END = object()  # This is what an empty message stands for. It ends a rank's stream of items.

_IMPORT_PATIENCE = 1.0  # How long a worker leaves unpickling to a caller that is importing.

Contents = Mapping[int, Content]


class Loaded(NamedTuple):
    objects: Objects
    readiness: devices.Readiness | None = None


def load_quickly(work: Work, options: Options, contents: Contents) -> Loaded | None:
    """Load small built-in data, which is safe on any thread. Return None for anything else."""
    objects: Objects = {}
    max_bytes, nbytes = work.request.context.max_bytes, 0
    for src, content in contents.items():
        if content == b"":
            return Loaded({src: END})
        if type(content) is not bytes or len(content) > max_bytes or options.weights_only:
            return None
        if (nbytes := nbytes + len(content)) >= load.LARGE_PICKLE:
            return None
        try:
            objects[src] = load.load_builtins(content)
        except Exception:
            return None
    if work.trace:
        work.trace.bytes_in = nbytes
    return Loaded(objects)


def load_fully(work: Work, options: Options, contents: Contents, may_import: bool) -> Loaded:
    """Load any objects. This may run the user's code and wait for copies to a device."""
    request, caller = work.request, work.caller
    arrival = load.Loader(
        options.map_location, caller, options.pickle_module, options.weights_only, may_import
    )
    with torch_private.real_tensors(caller.grad_enabled), caller.on_stream():
        encoded = {src: _segments(content) for src, content in contents.items()}
        sizes = {src: sum(map(len, segments)) for src, segments in encoded.items()}
        for src, nbytes in sizes.items():
            if refusal := agreement.check_size(nbytes, request.context.max_bytes):
                raise agreement.refusal_error(request, src, refusal)
        if work.trace:
            work.trace.bytes_in = sum(sizes.values())
        objects = dict(zip(encoded, arrival.load_all(list(encoded.values())), strict=True))
    return Loaded(objects, arrival.readiness)


def on_worker(job: Callable[[bool], None], promise: Promise, calling_thread: int) -> None:
    """Run a job that unpickles for `promise`. It is told whether it may wait for import locks."""

    def run() -> None:
        if not call_site.is_importing(calling_thread):
            job(True)
        elif not _leave_to_waiter(run_on_waiter, promise, calling_thread):
            job(not call_site.is_importing(calling_thread))

    def run_on_waiter() -> None:
        try:
            job(True)
        except BaseException:
            on_worker(job, promise, calling_thread)  # The waiter was interrupted, so start over.
            raise

    workers.submit(run)


def _leave_to_waiter(chore: Callable[[], None], promise: Promise, calling_thread: int) -> bool:
    """Return whether a thread that waits for `promise` has taken the chore.

    Unpickling may import a module that the caller is in the middle of, and only the caller's own
    thread can do that without waiting for it.
    """
    promise.offer_chore(chore)
    give_up_at = time.monotonic() + (0 if promise.awaits else _IMPORT_PATIENCE)
    while promise.has_chore() and time.monotonic() < give_up_at:
        time.sleep(0.001)
        if not call_site.is_importing(calling_thread):
            break
    return promise.take_chore() is None


def _segments(content: Content) -> Sequence[load.Segment]:
    return inline.split(content) if type(content) is bytes else cast(Arrived, content).segments()
