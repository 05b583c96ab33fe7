"""What each ReduceOp makes of one leaf from each rank: numbers, tensors or arrays, in any mix."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

Leaves = Callable[[list[Any]], object]

_EXACT_IN_FLOAT32 = 2**24


def _total(leaves: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, leaves)


def _sum(leaves: list[Any]) -> object:
    # Torch and NumPy add two booleans by `or`. Multiplying by 1 makes integers of them.
    return _total([leaf * 1 if _is_boolean(leaf) else leaf for leaf in leaves])


def _is_boolean(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", type(leaf))
    return dtype is torch.bool if isinstance(leaf, torch.Tensor) else bool(dtype == bool)  # noqa: E721


def _average(leaves: list[Any]) -> object:
    if tensors := [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]:
        return _average_tensors(leaves, tensors)
    arrays = [leaf for leaf in leaves if isinstance(leaf, (np.ndarray, np.generic))]
    if arrays and all(array.dtype.kind in "biufc" for array in arrays):
        return _average_arrays(leaves)
    if not arrays and all(leaf == leaves[0] for leaf in leaves):
        return quotient if (quotient := leaves[0] / 1) == leaves[0] else leaves[0]
    total = _total(leaves)
    has_overflowed = isinstance(total, float) and abs(total) == math.inf
    return (
        _total([leaf / len(leaves) for leaf in leaves]) if has_overflowed else total / len(leaves)
    )


def _average_tensors(leaves: list[Any], tensors: list[torch.Tensor]) -> torch.Tensor:
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    is_complex = dtype.is_complex or any(isinstance(leaf, complex) for leaf in leaves)
    wide_type, device = torch.complex128 if is_complex else torch.float64, tensors[0].device
    widen = functools.partial(torch.as_tensor, dtype=wide_type, device=device)
    mean: torch.Tensor = _total(map(widen, leaves)) / len(leaves)
    if (is_complex or dtype in (torch.int64, torch.float64)) and mean.layout is torch.strided:
        mean = _corrected(torch, mean, leaves, widen)
    if dtype.is_complex or (dtype.is_floating_point and not is_complex):
        return mean.to(dtype)
    # Dividing integers gives float32, which cannot hold the larger ones.
    is_small = not is_complex and not (mean.to_dense().abs() > _EXACT_IN_FLOAT32).any()
    return mean.to(torch.get_default_dtype()) if is_small else mean


def _average_arrays(leaves: list[Any]) -> object:
    dtype = np.result_type(*leaves, 1.0)
    widen = functools.partial(np.asanyarray, dtype=(wide_type := np.result_type(dtype, np.float64)))
    with np.errstate(over="ignore", invalid="ignore"):
        mean = _total(map(widen, leaves)) / len(leaves)
        if dtype == wide_type or dtype.kind == "c":
            mean = _corrected(np.ma if np.ma.isMaskedArray(mean) else np, mean, leaves, widen)
    return mean.astype(dtype)[()]


def _corrected(library: Any, mean: Any, leaves: list[Any], widen: Callable[[Any], Any]) -> Any:
    """A sum of 64-bit values can overflow or round, and a complex infinity divides badly."""
    first = widen(leaves[0])
    divided_first = _total(widen(leaf) / len(leaves) for leaf in leaves)
    are_equal = functools.reduce(operator.and_, (widen(leaf) == first for leaf in leaves))
    return library.where(
        are_equal, first, library.where(abs(mean) == math.inf, divided_first, mean)
    )


def _extreme(name: str, is_better: Callable[[Any, Any], bool]) -> Leaves:
    def pick(first: Any, second: Any) -> object:
        if tensors := [leaf for leaf in (first, second) if isinstance(leaf, torch.Tensor)]:
            pair = (torch.as_tensor(leaf, device=tensors[0].device) for leaf in (first, second))
            return getattr(torch, name)(*pair)
        if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
            return getattr(np, name)(first, second)
        # A NaN wins, as it does in a tensor.
        return second if is_better(second, first) or second != second else first

    return functools.partial(functools.reduce, pick)


BY_NAME: dict[str, Leaves] = {
    "SUM": _sum,
    "AVG": _average,
    "PRODUCT": functools.partial(functools.reduce, operator.mul),
    "MIN": _extreme("minimum", operator.lt),
    "MAX": _extreme("maximum", operator.gt),
}
