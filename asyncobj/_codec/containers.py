"""Takes mappings, lists and tuples apart, and builds new ones of the same class."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any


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
