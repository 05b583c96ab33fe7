"""What `into` may be, and its first form: containers whose tensors take those that come.

This form only writes tensors. So it refuses every target for which that is not the whole job, as
with some entries of a model's `state_dict()`. `models` has the form that loads a model.
"""

import gc
import types
from collections.abc import Collection
from typing import NamedTuple, Protocol

import torch

from asyncobj._codec import shards, writing
from asyncobj._codec.containers import Place, is_container, leaves_of, name_of, with_leaves
from asyncobj._compat import torch_private

_USE_A_MODEL = "Pass into=model, which loads it as load_state_dict does."
# These lead to a module's globals, and so to tensors that have nothing to do with `into`.
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.FrameType)


class Placed(NamedTuple):
    result: object
    devices: set[torch.device]  # Those that have been written to.


class Destination(Protocol):
    """One call's `into`. Its methods run once all earlier calls have written."""

    def prepare(self) -> Collection[Place]:
        """Return the places of the tensors that `load` only reads, and leaves out of its result."""

    def load(self, obj: object, borrowed: writing.Borrowed | None) -> Placed:
        """Write what has come. Whatever can be checked is checked before the first write."""


class Containers:
    def __init__(self, into: object) -> None:
        """Raise TypeError if `into` is not of this form."""
        if not (is_container(into) or isinstance(into, torch.Tensor)):
            raise TypeError(
                "into must be a tensor, mappings, lists and tuples of tensors, or an object with "
                f"state_dict() and load_state_dict(), not {type(into).__name__}"
            )
        self._leaves = dict(leaves_of(into))
        self._targets = _tensors_among(self._leaves)
        seen: set[int] = set()
        for place, leaf in self._leaves.items():
            if place not in self._targets and _holds_a_tensor(leaf, seen):
                raise TypeError(
                    f"{name_of(place)} is a {type(leaf).__name__} that holds a tensor, which "
                    "would not be written. Put tensors in mappings, lists and tuples, or pass a "
                    "model itself as into."
                )

    def prepare(self) -> Collection[Place]:
        for place, leaf in self._leaves.items():
            _check_target(leaf, place)
        return [
            place
            for place, target in self._targets.items()
            if writing.is_plain(shards.local(target))
        ]

    def load(self, obj: object, borrowed: writing.Borrowed | None) -> Placed:
        sources = _tensors_among(dict(leaves_of(obj)))
        copies = []
        for place in sources | self._targets:
            name = name_of(place)
            if place not in self._targets:
                raise ValueError(f"a tensor has come for {name}, where this rank has none")
            if place not in sources:
                raise ValueError(f"{name} is a tensor, but none has come for that place")
            copies += writing.plan(self._targets[place], sources[place], name, may_split=False)
        result = with_leaves(obj, self._targets)
        writing.run(copies, borrowed)
        # Autograd watches a DTensor itself, and not the local tensor that has been written.
        for target in filter(shards.is_dtensor, self._targets.values()):
            torch.autograd.graph.increment_version(target)
        return Placed(result, {copy.target.device for copy in copies})


def _tensors_among(leaves: dict[Place, object]) -> dict[Place, torch.Tensor]:
    return {place: leaf for place, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}


def _check_target(leaf: object, place: Place) -> None:
    for depth, key in enumerate(place, start=1):
        if isinstance(key, str) and key.rpartition(".")[2] == torch_private.EXTRA_STATE_KEY:
            raise ValueError(f"{name_of(place[:depth])} is a layer's extra state. {_USE_A_MODEL}")
    if not isinstance(leaf, torch.Tensor):
        return
    if torch.nn.parameter.is_lazy(leaf):
        raise ValueError(f"{name_of(place)} has yet to be initialized. {_USE_A_MODEL}")
    if leaf.is_quantized:
        raise ValueError(f"{name_of(place)} is quantized. {_USE_A_MODEL}")
    if not torch_private.has_data(leaf):
        raise no_memory_error(name_of(place))


def no_memory_error(name: str) -> ValueError:
    return ValueError(
        f"{name} is a meta tensor, which has no memory for what came. Give it some first, as "
        "model.to_empty(device=...) does."
    )


def _holds_a_tensor(obj: object, seen: set[int]) -> bool:
    """Search what an object refers to, without running its code. `seen` has the ids to pass by."""
    unseen = [obj]
    while unseen:
        obj = unseen.pop()
        if issubclass(type(obj), torch.Tensor):
            return True
        if id(obj) not in seen and not issubclass(type(obj), _CODE):
            seen.add(id(obj))
            unseen += gc.get_referents(obj)
    return False
