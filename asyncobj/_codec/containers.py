"""Takes mappings, lists and tuples apart, and builds new ones of the same class."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

T = TypeVar("T")
Place = tuple[Any, ...]  # The keys and indices that lead to something in nested containers.


def is_container(obj: object) -> bool:
    return isinstance(obj, (Mapping, list, tuple))


def name_of(place: Place) -> str:
    """Return a place of `into` as the user would write it."""
    return "into" + "".join(f"[{key!r}]" for key in place)


def parts_of(obj: object) -> dict[Any, Any]:
    """Return a container's items by key or index. Any other object has none."""
    if isinstance(obj, Mapping):
        return dict(obj.items())  # Iterating a TensorDict would give its rows, and not its keys.
    return dict(enumerate(obj)) if isinstance(obj, (list, tuple)) else {}


def rebuild(model: Any, parts: dict[Any, Any], copy_of: Callable[[Any], Any] = copy.copy) -> object:
    """Return a container like `model` that holds `parts`."""
    kind = type(model)
    if isinstance(model, (list, tuple)):
        return kind(*parts.values()) if hasattr(model, "_fields") else kind(parts.values())
    if not isinstance(model, MutableMapping):
        return kind(parts)
    rebuilt = copy_of(model)  # A copy keeps attributes, such as a state dict's `_metadata`.
    for key, part in parts.items():
        rebuilt[key] = part
    return rebuilt


def leaves_of(
    obj: object, place: Place = (), outer: tuple[int, ...] = ()
) -> Iterator[tuple[Place, object]]:
    """Yield all that nested containers hold, with the place of each. An empty one is a leaf."""
    parts = parts_of(obj)
    if not parts:
        yield place, obj
    elif id(obj) not in outer:  # A container may hold itself.
        for key, part in parts.items():
            yield from leaves_of(part, (*place, key), (*outer, id(obj)))


def with_leaves(obj: object, leaves: Mapping[Place, object]) -> object:
    """Return nested containers like `obj`, with these leaves at their places."""
    if () in leaves:
        return leaves[()]
    if not leaves:
        return obj
    parts = parts_of(obj)
    for key, inner in by_first_key(leaves).items():
        parts[key] = with_leaves(parts[key], inner)
    return rebuild(obj, parts)


def by_first_key(values: Mapping[Place, T]) -> dict[Any, dict[Place, T]]:
    """Group values by the first key of their places, and take that key off."""
    groups: dict[Any, dict[Place, T]] = {}
    for place, value in values.items():
        if place:
            groups.setdefault(place[0], {})[place[1:]] = value
    return groups
