"""Rebuilds an object from its segments. Pickles call into this module by name."""

import contextlib
import contextvars
import io
import itertools
import operator
import pickle
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

from asyncobj._codec import memory, survey
from asyncobj._codec.batches import Batch
from asyncobj._codec.containers import Place
from asyncobj._codec.interpreter import with_quick_switches, with_rare_collections
from asyncobj._compat import devices, torch_private
from asyncobj._protocol import wire

Segment = memoryview | torch.Tensor
# A pickle holds a tensor's bytes, or its place in the bundle, or None for the next segment.
Data = bytes | int | None
_Cut = Callable[[torch.Tensor], Sequence[torch.Tensor]]

LIST_MARK = b"["  # A count and that many pickles follow. A lone pickle never starts with this.
PRELUDE_MARK = b"^"  # A pickle of the count of blobs and of the batches comes first.
LARGE_PICKLE = 513 * 1024  # Anything smaller loads in one go, holding the GIL for a few ms.
_MANY_OBJECTS = 2**15  # This much pickle can make enough objects to set the cyclic collector off.

# Rebuilding what these modules name queues no work on an accelerator.
_INERT_MODULES = frozenset({"asyncobj", "builtins", "collections", "numpy"})

_loader: contextvars.ContextVar["Loader"] = contextvars.ContextVar("loader")


class Loader:
    """Loads one call's objects. The copies that it makes to a device have all run when it ends."""

    def __init__(
        self,
        map_location: torch.device | None,
        caller: devices.Caller,
        module: ModuleType,
        weights_only: bool,
        may_import: bool = True,
        views_at: Collection[Place] = (),
    ) -> None:
        """`may_import` says whether to wait for the locks of modules that are being imported.

        The tensors at the places `views_at` may be only views of the bytes that have come, which
        are valid as long as those.
        """
        self._views_at = views_at
        self._views: set[int] = set()  # The numbers of those tensors' storages.
        self._storage_numbers = itertools.count()
        self.map_location = map_location
        self.readiness: devices.Readiness | None = None
        self.ran_user_code = weights_only  # The restricted loader does not say what it has called.
        self.may_import = may_import
        self._on_device: list[torch.Tensor] = []
        self._caller = caller
        self._module = module
        self._weights_only = weights_only
        self._segments: Sequence[Segment] = ()
        self._unread: Iterator[Segment] = iter(())
        self._bundles: dict[torch.device, Sequence[torch.Tensor]] = {}
        self._batches: list[Batch] = []
        self._feeds: dict[int, Iterator[torch.Tensor]] = {}

    def load_all(self, objects: Sequence[Sequence[Segment]]) -> list[object]:
        is_large = sum(len(segments[0]) for segments in objects) >= _MANY_OBJECTS
        token = _loader.set(self)
        try:
            load = partial(with_quick_switches, lambda: list(map(self._load, objects)))
            loaded = with_rare_collections(load) if is_large else load()
        finally:
            _loader.reset(token)
            torch_private.validate_sparse(self._weights_only)
        if self.ran_user_code:
            self.readiness = devices.mark_result(None, tensors=self._on_device)
        elif self._on_device:
            self.readiness = devices.Readiness((), self._on_device)
        return loaded

    def device(self, on_accelerator: bool) -> torch.device:
        if self.map_location is not None:
            return self._caller.resolve(self.map_location)
        return self._caller.device() if on_accelerator else devices.CPU

    def storage(self, data: Data, on_accelerator: bool) -> torch.UntypedStorage:
        if type(data) is bytes or next(self._storage_numbers) not in self._views:
            return self._storage_on(self.device(on_accelerator), data)
        if data is not None:
            return self._storage_on(devices.CPU, data)
        if isinstance(segment := next(self._unread), torch.Tensor):
            start = int(segment.storage_offset())
            return segment.untyped_storage()[start : start + len(segment)]  # type: ignore[no-any-return]
        return memory.as_tensor(segment).untyped_storage()

    def blob(self, number: int) -> bytes:
        segment = self._segments[1 + number]
        assert isinstance(segment, memoryview)
        return memory.as_bytes(segment)

    def feed(self, number: int) -> Iterator[torch.Tensor]:
        if number not in self._feeds:
            batch, target = self._batches[number], self.device(on_accelerator=False)
            self._feeds[number] = iter(self._move(memoryview(batch.data), target, batch.cut))
        return self._feeds[number]

    def _load(self, segments: Sequence[Segment]) -> object:
        pickled = segments[0]
        assert isinstance(pickled, memoryview)
        file: Any = _YieldingFile(pickled) if len(pickled) >= LARGE_PICKLE else io.BytesIO(pickled)
        blob_count, mark = 0, file.read(1)
        if mark == PRELUDE_MARK and not self._weights_only:
            (blob_count, self._batches), mark = pickle.load(file), file.read(1)
        self._segments, self._unread = segments, iter(segments[1 + blob_count :])
        self._bundles, self._feeds = {}, {}
        count = list_length(mark, file)
        if self._views_at and count is None and len(segments) > 1:
            rest = _YieldingFile(pickled[file.tell() :])
            self._views = survey.storages_only_at(self._views_at, rest)
        return (
            self._unpickle(file) if count is None else [self._unpickle(file) for _ in range(count)]
        )

    def _unpickle(self, file: Any) -> object:
        if self._weights_only:
            return torch_private.load_restricted(file, partial(_load_persistent, {}))
        return _unpickler_for(self._module)(file, buffers=map(_as_buffer, self._unread)).load()

    def _storage_on(self, target: torch.device, data: Data) -> torch.UntypedStorage:
        if isinstance(data, int):
            if target not in self._bundles:
                self._bundles[target] = self._open_bundle(target)
            return self._bundles[target][data].untyped_storage()
        segment = next(self._unread) if data is None else memoryview(data)
        if target.type == "cpu" and isinstance(segment, memoryview):
            return memory.storage_of(segment)
        return self._move(segment, target, lambda whole: [whole])[0].untyped_storage()

    def _open_bundle(self, target: torch.device) -> Sequence[torch.Tensor]:
        *_, table, data = self._segments
        assert isinstance(table, memoryview)
        sizes = wire.parse_numbers(table)
        return self._move(
            data, target, lambda whole: torch.ops.aten.split_with_sizes_copy(whole, sizes)
        )

    def _move(self, segment: Segment, target: torch.device, cut: _Cut) -> Sequence[torch.Tensor]:
        """Copy a segment to `target` in one go, and cut it there into separate storages."""
        source = segment if isinstance(segment, torch.Tensor) else memory.as_tensor(segment)
        is_to_accelerator = devices.is_accelerator(target)
        with devices.on_side_stream(target if is_to_accelerator else source.device):
            pieces = cut(torch.empty_like(source, device=target).copy_(source))
        if is_to_accelerator:
            # This keeps the side stream from reusing memory that the caller's stream still needs.
            devices.Readiness((), pieces).order_reader()
            self._on_device += pieces
        return pieces


