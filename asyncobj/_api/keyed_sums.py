"""The default op for containers whose own `+` adds numbers by key: `Counter` and pandas' tables.

Their `+` computes in the numbers' own dtype, so it may wrap or round at each rank. Here it only
decides which keys the result has, and the numbers at each key are then added as SUM adds them.
"""

import functools
import operator
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncobj._api.arithmetic import sum_of_leaves
from asyncobj._api.leaves import TYPES_WITH_DTYPE, as_python


def are_keyed(values: Sequence[Any]) -> bool:
    """Return whether `sum_by_key` takes these. A subclass may have a `+` of its own."""
    pandas = sys.modules.get("pandas")  # There is no table until something has imported this.
    known = (Counter, pandas.Series, pandas.DataFrame) if pandas else (Counter,)
    types = set(map(type, values))
    return len(types) == 1 and type(values[0]) in known


def sum_by_key(values: Sequence[Any]) -> Any:
    if len(values) == 1:
        return values[0]
    if isinstance(values[0], Counter):
        return _sum_of_counters(values)
    return _sum_of_tables(values)


def _sum_of_counters(counters: Sequence[Counter[Any]]) -> Counter[Any]:
    types = {kind for counter in counters for kind in map(type, counter.values())}
    if not any(issubclass(kind, TYPES_WITH_DTYPE) for kind in types):
        return functools.reduce(operator.add, counters)
    total = _in_python_numbers(counters[0])
    terms = {key: [count] for key, count in counters[0].items()}
    for counter in counters[1:]:
        total = total + _in_python_numbers(counter)
        for key, count in counter.items():
            terms.setdefault(key, []).append(count)
        # Each `+` drops the keys whose counts so far are not positive.
        terms = {key: terms[key] for key in total}
    return Counter({key: sum_of_leaves(counts) for key, counts in terms.items()})


def _in_python_numbers(counter: Counter[Any]) -> Counter[Any]:
    return Counter({key: as_python(count) for key, count in counter.items()})


def _sum_of_tables(tables: Sequence[Any]) -> Any:
    total = functools.reduce(operator.add, tables)
    aligned = [table.align(total, join="right")[0] for table in tables]
    # Where labels repeat and also differ between ranks, no row belongs to one row of the total.
    if total.empty or any(table.shape != total.shape for table in aligned):
        return total
    if total.ndim == 1:
        return type(total)(_sum_of_columns(aligned, total), total.index, name=total.name)
    columns = {
        position: _sum_of_columns([table.iloc[:, position] for table in aligned], column)
        for position, (_, column) in enumerate(total.items())
    }
    return type(total)(columns, total.index).set_axis(total.columns, axis="columns")


def _sum_of_columns(columns: Sequence[Any], total: Any) -> Any:
    """Return the values for `total`, which is what the columns' own `+` has given."""
    if not all(map(_holds_numbers, [*columns, total])):
        return total
    if isinstance(total.dtype, np.dtype):
        return sum_of_leaves([column.to_numpy() for column in columns])
    # These are pandas' nullable numbers. A value that is missing on any rank stays missing.
    is_missing = total.isna().to_numpy()
    present = [column[~is_missing] for column in columns]
    sums = sum_of_leaves([part.to_numpy(_numpy_dtype(part.dtype)) for part in present])
    values = np.zeros(len(total), sums.dtype)
    values[~is_missing] = sums
    nullable = sys.modules["pandas"].array(values)
    nullable[is_missing] = None
    return nullable


def _holds_numbers(column: Any) -> bool:
    if isinstance(column.dtype, np.dtype):
        return column.dtype.kind in "biufc"
    arrays = sys.modules["pandas"].arrays
    return type(column.array) in (arrays.BooleanArray, arrays.IntegerArray, arrays.FloatingArray)


def _numpy_dtype(dtype: Any) -> Any:
    return dtype if isinstance(dtype, np.dtype) else dtype.numpy_dtype
