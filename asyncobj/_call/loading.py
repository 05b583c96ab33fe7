"""Turns what a transport has brought into objects, under the caller's options and modes.

Who may touch what: any number of threads may call `Unpickling.run`, and one at a time loads.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from asyncobj import _atomic
from asyncobj._call.options import Options
from asyncobj._call.promise import Outcome, Promise
from asyncobj._call.results import Into, Objects
from asyncobj._codec import inline, load, writing
from asyncobj._codec.interpreter import with_quick_switches
from asyncobj._compat import devices, torch_private
from asyncobj._errors import ClosedError
from asyncobj._protocol import agreement
from asyncobj._runtime import workers
from asyncobj._runtime.failures import detach

if TYPE_CHECKING:
    from asyncobj._call.call import Call

END = object()  # This is what an empty message stands for. It ends a rank's stream of items.

# By source: `bytes` for an inline object, or else a payload that has a method `segments`.
Contents = Mapping[int, Any]


def load_plain(
    contents: Contents, options: Options, max_bytes: int = load.LARGE_PICKLE
) -> Objects | None:
    """Load small built-in data, which is safe on any thread. Return None for anything else."""
    objects: Objects = {}
    room = min(options.context.max_bytes, max_bytes)
    for src, content in contents.items():
        if type(content) is not bytes:
            return None
        if not content:
            return {src: END}
        room -= len(content)
        if room < 0 or options.weights_only:
            return None
        obj = objects[src] = inline.load_plain(content)
        if obj is inline.NOT_PLAIN:
            return None
    return objects


class Unpickling(Promise):
    """Loads a call's objects once, which may run the user's code and wait for copies to a device.

    A message keeps this when its receive is withdrawn, for a next one that has the same `settings`.
    """

    def __init__(
        self,
        call: "Call",
        contents: Contents,
        combine: Callable[[Objects], object] | None = None,
        into: Into | None = None,
    ) -> None:
        super().__init__()
        self._request, self._options, self._caller = call.request, call.options, call.caller
        self._calls_trace = call.trace
        self._contents = contents
        self._combine = combine
        self._into = into
        self._runner: _atomic.Once[object] = _atomic.Once()  # It is cleared when that one leaves.
        options = call.options
        self.settings = options.map_location, options.pickle_module, call.caller.device_index

    def run(self, may_import: bool) -> None:
        """Load, unless another thread does. `may_import` says whether to wait for import locks.

        If earlier calls have yet to write to their `into`, this returns, and a worker loads later.
        """
        into = self._into
        if into and not into.write.is_due():
            # The thread that waits for this call may be holding an import lock by then.
            return into.write.when_due(partial(self.run, may_import=False))
        runner = object()
        try:
            if self._runner.decide(runner) is runner and not self.decided():
                self.settle(self._load(may_import))
        except BaseException as error:
            is_interruption = self.decided() or isinstance(error, KeyboardInterrupt)
            if workers.is_main_thread() and is_interruption:
                self.recover()
                raise  # This has interrupted a waiter, and is not the outcome.
            self.fail(detach(error))
        finally:
            if self._runner.peek() is runner:
                self._runner.clear()
        if self.decided():
            if into:
                into.write.end()
            contents, self._contents, self._into = self._contents, {}, None
            for content in contents.values():
                if isinstance(content, writing.Borrowed):
                    content.release()

    def _load(self, may_import: bool) -> Outcome:
        request, options, caller = self._request, self._options, self._caller
        module, into = options.pickle_module, self._into
        if into and not into.write.begin():
            raise ClosedError(f"{request} had ended before it could write to its into")
        with torch_private.real_tensors(caller.grad_enabled), caller.on_stream():
            views_at = into.destination.prepare() if into else ()
            loader = load.Loader(
                options.map_location, caller, module, options.weights_only, may_import, views_at
            )
            encoded = {src: _segments(content) for src, content in self._contents.items()}
            sizes = {src: sum(map(len, segments)) for src, segments in encoded.items()}
            for src, nbytes in sizes.items():
                refusal = agreement.check_size(nbytes, request.context.max_bytes)
                if refusal:
                    raise agreement.refusal_error(request, src, refusal)
            if self._calls_trace:
                self._calls_trace.bytes_in = sum(sizes.values())
            objects = dict(zip(encoded, loader.load_all(list(encoded.values())), strict=True))
            readiness = loader.readiness
            if into:
                return self._place(objects, into, readiness.tensors if readiness else ())
            if self._combine:
                objects = {0: with_quick_switches(partial(self._combine, objects))}
                tensors = readiness.tensors if readiness else ()
                readiness = devices.mark_result(objects[0], tensors=tensors)
        return Outcome(objects, readiness=readiness)

    def _place(self, objects: Objects, into: Into, arrived: Sequence[torch.Tensor]) -> Outcome:
        ((src, obj),) = objects.items()
        content = self._contents[src]
        borrowed = content if isinstance(content, writing.Borrowed) else None
        result, used = into.destination.load(obj, borrowed)
        readiness = devices.mark_result(None, set(filter(devices.is_accelerator, used)), arrived)
        # A call that is made once this one is done must not find it still writing.
        into.write.end()
        return Outcome({src: result}, readiness=readiness)


def _segments(content: Any) -> Sequence[load.Segment]:
    return inline.split(content) if type(content) is bytes else list(content.segments())
