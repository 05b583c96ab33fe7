"""MIN and MAX of one leaf from each rank. Each value of the result is exactly one of the inputs.

Torch and NumPy compare two dtypes by rounding both to a third, so only leaves of one dtype are
left to them. A NaN wins in every case, as it does there.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from asyncobj._api.leaves import (
    COMMON_TORCH_DTYPES,
    Kind,
    Leaves,
    Torch,
    as_python,
    kind_of,
    mix_of,
)

_EXACT_IN_FLOAT64 = 2**53


class Extreme(NamedTuple):
    is_better: Callable[[Any, Any], bool]
    of_tensors: Callable[[Any, Any], Any]
    of_arrays: Callable[[Any, Any], Any]

    def of_numbers(self, numbers: Leaves) -> Any:
        is_better, best = self.is_better, numbers[0]
        for number in numbers:
            if is_better(number, best) or number != number:
                best = number
        return best

    def of_leaves(self, leaves: Leaves) -> Any:
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]
        if not tensors and not arrays:
            numbers = [as_python(leaf) for leaf in leaves]
            return leaves[numbers.index(self.of_numbers(numbers))]
        if len(tensors) == len(leaves):
            dtype, library = tensors[0].dtype, Torch(tensors)
            if dtype in COMMON_TORCH_DTYPES and all(tensor.dtype is dtype for tensor in tensors):
                on_one_device = (library.convert(tensor, dtype) for tensor in tensors)
                return functools.reduce(self.of_tensors, on_one_device)
        if len(arrays) == len(leaves):
            has_one_dtype = len({array.dtype for array in arrays}) == 1
            are_times = all(array.dtype.kind in "mM" for array in arrays)
            if has_one_dtype or are_times:
                return functools.reduce(self.of_arrays, arrays)
        return self._of_mixed(leaves)

    def _of_mixed(self, leaves: Leaves) -> Any:
        """Compare on the host, and then find a dtype that holds the winners."""
        arrays = _comparable(leaves)
        pick: Any = self.of_arrays
        if arrays[0].dtype == object:
            pick = np.frompyfunc(lambda *pair: self.of_numbers(pair), 2, 1)
        with np.errstate(all="ignore"):
            best = np.asanyarray(functools.reduce(pick, arrays), arrays[0].dtype)
            return _in_a_dtype_that_holds(best, leaves)


MIN = Extreme(operator.lt, torch.minimum, np.minimum)
MAX = Extreme(operator.gt, torch.maximum, np.maximum)


def _comparable(leaves: Leaves) -> list[Any]:
    """Return the leaves unrounded, as arrays of float64 or else of Python's numbers."""
    arrays = [_as_array(leaf) for leaf in leaves]
    dtype = np.float64 if all(map(_fits_float64, arrays)) else object
    return [array.astype(dtype, copy=False) for array in arrays]


def _as_array(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return np.asanyarray(leaf)
    # NumPy lacks most of torch's narrow floats.
    return (leaf.double() if leaf.is_floating_point() else leaf).numpy(force=True)


def _fits_float64(array: Any) -> bool:
    if kind_of(array) is Kind.INTEGER:
        return not np.any(abs(array.astype(np.float64)) >= _EXACT_IN_FLOAT64)
    return kind_of(array) <= Kind.FLOAT and array.itemsize <= 8


def _holds(candidate: Any, exact: Any) -> bool:
    first, second = _comparable([candidate, exact])
    differs = (first != second) & ((first == first) | (second == second))
    return not np.any(differs)


def _in_a_dtype_that_holds(best: Any, leaves: Leaves) -> Any:
    """Prefer the dtype that the leaves have in common, and else take one of 64 bits."""
    mix = mix_of([leaf for leaf in leaves if hasattr(leaf, "dtype")])
    if mix is None:
        return best[()]
    are_integers = max(map(kind_of, leaves)) <= Kind.INTEGER
    for name in ("int64", "uint64", "float64") if are_integers else ("float64", "int64", "uint64"):
        try:
            wide = best.astype(name)
        except (OverflowError, ValueError):  # A Python number is out of range, or is NaN.
            continue
        if _holds(wide, best):
            wide = mix.library.convert(wide, mix.library.dtype_of(wide))
            narrow = mix.library.result(wide, mix.dtype)
            return narrow if _holds(narrow, best) else wide[()]
    if best.ndim == 0 or not isinstance(mix.library, Torch):
        return best[()]  # This is a Python number, or an array of them.
    raise OverflowError("no dtype holds all of the result exactly. Pass one dtype on every rank.")
