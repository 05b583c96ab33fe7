"""Reductions of any mix of leaves, against Python's exact arithmetic."""

import collections
import itertools
import math
import operator
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.distributed import ReduceOp

from asyncobj._api.reductions import combiner

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
seeded = hypothesis.settings(derandomize=True, deadline=None, database=None, max_examples=300)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Sparse:UserWarning")

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
EXACT = {ReduceOp.SUM: sum, operator.add: sum, ReduceOp.PRODUCT: math.prod}
shapes = st.sampled_from([(), (2,)])


def reduce(op, *leaves):
    return combiner(op)(dict(enumerate(leaves)))


def values_of(leaf):
    return leaf.reshape(-1).tolist() if hasattr(leaf, "dtype") else [leaf]


def columns_of(leaves):
    return zip(*map(values_of, leaves), strict=True)


def dtype_name(leaf):
    return str(leaf.dtype).removeprefix("torch.")


def fits(values, name):
    return all(np.iinfo(name).min <= value <= np.iinfo(name).max for value in values)


def values_in(name):
    if name == "bool":
        return st.booleans()
    if name in FLOATS:
        return st.floats() | st.integers(-300, 300).map(float)
    low, high = int(np.iinfo(name).min), int(np.iinfo(name).max)
    edges = [value for value in (low, -1, 0, 1, 2, high // 2 + 1, high) if value >= low]
    return st.sampled_from(edges) | st.integers(low, high)


@st.composite
def typed_leaves(draw, names, shape, values_in=values_in):
    name = draw(st.sampled_from(names))
    values = [draw(values_in(name)) for _ in range(math.prod(shape))]
    tensor = torch.tensor(values, dtype=torch.float64 if name in FLOATS else getattr(torch, name))
    tensor = tensor.to(getattr(torch, name)).reshape(shape)
    if name == "bfloat16":
        return tensor
    return draw(st.sampled_from([tensor, tensor.numpy(), tensor.numpy()[()]]))


@st.composite
def mixes(draw, names, python_numbers, values_in=values_in):
    """The first leaf has a dtype before the shuffle, and often all have the same."""
    shape = draw(shapes)
    names = draw(st.lists(st.sampled_from(names), min_size=1, max_size=3))
    typed = typed_leaves(names, shape, values_in)
    others = draw(st.lists(typed if shape else typed | python_numbers, max_size=4))
    return draw(st.permutations([draw(typed), *others]))


any_integers = st.integers(-3, 3) | st.integers() | st.sampled_from([2**63, -(2**63), 10**400])


@seeded
@hypothesis.given(st.sampled_from(list(EXACT)), mixes([*INTEGERS, "bool"], any_integers))
def test_integers_are_exact_or_overflow(op, leaves):
    expected = [EXACT[op](column) for column in columns_of(leaves)]
    names = {dtype_name(leaf) for leaf in leaves if hasattr(leaf, "dtype")}
    keeps_dtype = len(names) == 1 and names != {"bool"} and fits(expected, *names)
    try:
        result = reduce(op, *leaves)
    except OverflowError:
        assert not fits(expected, "int64") and not keeps_dtype
        return
    assert values_of(result) == expected
    assert isinstance(result, torch.Tensor) == any(map(torch.is_tensor, leaves))
    if len(names) == 1 and names != {"bool"}:
        assert {dtype_name(result)} == (names if keeps_dtype else {"int64"})


def short_floats(name):
    """Sums and products of five of these are exact in float64, and round in a narrow dtype."""
    return st.integers(0, 127) if name in INTEGERS else st.integers(-1023, 1023).map(float)


@seeded
@hypothesis.given(
    st.sampled_from(list(EXACT)),
    mixes([*FLOATS, "uint8", "int64"], short_floats("float64"), short_floats),
)
def test_floats_are_rounded_once(op, leaves):
    exact = [float(EXACT[op](map(Fraction, column))) for column in columns_of(leaves)]
    result = reduce(op, *leaves)
    rounded = torch.tensor(exact, dtype=torch.float64).to(getattr(torch, dtype_name(result)))
    assert values_of(result) == rounded.tolist()
    names = {dtype_name(leaf) for leaf in leaves if hasattr(leaf, "dtype")}
    if len(names) == 1 and names <= set(FLOATS):
        assert {dtype_name(result)} == names
    if not names & set(FLOATS):
        assert values_of(result) == exact


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sums_of_16_bit_floats_are_torchs_in_any_order(dtype):
    rows = torch.randn(4, 1000, generator=torch.Generator().manual_seed(0))
    rows = (rows * 1000).round().div(8).to(dtype)
    for order in itertools.permutations(rows):
        assert torch.equal(reduce(ReduceOp.SUM, *order), rows.sum(0))


@seeded
@hypothesis.given(
    st.sampled_from([(ReduceOp.MIN, min), (ReduceOp.MAX, max)]),
    mixes([*INTEGERS, *FLOATS, "bool"], any_integers | st.floats() | st.booleans()),
)
def test_an_extreme_is_exactly_one_of_the_inputs(ops, leaves):
    op, pick = ops
    columns = list(columns_of(leaves))
    expected = [pick(column) if all(x == x for x in column) else None for column in columns]
    try:
        result = reduce(op, *leaves)
    except OverflowError:
        numbers = [x for x in expected if x is not None]
        assert any(float(x) != x for x in numbers)
        if len(numbers) == len(expected) and all(x % 1 == 0 for x in numbers):
            assert not fits(numbers, "int64") and not fits(numbers, "uint64")
        return
    assert [x if x == x else None for x in values_of(result)] == expected


def test_the_type_of_an_extreme():
    for number, tensor, dtype in [
        (-math.inf, torch.tensor(16777217), torch.int64),
        (0, torch.tensor(-1.0), torch.float32),
        (0.1, torch.tensor(0.0), torch.float64),
        (300, torch.tensor(1, dtype=torch.uint8), torch.int64),
        (0, torch.tensor(2.0).to(torch.float8_e5m2), torch.float8_e5m2),
    ]:
        result = reduce(ReduceOp.MAX, number, tensor)
        assert (result.item(), result.dtype) == (max(number, tensor.item()), dtype)
    assert reduce(ReduceOp.MAX, 2**70 + 1, torch.tensor(1)) == 2**70 + 1
    assert type(reduce(ReduceOp.MAX, np.float32(2**24), 2**24 + 1)) is int
    integers, floats = np.array([2**60 + 1, 0]), np.array([0.5, 0.5])
    assert reduce(ReduceOp.MAX, integers, floats).tolist() == [2**60 + 1, 0.5]
    with pytest.raises(OverflowError, match=r"obj\[0\]: no dtype"):
        reduce(ReduceOp.MAX, [torch.tensor(integers)], [torch.tensor(floats)])


@pytest.mark.parametrize("op", [ReduceOp.SUM, operator.add])
@pytest.mark.parametrize(
    ("layout", "dtype"), [(torch.sparse_coo, torch.uint8), (torch.sparse_csr, torch.float32)]
)
def test_sparse_tensors_stay_sparse(op, layout, dtype):
    leaf = torch.tensor([[0, 200]], dtype=dtype).to_sparse(layout=layout)
    total = reduce(op, leaf, leaf)
    assert total.layout is layout and total.to_dense().tolist() == [[0, 400]]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested:UserWarning")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_of_integers(layout):
    leaf = torch.nested.nested_tensor([[1], [2, 200]], dtype=torch.uint8, layout=layout)
    total = reduce(operator.add, leaf, leaf)
    assert [part.tolist() for part in total.unbind()] == [[2], [4, 400]]


def test_masks_are_kept():
    leaf = np.ma.array([200, 255], mask=[False, True], dtype=np.uint8)
    for op, expected in [(operator.add, 400), (ReduceOp.PRODUCT, 40000), (ReduceOp.MAX, 200)]:
        assert reduce(op, leaf, leaf).tolist() == [expected, None]
    assert reduce(ReduceOp.MAX, np.array([0.5, 0.5]), leaf).tolist() == [200, None]
    assert reduce(ReduceOp.MAX, np.array([2**60 + 1, 0]), leaf).tolist() == [2**60 + 1, None]
    assert reduce(ReduceOp.SUM, leaf[1], leaf[0]) is np.ma.masked


def test_less_usual_leaves():
    byte, bytes_ = np.uint8(200), np.array([200], np.uint8)
    assert reduce(operator.add, byte, byte, Fraction(1, 2)) == Fraction(801, 2)
    assert reduce(ReduceOp.AVG, byte, byte, Decimal(2)) == 134
    assert reduce(ReduceOp.MAX, Fraction(1, 3), torch.tensor(0.25)) == Fraction(1, 3)
    assert reduce(ReduceOp.SUM, bytes_, bytes_, np.array([2**70])).tolist() == [2**70 + 400]
    assert reduce(ReduceOp.SUM, 2**70, 2**70) == 2**71
    assert reduce(ReduceOp.SUM, 1j, torch.tensor(2.0), np.float16(1)) == 3 + 1j
    assert reduce(ReduceOp.SUM, np.arange(2, dtype=">i4")[::-1], torch.ones(2)).tolist() == [2, 1]
    assert reduce(ReduceOp.SUM, np.longdouble(1), 1.0).dtype == np.longdouble
    seconds, minutes = np.array([90], "m8[s]"), np.array([1], "m8[m]")
    assert reduce(ReduceOp.SUM, seconds, minutes) == np.timedelta64(150, "s")
    assert reduce(ReduceOp.MIN, seconds, minutes) == minutes
    on_meta = torch.ones(2, dtype=torch.int8, device="meta")
    assert reduce(ReduceOp.SUM, on_meta, on_meta).is_meta


class Clock(np.ndarray):
    def __add__(self, other):
        return np.add(self, other) % 12


def test_the_default_op_leaves_other_objects_their_own_plus():
    hour = np.array([9], np.uint8).view(Clock)
    assert reduce(operator.add, hour, hour).tolist() == [6]
    for obj in ([1], (1,), "a", np.str_("a"), b"a", collections.Counter("ab"), Fraction(1, 3)):
        assert reduce(operator.add, obj, obj) == obj + obj
    broadcast = reduce(operator.add, np.uint8(200), torch.tensor([1, 200], dtype=torch.uint8))
    assert broadcast.tolist() == [201, 400]
