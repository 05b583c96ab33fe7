"""scan, and torch's ReduceOp over nested objects."""

import collections
import contextlib
import dataclasses
import itertools
import math
import operator
import re

import numpy as np
import pytest
import torch
from torch.distributed import ReduceOp

from asyncobj import Channel, MismatchError
from tests.support.interrupts import each_line, raising
from tests.support.ranks import NCCL, SIM, eventually, on_ranks, use_device

both_transports = pytest.mark.parametrize("transport", ["host", "group"])
Pair = collections.namedtuple("Pair", "hits total")
PLAIN = {
    "SUM": sum,
    "AVG": lambda values: sum(values) / len(values),
    "PRODUCT": math.prod,
    "MIN": min,
    "MAX": max,
}


def metrics(up, down):
    return {
        "loss": up,
        "hits": torch.tensor([up, down], dtype=torch.float64),
        "nested": [np.array([[down], [up]]), (down, Pair(np.float64(up), {}))],
    }


def assert_metrics(actual, up, down):
    assert actual.keys() == {"loss", "hits", "nested"} and type(actual["nested"]) is list
    array, (number, pair) = actual["nested"]
    assert type(actual["nested"][1]) is tuple and type(pair) is Pair
    assert (actual["loss"], number, pair) == (up, down, (up, {}))
    assert isinstance(array, np.ndarray) and array.tolist() == [[down], [up]]
    assert isinstance(actual["hits"], torch.Tensor) and actual["hits"].tolist() == [up, down]


@both_transports
@pytest.mark.parametrize("nbytes", [1, 600_000])
@on_ranks(1, 3)
def test_scan_folds_in_rank_order(rank, size, transport, nbytes):
    channel, words = Channel(transport=transport), [letter * nbytes for letter in "abc"]
    assert channel.scan(words[rank]).wait() == "".join(words[: rank + 1])
    nested = channel.scan(rank, lambda first, second: (first, second)).wait()
    assert nested == [0, (0, 1), ((0, 1), 2)][rank]


@both_transports
@pytest.mark.parametrize("name", PLAIN)
@on_ranks(1, 3)
def test_a_reduce_op_applies_leaf_by_leaf(rank, size, transport, name):
    channel, op, plain = Channel(transport=transport), getattr(ReduceOp, name), PLAIN[name]
    ups, downs = [2, 3, 7][:size], [9, -4, 1][:size]
    mine = metrics(ups[rank], downs[rank])
    if rank == 1:
        mine = dict(reversed(mine.items()))
    assert_metrics(channel.all_reduce(mine, op).wait(), plain(ups), plain(downs))
    scanned = channel.scan(mine, ReduceOp(op)).wait()
    assert_metrics(scanned, plain(ups[: rank + 1]), plain(downs[: rank + 1]))
    reduced = channel.reduce(mine, op, root=size - 1).wait()
    if rank == size - 1:
        assert_metrics(reduced, plain(ups), plain(downs))
    else:
        assert reduced is None
    assert_metrics(mine, ups[rank], downs[rank])


@on_ranks(3)
def test_leaves_of_different_kinds_combine(rank, size):
    channel, mixed = Channel(), [1, torch.tensor(2.5), np.float32(4)][rank]
    for name, plain in PLAIN.items():
        assert channel.all_reduce(mixed, getattr(ReduceOp, name)).wait() == plain([1, 2.5, 4])
    for op in (ReduceOp.MIN, ReduceOp.MAX):
        assert math.isnan(channel.all_reduce([0.0, math.nan, 1.0][rank], op).wait())


