"""SUM, PRODUCT and AVG of one leaf from each rank. They accumulate wide, and round once."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from asyncobj._api.leaves import TYPES_WITH_DTYPE, Kind, Leaves, Mix, Torch, as_python, mix_of

Operator = Callable[[Any, Any], Any]

_EXACT_IN_FLOAT32 = 2**24


def sum_of_numbers(numbers: Leaves) -> Any:
    # The built-in `sum` rounds differently from Python 3.12 on, and all ranks must get one result.
    total = functools.reduce(operator.add, numbers)
    return int(total) if type(total) is bool else total


def sum_of_leaves(leaves: Leaves) -> Any:
    mix = mix_of(leaves)
    if mix is None:
        return functools.reduce(operator.add, _as_objects(leaves))
    dtype = mix.library.int64 if mix.kind is Kind.BOOLEAN else mix.dtype
    return _accumulate(operator.add, leaves, mix, dtype)


def product_of_numbers(numbers: Leaves) -> Any:
    return functools.reduce(operator.mul, numbers)


def product_of_leaves(leaves: Leaves) -> Any:
    mix = mix_of(leaves)
    if mix is None:
        return product_of_numbers(_as_objects(leaves))
    return _accumulate(operator.mul, leaves, mix, mix.dtype)


def mean_of_numbers(numbers: Leaves) -> Any:
    first, count = numbers[0], len(numbers)
    if numbers.count(first) == count:
        # Adding and dividing could round. So could making a float of a large integer.
        quotient = first / 1
        return quotient if quotient == first else first
    total = functools.reduce(operator.add, numbers)
    if isinstance(total, float) and math.isinf(total):
        return sum_of_numbers([number / count for number in numbers])
    return total / count


def mean_of_leaves(leaves: Leaves) -> Any:
    mix = mix_of(leaves)
    if mix is not None:
        with np.errstate(over="ignore", invalid="ignore"):
            return _mean(leaves, mix)
    objects = _as_objects(leaves)
    if any(isinstance(leaf, TYPES_WITH_DTYPE) for leaf in objects):
        return functools.reduce(operator.add, objects) / len(objects)
    return mean_of_numbers(objects)


def _as_objects(leaves: Leaves) -> Leaves:
    """Prepare leaves for their own operators, so that no two of them meet in a narrow dtype."""
    if any(isinstance(leaf, np.ndarray) and leaf.dtype == object for leaf in leaves):
        return [leaf.astype(object) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
    return [as_python(leaf) for leaf in leaves]


def _fold(operation: Operator, leaves: Leaves, mix: Mix, dtype: Any) -> Any:
    """Combine the leaves in `dtype`. They are converted one at a time, to spare memory."""
    return functools.reduce(operation, (mix.library.convert(leaf, dtype) for leaf in leaves))


def _accumulate(operation: Operator, leaves: Leaves, mix: Mix, dtype: Any) -> Any:
    with np.errstate(over="ignore", invalid="ignore"):
        if mix.kind <= Kind.INTEGER:
            return _accumulate_integers(operation, leaves, mix, dtype)
        return mix.library.result(_fold(operation, leaves, mix, mix.wide_dtype), dtype)


def _accumulate_integers(operation: Operator, leaves: Leaves, mix: Mix, dtype: Any) -> Any:
    """Return the exact result in `dtype` if it fits there, or else in int64.

    Neither library reports an overflow, so the result is computed twice. In int64 it is exact but
    for a multiple of 2**64. In float64 it is near enough to show whether that multiple is 0.
    """
    library = mix.library
    to_wrap: list[Any] = [leaf for leaf in leaves if isinstance(leaf, TYPES_WITH_DTYPE)]
    to_estimate = to_wrap.copy()
    integers = [leaf for leaf in leaves if not isinstance(leaf, TYPES_WITH_DTYPE)]
    if integers:
        # Python's integers may be of any size, so they are combined exactly and then cut down.
        exact = functools.reduce(operation, integers)
        to_wrap.append((exact + 2**63) % 2**64 - 2**63)
        to_estimate.append(float(max(-(2**128), min(exact, 2**128))))
    wrapped = _fold(operation, to_wrap, mix, library.int64)
    estimate = _fold(operation, to_estimate, mix, library.float64)

    for candidate_dtype in (dtype, library.int64):
        candidate = library.result(wrapped, candidate_dtype)
        lost_bits = library.convert(candidate, library.int64) - wrapped
        if library.exceeds(library.convert(lost_bits, library.float64), 0):
            continue
        # An estimate that went to infinity and then met a factor of 0 is NaN, which passes.
        error = library.convert(candidate, library.float64) - estimate
        if not library.exceeds(error, 2.0**62):
            return candidate
    raise OverflowError("the result does not fit in int64. Pass floats, or Python's own integers.")


def _mean(leaves: Leaves, mix: Mix) -> Any:
    library = mix.library
    are_integers = mix.kind <= Kind.INTEGER
    wide_dtype = library.float64 if are_integers else mix.wide_dtype
    mean = _fold(operator.add, leaves, mix, wide_dtype) / len(leaves)

    has_spare_bits = mix.dtype.itemsize < 8 and mix.kind is not Kind.COMPLEX
    is_sparse = isinstance(mean, torch.Tensor) and mean.layout is not torch.strided
    if not has_spare_bits and not is_sparse:
        mean = _corrected_mean(mean, leaves, mix, wide_dtype)

    if not are_integers:
        return library.result(mean, mix.dtype)
    # Dividing integer tensors gives float32, which cannot hold the larger means.
    if isinstance(library, Torch) and not library.exceeds(mean, _EXACT_IN_FLOAT32):
        return library.result(mean, torch.get_default_dtype())
    return library.result(mean, wide_dtype)


def _corrected_mean(mean: Any, leaves: Leaves, mix: Mix, wide_dtype: Any) -> Any:
    """A sum of 64-bit values can overflow or round, and a complex infinity divides badly."""
    library = mix.library
    first = library.convert(leaves[0], wide_dtype)
    are_equal = first == first
    sum_of_quotients = first / len(leaves)
    for leaf in leaves[1:]:
        wide = library.convert(leaf, wide_dtype)
        are_equal = are_equal & (wide == first)
        sum_of_quotients = sum_of_quotients + wide / len(leaves)
    mean = library.where(abs(mean) == math.inf, sum_of_quotients, mean)
    return library.where(are_equal, first, mean)
