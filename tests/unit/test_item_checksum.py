"""The checksum by which `map` and `share` compare the ranks' items."""

import collections
import math
import os
import subprocess
import sys
import tracemalloc
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

from asyncobj._api.item_checksum import checksum_of

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
seeded = hypothesis.settings(derandomize=True, deadline=None, database=None, max_examples=100)

Pair = collections.namedtuple("Pair", "left right")
keys = st.integers(-5, 5) | st.text() | st.binary()
values = st.recursive(
    keys | st.none() | st.floats() | st.frozensets(keys),
    lambda inner: st.lists(inner) | st.dictionaries(keys, inner),
    max_leaves=30,
)


def in_another_form(value, random):
    """Return an equal value, with other types and another order of keys."""
    if isinstance(value, int):
        return random.choice([float, complex, Fraction, Decimal, np.int8, np.float16])(value)
    if isinstance(value, float):
        return random.choice([np.float64(value), torch.tensor(value, dtype=torch.float64)])
    if isinstance(value, frozenset):
        return {in_another_form(member, random) for member in random.sample([*value], len(value))}
    if isinstance(value, dict):
        pairs = random.sample([*value.items()], len(value))
        kind = random.choice([dict, collections.OrderedDict])
        return kind([in_another_form(part, random) for part in pair] for pair in pairs)
    if isinstance(value, list):
        parts = [in_another_form(part, random) for part in value]
        return Pair(*parts) if len(parts) == 2 else tuple(parts)
    return value


@seeded
@hypothesis.given(st.lists(values, max_size=4), st.sampled_from([1, 100]), st.randoms())
def test_equal_items_have_one_checksum(items, repeats, random):
    checksum = checksum_of(items * repeats)
    assert checksum is not None
    assert checksum_of([*in_another_form(items, random)] * repeats) == checksum


@seeded
@hypothesis.given(st.lists(keys, min_size=2, max_size=64, unique=True), st.data())
def test_any_other_order_of_a_short_list_has_another(items, data):
    shuffled = data.draw(st.permutations(items))
    assert (checksum_of(shuffled) == checksum_of(items)) == (shuffled == items)


def test_every_kind_of_sequence_is_compared_by_position():
    pandas = pytest.importorskip("pandas")
    numbers = range(10_000)
    forms = [numbers, [*numbers], np.arange(10_000.0), torch.arange(10_000)]
    forms += [dict(enumerate(numbers)), pandas.Series(numbers, index=numbers[::-1])]
    assert set(map(checksum_of, forms)) == {checksum_of(numbers)}
    assert checksum_of(numbers) != checksum_of(numbers[::-1])
    rows = np.arange(600.0).reshape(3, 200)
    assert checksum_of(rows) == checksum_of(rows.tolist()) != checksum_of(rows[::-1])
    words = ["a", None, "c"]
    assert checksum_of(pandas.Series(words)) == checksum_of(words) != checksum_of(words[::-1])
    assert checksum_of("ab") == checksum_of(["a", "b"]) == checksum_of(np.array(["a", "b"]))
    assert checksum_of([math.nan, -0.0]) == checksum_of([Decimal("sNaN"), 0])


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Path(f"/data/{n}.jpg"),
        lambda n: (f"{n}.jpg", 0),
        lambda n: {"system": "Be brief.", "messages": [{"role": "user", "content": f"{n}?"}]},
        lambda n: "A long prompt. " * 1000 + str(n),
        lambda n: bytearray([n]),
    ],
)
def test_the_order_of_common_items_shows(make):
    items = [make(n) for n in range(100, 200)]
    assert checksum_of(items) != checksum_of(items[::-1])


@pytest.mark.slow
def test_the_checksum_does_not_depend_on_the_hash_seed():
    items = "[set('abcdefgh'), dict.fromkeys({b'x', b'y', ('z', None)}), float('nan')]"
    program = f"from {checksum_of.__module__} import checksum_of; print(checksum_of({items}))"
    environment = {**os.environ, "PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, timeout=120)
    assert int(output) == checksum_of(eval(items))


@pytest.mark.parametrize("base", [object, list, tuple, dict, str, int])
def test_no_code_of_the_users_runs(base):
    def fail(*_):
        raise AssertionError("the user's code has run")

    names = "__getitem__ __iter__ __len__ __eq__ __hash__ __repr__ __getattribute__ __fspath__"
    value = type("Dataset", (base,), dict.fromkeys(names.split(), fail))()
    assert checksum_of(value) is None
    assert checksum_of([1, {"key": [value]}]) is None


def test_values_that_are_not_read_give_no_checksum():
    for value in (
        torch.ones(2, device="meta"),
        torch.ones(2).to_sparse(),
        torch.zeros(2, dtype=torch.uint4),
        np.array(["2020"], "M8[s]"),
        np.longdouble(1),
        collections.Counter(a=0),
        range(10**30),
        1 << 10**6,
    ):
        assert checksum_of([value]) is None


def test_huge_items_are_only_sampled():
    cycle, wide = [], [0]
    cycle.append(cycle)
    for _ in range(50):
        wide = [wide] * 1000
    huge = ["x" * 10**7, bytes(10**7), np.broadcast_to(0.0, (10**6,) * 3), range(10**18)]
    huge += [dict.fromkeys(range(10**5)), cycle, wide]
    tracemalloc.start()
    try:
        checksums = [checksum_of([item] * count) for item in huge for count in (1, 1000)]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert all(checksums) and peak < 5 * 10**6