@both_transports
@pytest.mark.parametrize("op", [(), ("SUM",)], ids=["default", "SUM"])
@on_ranks(4)
def test_narrow_leaves_add_up_wide(rank, size, transport, op):
    channel, op = Channel(transport=transport), [getattr(ReduceOp, name) for name in op]
    scanned = channel.scan(np.uint8(200), *op).wait()
    assert (scanned, scanned.dtype) == (200 * (rank + 1), np.int64 if rank else np.uint8)
    total = channel.all_reduce(torch.tensor([2**30, 1], dtype=torch.int32), *op).wait()
    assert (total.tolist(), total.dtype) == ([2**32, 4], torch.int64)
    assert channel.all_reduce(np.True_, *op).wait() == 4
    for holder in range(size):
        mine = torch.tensor(256 if rank == holder else 1, dtype=torch.bfloat16)
        total = channel.all_reduce(mine, *op).wait()
        assert (total.item(), total.dtype) == (260, torch.bfloat16)


@on_ranks(3)
def test_a_result_past_int64_is_an_error_that_names_the_place(rank, size):
    channel = Channel()
    with pytest.raises(OverflowError, match=r"obj\['tokens'\].*int64"):
        channel.all_reduce({"tokens": torch.tensor(2**62)}, ReduceOp.SUM).wait()
    assert channel.all_reduce(np.int8(100), ReduceOp.PRODUCT).wait() == 10**6


@pytest.mark.parametrize("backend", [NCCL, SIM])
@on_ranks(2)
def test_a_result_stays_on_the_accelerator(rank, size, backend):
    device = use_device(backend)
    mine = [torch.tensor(200, dtype=dtype).to(device) for dtype in (torch.uint8, torch.bfloat16)]
    mine.append(torch.tensor(16777217).to(device) if rank else -1)
    for op, expected in [("SUM", [400, 400, 16777216]), ("MAX", [200, 200, 16777217])]:
        result = Channel().all_reduce(mine, getattr(ReduceOp, op)).wait()
        assert [leaf.item() for leaf in result] == expected
        assert all(leaf.device == device for leaf in result)


@on_ranks(3)
def test_an_extreme_is_not_rounded(rank, size):
    mine = torch.tensor(16777217) if rank == 1 else -math.inf
    assert Channel().all_reduce(mine, ReduceOp.MAX).wait().item() == 16777217


@on_ranks(3)
def test_the_average_of_narrow_leaves_does_not_overflow(rank, size):
    mine = [
        torch.tensor([60000.0], dtype=torch.float16),
        torch.tensor([200], dtype=torch.uint8),
        torch.tensor([rank > 0]),
        np.array([200], dtype=np.uint8),
        np.array([rank > 0]),
    ]
    average = Channel().all_reduce(mine, ReduceOp.AVG).wait()
    assert [leaf.item() for leaf in average] == pytest.approx([60000, 200, 2 / 3, 200, 2 / 3])
    assert average[0].dtype == torch.float16


@pytest.mark.parametrize(
    ("odd", "text"),
    [
        ({"val": {}}, "lacks the key obj['val']['hits']"),
        ({"val": {"hits": [1, 2], "f1": 0}}, "also has the key obj['val']['f1']"),
        ({"val": {"hits": [1]}}, "obj['val']['hits'] is a list of length 1, not"),
        ({"val": {"hits": [1, torch.ones(3)]}}, "obj['val']['hits'][1] is of shape (3,), not"),
        ({"val": {"f1": [1, 2]}}, "lacks the key obj['val']['hits']"),
        ({"val": {"hits": (1, 2)}}, "obj['val']['hits'] is a tuple of length 2, not"),
        ({"val": None}, "obj['val'] is a NoneType, not a dict"),
    ],
)
@on_ranks(3)
def test_structures_that_differ_name_the_rank_and_the_key(rank, size, odd, text):
    channel, mine = Channel(), odd if rank == 2 else {"val": {"hits": [1, 2]}}
    with pytest.raises(ValueError, match=f"rank 2's.*{re.escape(text)}"):
        channel.all_reduce(mine, ReduceOp.SUM).wait()
    assert channel.all_reduce(1).wait() == size


@on_ranks(3)
def test_the_default_op_points_to_reduce_op_when_it_meets_dicts(rank, size):
    channel = Channel()
    with pytest.raises(TypeError, match=r"ReduceOp\.SUM"):
        channel.all_reduce({"loss": 1}).wait()
    assert channel.all_reduce(collections.Counter("aab")).wait() == {"a": 6, "b": 3}
    assert channel.all_reduce({rank: 1}, operator.or_).wait() == {0: 1, 1: 1, 2: 1}


