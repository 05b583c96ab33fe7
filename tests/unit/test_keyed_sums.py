"""The sum of Counters or of pandas' tables has the keys of their `+`, and numbers that are wide."""

from collections import Counter

import numpy as np
import pytest
import torch

from asyncobj._api.keyed_sums import are_keyed, sum_by_key

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("error")


def add(*values):
    assert are_keyed(values)
    return sum_by_key(values)


@pytest.mark.parametrize("byte", [np.uint8, lambda n: torch.tensor(n, dtype=torch.uint8)])
def test_counts_do_not_wrap(byte):
    total = add(Counter(a=byte(200), b=byte(128), c=byte(1)), Counter(a=byte(200), b=byte(128)))
    assert total == Counter(a=400, b=256, c=1)
    assert total["c"].dtype == byte(0).dtype and type(total["c"]) is type(byte(0))


def test_counts_are_rounded_once():
    counters = [Counter(a=np.float16(count)) for count in (2048, 1, 1)]
    assert add(*counters) == add(*reversed(counters)) == Counter(a=2050)


@pytest.mark.parametrize("number", [int, np.int8])
def test_counts_that_are_not_positive_are_dropped_at_each_step(number):
    counts = [{"a": -1, "b": 1, "c": -1}, {"a": -1, "b": -1, "c": 3}, {"a": 5, "d": 0}]
    counters = [Counter({key: number(n) for key, n in each.items()}) for each in counts]
    assert list(add(*counters).items()) == [("c", 2), ("a", 5)]


@pytest.mark.parametrize(
    ("dtype", "terms", "expected", "expected_dtype"),
    [
        ("uint8", [200, 200], 400, "int64"),
        ("uint8", [100, 100], 200, "uint8"),
        ("bool", [True, True], 2, "int64"),
        ("float16", [2048, 1, 1], 2050, "float16"),
        ("UInt8", [200, 200], 400, "Int64"),
        ("UInt8", [200, None], None, "UInt8"),
        ("float32", [1, np.nan], np.nan, "float32"),
        ("object", ["a", "b"], "ab", "object"),
        ("m8[s]", [1, 2], 3, "m8[s]"),
    ],
)
def test_the_values_of_a_table_add_up_wide(dtype, terms, expected, expected_dtype):
    def series(value, dtype):
        return pd.Series([value] * 2, index=["twice", "twice"], dtype=dtype, name="n")

    columns, total = [series(term, dtype) for term in terms], series(expected, expected_dtype)
    pd.testing.assert_series_equal(add(*columns), total)
    pd.testing.assert_frame_equal(add(*[each.to_frame() for each in columns]), total.to_frame())


def test_tables_are_aligned_by_their_labels():
    first = pd.DataFrame({"x": [200, 1], "y": [1, 2]}, index=["a", "b"], dtype="uint8")
    total = add(first, first.iloc[::-1, ::-1], first.assign(z=1).drop("b"))
    expected = {"x": [600, np.nan], "y": [3, np.nan], "z": [np.nan, np.nan]}
    pd.testing.assert_frame_equal(total, pd.DataFrame(expected, index=["a", "b"]))
    assert add(first.x, first.x[::-1]).to_dict() == {"a": 400, "b": 2}


def test_other_labels_give_what_plus_gives():
    levels = pd.MultiIndex.from_product([["a", "b"], [0, 1]], names=["letter", "digit"])
    for first, second in [
        (pd.Series([1, 2, 3], ["a", "a", "b"]), pd.Series([10, 20, 30], ["b", "a", "a"])),
        (pd.Series([1, 2, 3], ["b", "a", "b"]), pd.Series([10, 20], ["a", "b"])),
        (pd.Series(range(4), levels), pd.Series([10, 20], pd.Index(["b", "a"], name="letter"))),
        (pd.Series([], dtype=int), pd.Series([], dtype=int)),
    ]:
        pd.testing.assert_series_equal(add(first, second), first + second)


def test_a_table_past_int64_is_an_error():
    with pytest.raises(OverflowError, match="int64"):
        add(pd.Series([2**62]), pd.Series([2**62]))


def test_a_subclass_or_a_mix_keeps_its_own_plus():
    class Tally(Counter):
        pass

    assert not are_keyed([Tally(), Tally()]) and not are_keyed([pd.Series([1]), 1])
