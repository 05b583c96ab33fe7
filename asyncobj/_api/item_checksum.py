"""A checksum of a sample of the items of `map` or `share`, by which the ranks compare them.

Equal items must never give two checksums. So a value is described by what it equals, whatever its
type: 1 as 1.0, and a list as a tuple, a range or an array. The sample's places follow from lengths
alone, never from the order of a set or of a dict's keys.

Only known types are read, so none of the user's code runs. A value of any other type may equal
anything, so a sample that meets one gives no checksum, and that rank agrees with every other.
"""

import array
import os
import pathlib
import sys
from collections import OrderedDict, defaultdict
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from asyncobj._api.leaves import COMMON_TORCH_DTYPES
from asyncobj._compat import torch_private
from asyncobj._protocol.requests import digest

# The most values that are read in all. A container divides its budget among its parts.
_BUDGET = 4096
_PLACES = 64  # The most places that are read in one sequence.
_CHARACTERS_PER_VALUE = 16  # This converts a budget to a length of text.
_MIN_CHARACTERS = 128
_MAX_ITEMSIZE = 2**16  # Reading a string from an array copies all of it.
_MAX_BITS = 2**16  # Hashing an integer reads all of it.

_NUMBERS = (bool, int, float, complex, Fraction, Decimal)
_PATHS = (type(pathlib.Path()), type(pathlib.PurePath()), os.DirEntry)
_TEXTS = (str, bytes, bytearray)
_DICTS = (dict, OrderedDict, defaultdict)


class _Unknown(Exception):
    """A value cannot be read cheaply and with no side effect."""


def checksum_of(items: Any) -> int | None:
    """Return None for items that cannot be compared. `items` has a length and takes an index."""
    kind = type(items)
    is_series = _is_readable_series(items)
    with torch_private.real_tensors():
        # A job reads a text or a dict by position too, so that is how they are compared.
        if not (is_series or kind in _TEXTS or kind in _DICTS or _is_sequence(items)):
            return None
        by_position = items.iloc if is_series else items
        try:
            return digest(_describe_sequence(by_position, len(items), _BUDGET))
        except _Unknown:
            return None


def _describe(value: Any, budget: int) -> str:
    kind = type(value)
    if kind in _TEXTS:
        return _describe_text(value, budget)
    if kind in _NUMBERS:
        return _describe_number(value)
    if value is None:
        return "missing"
    if kind in _PATHS:
        return _describe(os.path.normcase(value), budget)
    if kind in _DICTS or kind in (set, frozenset):
        return _describe_unordered(value, budget)
    if _is_sequence(value):
        return _describe_sequence(value, _length(value), budget)
    if _is_readable_array(value):  # It has no dimensions.
        item = value.item()
        if type(item) in _NUMBERS or type(item) in _TEXTS:
            return _describe(item, budget)
    raise _Unknown


def _describe_number(number: Any) -> str:
    if type(number) is int and number.bit_length() > _MAX_BITS:
        raise _Unknown
    is_nan = number.is_nan() if type(number) is Decimal else number != number
    if is_nan:
        return "missing"  # Pandas makes a NaN of None.
    # Equal numbers of any types have one hash, in every process. -1 shares its hash with -2.
    return "minus one" if number == -1 else str(hash(number))


def _describe_text(text: str | bytes | bytearray, budget: int) -> str:
    limit = max(_MIN_CHARACTERS, _CHARACTERS_PER_VALUE * budget)
    step = len(text) // limit + 1
    # Long names and prompts often differ only near their ends.
    pieces = [text] if step == 1 else [text[:limit], text[::step], text[-limit:]]
    return ascii([len(text), *(p if isinstance(p, str) else bytes(p) for p in pieces)])


def _describe_sequence(sequence: Any, length: int, budget: int) -> str:
    count = min(length, _PLACES, budget)
    # The places are evenly spaced, from the first to the last.
    places = [number * (length - 1) // max(count - 1, 1) for number in range(count)]
    # The budget at least halves at each level, so a list that holds itself has an end too.
    share = budget // max(count, 2)
    parts = [_describe(sequence[place], share) for place in places]
    return f"{length}[{','.join(parts)}]"


def _describe_unordered(container: Any, budget: int) -> str:
    """No sample is the same in every order, so this reads all of the entries or none."""
    length = len(container)
    if not 0 < length <= budget:
        return f"{length}{{}}"
    share = budget // (2 * length)
    if isinstance(container, dict):
        entries = container.items()
        parts = [f"{_describe(key, share)}:{_describe(value, share)}" for key, value in entries]
    else:
        parts = [_describe(member, share) for member in container]
    return f"{length}{{{','.join(sorted(parts))}}}"


def _length(sequence: Any) -> int:
    try:
        return len(sequence)
    except OverflowError:  # A range may be longer than `len` can say.
        raise _Unknown from None


def _is_sequence(value: Any) -> bool:
    kind: Any = type(value)
    if kind in (list, tuple, range, array.array):
        return True
    if issubclass(kind, tuple):  # A named tuple is read and compared by tuple's own code.
        names = ("__len__", "__getitem__", "__eq__")
        return all(getattr(kind, name) is getattr(tuple, name) for name in names)
    return _is_readable_array(value) and value.ndim > 0


def _is_readable_array(value: Any) -> bool:
    """Return whether this is a plain array, NumPy scalar or host tensor."""
    kind = type(value)
    if kind is torch.Tensor:
        is_dense = value.layout is torch.strided and not value.is_nested
        return bool(is_dense and value.is_cpu and value.dtype in COMMON_TORCH_DTYPES)
    if kind is np.ndarray or (issubclass(kind, np.generic) and kind.__module__ == "numpy"):
        return value.dtype.kind in "biufcSUO" and value.itemsize <= _MAX_ITEMSIZE
    return False


def _is_readable_series(items: Any) -> bool:
    if type(items) is not getattr(sys.modules.get("pandas"), "Series", None):
        return False
    # A Series may keep its values in an extension array of the user's.
    return type(items.array).__module__.partition(".")[0] == "pandas"