def test_other_ops_and_leaves_are_refused():
    with pytest.raises(ValueError, match="BAND"):
        Channel().all_reduce(1, ReduceOp.BAND)
    with pytest.raises(TypeError, match="'sum'"):
        Channel().scan(1, "sum")
    with pytest.raises(TypeError, match=r"obj\['name'\] is a str"):
        Channel().reduce({"name": "run"}, ReduceOp.MAX).wait()


@pytest.mark.parametrize("call", ["all_reduce", "reduce", "scan"])
@both_transports
@on_ranks(4)
def test_two_different_reduce_ops_are_a_mismatch(rank, size, transport, call):
    reduction = getattr(Channel(transport=transport), call)
    # A function cannot be compared across ranks, so it pairs with any op.
    total = reduction(1, [operator.add, ReduceOp.SUM][rank % 2]).wait()
    assert total == {"all_reduce": 4, "reduce": None if rank else 4, "scan": rank + 1}[call]
    with pytest.raises(MismatchError, match=r"(?s)op=SUM.*op=MAX") as caught:
        reduction(1, [operator.add, ReduceOp.SUM, ReduceOp.SUM, ReduceOp.MAX][rank]).wait()
    assert 3 in caught.value.ranks


@on_ranks(3)
def test_the_mean_of_equal_values_is_that_value(rank, size):
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
    values = [0.1, 1 / 3, 7.7, -math.inf]
    mine = [torch.tensor([*values, torch.finfo(dtype).max], dtype=dtype) for dtype in floats]
    mine += [np.array([*values, np.finfo(kind).max], kind) for kind in ("f2", "f4", "f8")]
    integers = [torch.tensor([2**30, 2**31 - 1], dtype=torch.int32), np.array([2**62, 1])]
    numbers = [0.1, 1.7e308, 2**60 + 1, np.float16(60000), np.int32(2**30)]
    means = Channel().all_reduce((mine, integers, numbers), ReduceOp.AVG).wait()
    for mean, leaf in zip(means[0] + means[1], mine + integers, strict=True):
        assert mean.tolist() == leaf.tolist()
    assert [mean.dtype for mean in means[0]] == [leaf.dtype for leaf in mine]
    assert means[2] == numbers and type(means[2][3]) is np.float16


@on_ranks(3)
def test_the_mean_of_unequal_values_is_accumulated_wide(rank, size):
    large = [1.5e308, 1.5e308, 0.0][rank]
    mine = [large, np.array(large), torch.tensor(large, dtype=torch.float64)]
    mine += [torch.tensor(2**30 + 3 * rank, dtype=torch.int32), torch.tensor(rank)]
    mine += [torch.tensor([rank * 1.0]).to_sparse()]
    *means, sparse = Channel().all_reduce(mine, ReduceOp.AVG).wait()
    assert list(map(float, means)) == [1e308, 1e308, 1e308, 2**30 + 3, 1]
    assert means[-1].dtype == torch.float32 and sparse.to_dense().tolist() == [1]


@on_ranks(3)
def test_booleans_count_as_0_and_1_in_any_order(rank, size):
    for order in itertools.permutations([np.True_, np.True_, 1]):
        assert Channel().all_reduce(order[rank], ReduceOp.SUM).wait() == 3
    flags = [True, np.array([True]), torch.tensor([True])]
    assert Channel().all_reduce(flags, ReduceOp.SUM).wait() == [3, 3, 3]


@dataclasses.dataclass(frozen=True)
class Scores:
    loss: float
    extra: object = None


class ReadOnly(collections.abc.Mapping):
    def __init__(self, data):
        self.data = dict(data)

    def __getitem__(self, key):
        return self.data[key]

    def __iter__(self):
        return iter(self.data)

    def __len__(self):
        return len(self.data)


