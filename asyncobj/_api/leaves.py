"""The leaves of a reduction: Python's numbers, NumPy's scalars and arrays, and tensors.

Leaves of any mix are computed on by one library: torch if there is a tensor, and else NumPy.
"""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

Leaves = Sequence[Any]  # There is one from each rank, in rank order.

NUMPY_TYPES = (np.ndarray, np.generic)
TYPES_WITH_DTYPE = (torch.Tensor, *NUMPY_TYPES)

# Torch can read and order the values of these dtypes. It lacks kernels for most others.
COMMON_TORCH_DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)


class Kind(enum.IntEnum):
    """A kind of number. The kind of a mix is the greatest in it."""

    BOOLEAN = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3
    OTHER = 4  # Such as a Fraction, a date, an array of objects or a quantized tensor.


_NUMPY_KINDS = {
    "b": Kind.BOOLEAN,
    "i": Kind.INTEGER,
    "u": Kind.INTEGER,
    "f": Kind.FLOAT,
    "c": Kind.COMPLEX,
}
_TORCH_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_TORCH_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)


def kind_of(leaf: object) -> Kind:
    if isinstance(leaf, TYPES_WITH_DTYPE):
        return kind_of_dtype(leaf.dtype)
    if isinstance(leaf, bool):
        return Kind.BOOLEAN
    if isinstance(leaf, int):
        return Kind.INTEGER
    if isinstance(leaf, float):
        return Kind.FLOAT
    return Kind.COMPLEX if isinstance(leaf, complex) else Kind.OTHER


def kind_of_dtype(dtype: Any) -> Kind:
    if not isinstance(dtype, torch.dtype):
        return _NUMPY_KINDS.get(dtype.kind, Kind.OTHER)
    if dtype.is_floating_point:
        return Kind.FLOAT
    if dtype.is_complex:
        return Kind.COMPLEX
    if dtype in _TORCH_SIGNED or dtype in _TORCH_UNSIGNED:
        return Kind.INTEGER
    return Kind.BOOLEAN if dtype is torch.bool else Kind.OTHER


def as_python(leaf: Any) -> Any:
    """Return a scalar that has a numeric dtype as Python's own number, and any other leaf as is."""
    has_one_number = isinstance(leaf, TYPES_WITH_DTYPE) and leaf.ndim == 0
    if has_one_number and kind_of(leaf) is not Kind.OTHER and not np.ma.is_masked(leaf):
        return leaf.item()
    return leaf


class Torch:
    """The operations that torch and NumPy spell differently, on the device of the result."""

    int64, float64, complex128 = torch.int64, torch.float64, torch.complex128

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        elsewhere = [tensor.device for tensor in tensors if not tensor.is_cpu]
        self._device = elsewhere[0] if elsewhere else tensors[0].device

    def dtype_of(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.dtype
        return torch.from_numpy(np.empty(0, leaf.dtype.name)).dtype

    def promote(self, dtypes: set[Any]) -> Any:
        """Return the dtype that holds all of these, or None if the library knows of none."""
        try:
            return functools.reduce(torch.promote_types, dtypes)
        except RuntimeError:  # Torch does not promote 8-bit floats or most unsigned integers.
            return None

    def convert(self, leaf: Any, dtype: Any) -> Any:
        if isinstance(leaf, NUMPY_TYPES):
            # Torch takes no array that is reversed, read-only or in another byte order.
            leaf = torch.from_numpy(np.array(leaf, leaf.dtype.name, order="C"))
        if not isinstance(leaf, torch.Tensor):
            return torch.tensor(leaf, dtype=dtype, device=self._device)
        return leaf.to(self._device, dtype)

    def result(self, values: Any, dtype: Any) -> Any:
        # A sparse sum may hold several terms for one place, which must be added while still wide.
        return (values.coalesce() if values.is_sparse else values).to(dtype)

    def exceeds(self, values: Any, limit: float) -> bool:
        """Return whether any value is further from 0 than `limit`."""
        if values.is_meta:
            return False
        if values.is_nested:
            return any(self.exceeds(part, limit) for part in values.unbind())
        if values.layout is not torch.strided:
            values = values.to_sparse().coalesce().values()
        return bool((values.abs() > limit).any())

    def where(self, condition: Any, chosen: Any, other: Any) -> Any:
        return torch.where(condition, chosen, other)


class NumPy:
    """The same operations as `Torch` has."""

    int64, float64, complex128 = map(np.dtype, ["int64", "float64", "complex128"])

    def dtype_of(self, leaf: Any) -> Any:
        return leaf.dtype

    def promote(self, dtypes: set[Any]) -> Any:
        return np.result_type(*dtypes)

    def convert(self, leaf: Any, dtype: Any) -> Any:
        return np.asanyarray(leaf, dtype)

    def result(self, values: Any, dtype: Any) -> Any:
        return np.asanyarray(values, dtype)[()]

    def exceeds(self, values: Any, limit: float) -> bool:
        return bool(np.any(abs(values) > limit))

    def where(self, condition: Any, chosen: Any, other: Any) -> Any:
        where: Any = np.ma.where if np.ma.isMaskedArray(other) else np.where
        return where(condition, chosen, other)


class Mix:
    """What leaves have in common. At least one has a dtype, and none is of the kind OTHER."""

    def __init__(self, leaves: Leaves) -> None:
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self.library = library = Torch(tensors) if tensors else NumPy()
        self.kind = max(map(kind_of, leaves))

        widest = {Kind.FLOAT: library.float64, Kind.COMPLEX: library.complex128}
        self.wide_dtype: Any = widest.get(self.kind, library.int64)

        # As in torch and NumPy, a Python number takes the others' dtype if that is of its kind.
        typed = [leaf for leaf in leaves if isinstance(leaf, TYPES_WITH_DTYPE)]
        self.dtype = library.promote({library.dtype_of(leaf) for leaf in typed})
        if self.dtype is None or kind_of_dtype(self.dtype) is not self.kind:
            self.dtype = self.wide_dtype
        if self.dtype.itemsize > self.wide_dtype.itemsize:  # This is NumPy's long double.
            self.wide_dtype = self.dtype


def mix_of(leaves: Leaves) -> Mix | None:
    """Return None for leaves that are left to their own operators."""
    has_dtype = any(isinstance(leaf, TYPES_WITH_DTYPE) for leaf in leaves)
    if not has_dtype or Kind.OTHER in map(kind_of, leaves):
        return None
    return Mix(leaves)