def tensor(
    data: Data,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    requires_grad: bool,
    on_accelerator: bool,
) -> torch.Tensor:
    loader = _loader.get()
    if type(data) is bytes and not on_accelerator and loader.map_location is None:
        result = torch.empty_strided(shape, stride, dtype=dtype, device=devices.CPU)
        address = result.data_ptr()
        memory.everything[address : address + len(data)] = data
    else:
        raw = loader.storage(data, on_accelerator)
        result = torch.empty(0, dtype=dtype, device=raw.device).set_(raw, 0, shape, stride)
    return result.requires_grad_() if requires_grad else result


def storage(data: Data, dtype: torch.dtype | None, on_accelerator: bool) -> object:
    raw = _loader.get().storage(data, on_accelerator)
    return raw if dtype is None else torch_private.typed(raw, dtype)


def blob(number: int) -> bytes:
    return _loader.get().blob(number)


def feed(number: int) -> Iterator[torch.Tensor]:
    return _loader.get().feed(number)


def device(on_accelerator: bool) -> torch.device:
    return _loader.get().device(on_accelerator)


def _load_persistent(loaded: dict[int, object], persistent_id: Any) -> object:
    _, key, data, dtype, on_accelerator = persistent_id
    if key < 0:
        return device(on_accelerator)
    if key not in loaded:
        loaded[key] = storage(data, dtype, on_accelerator)
    return loaded[key]


def _as_buffer(segment: Segment) -> memoryview:
    """Return a view whose `obj` is exactly that memory, since pickle's own recipe reads `obj`."""
    assert isinstance(segment, memoryview)
    return np.frombuffer(memory.owned(segment), np.uint8).data


def list_length(mark: bytes, file: Any) -> int | None:
    """Return how many pickles follow a mark that has just been read, or None if it begins one."""
    if mark == LIST_MARK:
        return wire.parse_numbers(file.read(8))[0]
    file.seek(-1, io.SEEK_CUR)
    return None


@cache
def _unpickler_for(pickle_module: ModuleType) -> Any:
    class Unpickler(getattr(pickle_module, "Unpickler", pickle.Unpickler)):  # type: ignore[misc]
        def find_class(self, module: str, name: str) -> object:
            loader, found = _loader.get(), None
            if not loader.may_import:
                with contextlib.suppress(KeyError, AttributeError):
                    found = operator.attrgetter(name)(sys.modules[module])
            found = super().find_class(module, name) if found is None else found
            is_inert = isinstance(found, torch.dtype) or found is torch_private.rebuild_parameter
            if not is_inert and module.partition(".")[0] not in _INERT_MODULES:
                loader.ran_user_code = True
            return found

    return Unpickler


class _YieldingFile:
    """Reads in Python, so that the unpickler lets other threads run at each of its frames."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._at = 0

    def read(self, count: int) -> bytes:
        return bytes(self._take(count))

    def readinto(self, target: memoryview) -> int:
        taken = self._take(len(target))
        target[: len(taken)] = taken
        return len(taken)

    def readline(self) -> bytes:
        return self.read(bytes(self._data[self._at : self._at + 4096]).find(b"\n") + 1)

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, _: int) -> None:
        """Move from the current position."""
        self._at += offset

    def _take(self, count: int) -> memoryview:
        taken = self._data[self._at : self._at + count]
        self._at += len(taken)
        return taken