@on_ranks(3)
def test_containers_keep_their_types(rank, size):
    def make(n):
        twice = collections.UserDict(a=n)
        return Scores(n, [twice, twice, ReadOnly({"b": Scores(n)})])

    total = Channel().all_reduce(make(rank + 1), ReduceOp.SUM).wait()
    assert total == make(6)
    assert list(map(type, total.extra)) == [collections.UserDict] * 2 + [ReadOnly]
    with pytest.raises(ValueError, match=r"obj\.extra is a number, not a NoneType"):
        Channel().all_reduce(Scores(1, rank or None), ReduceOp.SUM).wait()


@on_ranks(3)
def test_a_key_that_a_counter_lacks_counts_as_0(rank, size):
    mine = collections.Counter(["aab", "bc", ""][rank])
    for op, expected in [("SUM", [2, 2, 1]), ("MIN", [0, 0, 0]), ("AVG", [2 / 3, 2 / 3, 1 / 3])]:
        total = Channel().all_reduce(mine, getattr(ReduceOp, op)).wait()
        assert type(total) is collections.Counter
        assert dict(total) == dict(zip("abc", expected, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("is_locked", [False, True])
@on_ranks(3)
def test_a_tensor_dict(rank, size, is_locked):
    from tensordict import TensorDict

    mine = TensorDict({"hits": torch.tensor([rank, 2]), "val": {"loss": torch.ones(2) * rank}}, [2])
    mean = Channel().all_reduce(mine.lock_() if is_locked else mine, ReduceOp.AVG).wait()
    assert type(mean) is type(mean["val"]) is TensorDict and mean.batch_size == (2,)
    assert (mean["hits"].tolist(), mean["val", "loss"].tolist()) == ([1, 2], [1, 1])
    assert Channel().map(lambda row: row["hits"].item(), mean, None).wait() == [1, 2]


@pytest.mark.slow
def test_a_tensorclass():
    from tensordict import tensorclass

    global Hits  # Pickle finds a class by its name.

    @tensorclass
    class Hits:
        count: torch.Tensor

    mean = Channel().all_reduce(Hits(torch.tensor([1, 2]), batch_size=[2]), ReduceOp.AVG).wait()
    assert type(mean) is Hits and mean.to_dict()["count"].dtype == torch.float32


@on_ranks(2)
def test_the_mean_of_masked_arrays_keeps_their_mask(rank, size):
    mine = np.ma.array([rank + 1.0, -999], mask=[False, True])
    assert Channel().all_reduce(mine, ReduceOp.AVG).wait().tolist() == [1.5, None]


@on_ranks(2)
def test_the_default_op_adds_a_counter_and_a_series_wide(rank, size):
    pandas = pytest.importorskip("pandas")
    counts = collections.Counter(a=np.uint8(200))
    assert Channel().all_reduce(counts).wait() == {"a": 400}
    assert Channel().all_reduce(pandas.Series([200], dtype="uint8")).wait().tolist() == [400]


@pytest.mark.parametrize("is_waited", [True, False])
@on_ranks(2)
def test_a_built_in_reduction_that_fails_in_the_standard_library_fails_alone(rank, size, is_waited):
    channel, endless = Channel(), [None]
    endless.append(endless)  # The stack overflows in `abc`, which is asked about the None.
    bystander = channel.recv(1 - rank)
    reduced = channel.all_reduce(endless, ReduceOp.SUM)
    if not is_waited:
        eventually(reduced.done)
    assert isinstance(reduced.exception(), RecursionError)
    channel.send(rank, 1 - rank)
    assert bystander.wait() == 1 - rank


@on_ranks(2)
def test_a_signal_handlers_error_is_not_a_reductions_result(rank, size):
    for number, at_line in each_line(rank, raising(InterruptedError), every=3):
        reduced = Channel().all_reduce({"loss": [number, rank]}, ReduceOp.SUM)
        with contextlib.suppress(InterruptedError), at_line:
            reduced.wait()
        assert reduced.wait() == {"loss": [2 * number, 1]}, at_line.where
