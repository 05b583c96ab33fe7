"""Objects come out as stock pickle would deliver them, at the cost of the memory they show."""

import contextlib
import gc
import itertools
import pickle
import sys
import weakref

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import asyncobj
from asyncobj import Channel
from asyncobj._codec import load
from asyncobj._codec.dump import IN_BAND_BYTES, Capture
from tests.support.interrupts import AtLine, raising
from tests.support.objects import assert_same
from tests.support.ranks import eventually

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Tagged(torch.Tensor):
    pass


class Holder:
    def __init__(self, value):
        self.value = value


def round_trip(obj, **options):
    return Channel(**options).broadcast(obj).wait(30)


def cost(obj, weights_only=False):
    capture = Capture(max_bytes=2**40)
    capture.dump(obj, pickle, weights_only)
    return capture.nbytes


def with_attribute(tensor):
    tensor.note = {"inner": torch.ones(2)}
    return tensor


KINDS = {
    "plain": lambda x: x,
    "scalar": lambda x: x[1, 1],
    "empty": lambda x: x[:0],
    "transposed": lambda x: x.T,
    "expanded": lambda x: x[1].expand(7, -1),
    "overlapping": lambda x: x.view(-1).unfold(0, 4, 1),
    "channels_last": lambda x: x.view(2, 2, 2, -1).to(memory_format=torch.channels_last),
    "bool": lambda x: x > 0,
    "bfloat16": lambda x: x.bfloat16(),
    "requires_grad": lambda x: x.requires_grad_(),
    "not_a_leaf": lambda x: x.requires_grad_() * 2,
    "attribute": with_attribute,
    "subclass": lambda x: with_attribute(x.as_subclass(Tagged)),
    "wrapper_subclass": lambda x: TwoTensor(x, x + 1),
    "parameter": torch.nn.Parameter,
    "frozen_parameter": lambda x: with_attribute(torch.nn.Parameter(x, requires_grad=False)),
    "conjugate": lambda x: torch.complex(x, x).conj(),
    "coo": lambda x: x.to_sparse(),
    "csr": lambda x: x.to_sparse_csr(),
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.1, 3, torch.quint8),
    "per_channel": lambda x: torch.quantize_per_channel(
        x, torch.rand(len(x)) + 0.1, torch.zeros(len(x), dtype=torch.long), 0, torch.qint8
    ),
    "nested": lambda x: torch.nested.nested_tensor([x[0], x[1, :2]]),
    "meta": lambda x: x.to("meta"),
}


@pytest.mark.parametrize("options", [{}, {"copy": False}, {"weights_only": True}], ids=str)
@pytest.mark.parametrize("columns", [4, 4096])
@pytest.mark.parametrize("kind", KINDS)
def test_tensors_arrive_as_stock_pickle_delivers_them(kind, columns, options):
    tensor = KINDS[kind](torch.randn(4, columns))
    expected = pickle.loads(pickle.dumps(tensor))
    with torch.serialization.safe_globals(
        [Tagged, TwoTensor, Holder, torch._utils._rebuild_nested_tensor]
    ):
        actual = round_trip({"deep": [Holder(tensor)]}, **options)["deep"][0].value
    if kind == "wrapper_subclass":
        assert type(actual) is TwoTensor
        return assert_same(actual.__dict__, expected.__dict__)
    assert_same(actual, expected)
    if actual.layout is torch.strided and kind not in ("nested", "meta"):
        assert actual.stride() == expected.stride()
        assert actual.data_ptr() % 64 == 0
        assert actual.untyped_storage().resizable()
        assert not actual.numel() or actual.data_ptr() != tensor.data_ptr()


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16])
def test_dtypes_that_stock_pickle_fails_on(dtype, weights_only):
    obj = [torch.arange(n).remainder(9).to(dtype) for n in (3, 5000)]
    obj += [with_attribute(obj[1][::2]), torch.nn.Parameter(obj[0], requires_grad=False)]
    assert_same(round_trip(obj, weights_only=weights_only), obj)


def test_views_with_gaps_keep_their_values_flags_and_order_of_dimensions():
    x = torch.randn(6, 6, 6, 600, dtype=torch.complex64)
    for view in (x[::2], x[..., 1], x.conj()[:, 2:4], x.conj().imag, x.permute(3, 0, 1, 2)[::7]):
        assert_same(round_trip(view), view)
    sliced = x.to(memory_format=torch.channels_last)[:, :, ::2]
    assert round_trip(sliced).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("kind", ["plain", "attribute", "subclass", "parameter", "quantized"])
def test_a_view_costs_only_what_it_shows(kind, weights_only):
    base = torch.randn(50, 5000)
    base = KINDS[kind](base) if kind == "quantized" else base
    dress = KINDS["plain" if kind == "quantized" else kind]
    assert cost([dress(row) for row in base], weights_only) < 1.05 * base.nbytes
    assert cost(dress(base[7, 10:14]), weights_only) < 700
    assert cost(dress(base[:4, 9]), weights_only) < 700
    assert cost(dress(base[0, 0].expand(10**6)), weights_only) < 700


def test_the_senders_tensors_are_left_as_they_were():
    tensor = torch.randn(5000, requires_grad=True)
    before = tensor.detach().clone(), tensor.data_ptr(), tensor._version
    for copy in (True, False):
        round_trip([tensor, tensor[:2]], copy=copy)
    assert torch.equal(tensor, before[0]) and (tensor.data_ptr(), tensor._version) == before[1:]
    assert tensor.requires_grad and tensor.untyped_storage().resizable()


def test_a_survivor_pins_only_its_own_memory():
    small, large = round_trip([torch.ones(1000), torch.ones(10**6)])
    assert (small.untyped_storage().nbytes(), large.untyped_storage().nbytes()) == (4000, 4 * 10**6)


@pytest.mark.parametrize("weights_only", [False, True])
def test_one_tensor_twice_is_sent_once(weights_only):
    tensor = torch.ones(10**5)
    first, second = round_trip([tensor, tensor], weights_only=weights_only)
    assert first is second
    assert cost([tensor, tensor], weights_only) < 1.1 * tensor.nbytes


def test_a_freed_storage_is_an_error_not_a_crash():
    tensor = torch.ones(5000)
    view = tensor[100:]
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage freed"):
        round_trip(view)


@pytest.mark.parametrize("length", [0, 3, IN_BAND_BYTES // 8 - 1, IN_BAND_BYTES // 8, 10**5])
@pytest.mark.parametrize("copy", [True, False])
def test_arrays_arrive_writable_and_aligned(length, copy):
    base = np.arange(length * 2, dtype=np.float64)
    frozen = base.copy()
    frozen.flags.writeable = False
    arrays = [base, base[::2], base.reshape(2, -1).T, frozen, base.astype("M8[s]")]
    arrays += [base.astype(object), np.zeros(length, "i1,f8"), np.ma.masked_less(base, 2)]
    for sent, received in zip(arrays, round_trip([b"x", *arrays], copy=copy)[1:], strict=True):
        assert_same(received, sent)
        assert received.flags.writeable and received.flags.aligned
        assert not np.shares_memory(received, sent)


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("length", [3, 100_000])
def test_a_tensor_without_memory_is_an_error_not_garbage(length, weights_only):
    x = torch.ones(length, requires_grad=True)
    (zero,) = torch.autograd.grad(torch.sgn(x).sum(), x)
    for tensor in (zero, zero[1:], torch._to_functional_tensor(x.detach())):
        with pytest.raises((ValueError, RuntimeError)):
            round_trip(tensor, weights_only=weights_only)
    assert not round_trip(zero.clone()).any()


def test_a_call_made_while_the_objects_module_is_being_imported(tmp_path, monkeypatch):
    (tmp_path / "settings_under_import.py").write_text(
        "import asyncobj\n"
        "class Settings: pass\n"
        "shared = asyncobj.Channel().broadcast(Settings()).wait(10)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import settings_under_import

    assert type(settings_under_import.shared) is settings_under_import.Settings


def test_bare_storages():
    storage = torch.arange(5000, dtype=torch.uint8).untyped_storage()
    assert round_trip(storage).tolist() == storage.tolist()


def test_sparse_tensors_do_not_pile_up():
    result = weakref.ref(round_trip(torch.eye(3).to_sparse()))
    eventually(lambda: result() is None, limit=5)


@pytest.mark.parametrize("length", [load.LARGE_PICKLE - 100, load.LARGE_PICKLE + 100])
@pytest.mark.parametrize("weights_only", [False, True])
def test_large_pickles(length, weights_only):
    obj = ["x" * length, bytearray(b"ab"), b"y" * length, list(range(30_000)), torch.ones(2)]
    assert_same(round_trip(obj, weights_only=weights_only), obj)


def test_pickle_module():
    cloudpickle = pytest.importorskip("cloudpickle")
    offset = torch.ones(5000)
    assert round_trip(lambda x: x + offset, pickle_module=cloudpickle)(1).sum() == 10_000
    with pytest.raises(ValueError, match="weights_only"):
        Channel(weights_only=True, pickle_module=cloudpickle)


def test_max_bytes_is_exact():
    obj = torch.ones(5000)
    assert_same(round_trip(obj, max_bytes=cost(obj)), obj)
    with pytest.raises(ValueError, match="max_bytes"):
        round_trip(obj, max_bytes=cost(obj) - 1)


class Calls:
    """Calls a function as it is unpickled, within an object that counts as large."""

    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced

    def round_trip(self):
        return round_trip([self, bytes(40_000)])[0]


@pytest.fixture
def threshold():
    before = gc.get_threshold()
    yield before
    gc.set_threshold(*before)


def test_a_large_load_puts_back_only_its_own_change_to_the_threshold(threshold):
    assert Calls(gc.get_threshold).round_trip()[0] > threshold[0]
    assert gc.get_threshold() == threshold
    Calls(gc.set_threshold, 123).round_trip()
    assert gc.get_threshold()[0] == 123


def test_a_threshold_that_is_saved_during_a_load_leaves_the_collector_on(threshold):
    gc.set_threshold(*Calls(gc.get_threshold).round_trip())
    cycle = Holder(None)
    cycle.value, cycle = cycle, weakref.ref(cycle)
    containers = [[] for _ in range(500_000)]
    assert cycle() is None and containers
    Calls(int).round_trip()
    assert gc.get_threshold() == threshold


def test_ctrl_c_at_any_line_of_a_large_load_leaves_the_threshold(threshold):
    for number in itertools.count():
        at_line = AtLine(number, raising(KeyboardInterrupt))
        with contextlib.suppress(KeyboardInterrupt), at_line:
            asyncobj.all_gather_object([None], [Holder(1), bytes(40_000)])
        assert gc.get_threshold() == threshold, at_line.where
        if not at_line.where:
            break


@pytest.mark.parametrize("map_location", [None, "meta"])
def test_many_small_tensors_arrive_as_each_would_alone(map_location):
    x = torch.randn(4, 4)
    kinds = [make for kind, make in KINDS.items() if kind not in ("wrapper_subclass", "nested")]
    kinds = kinds if map_location is None else kinds[:9]
    obj = [make(x.clone() + i) for i in range(20) for make in kinds]
    obj += [obj[-1], x[:1].T, x[None], torch.arange(3), torch.arange(5)]
    arrived = round_trip(obj, map_location=map_location)
    assert arrived[-5] is arrived[-6]
    for actual, sent in zip(arrived, obj, strict=True):
        alone = round_trip(sent, map_location=map_location)
        assert_same(actual, alone)
        if actual.layout is torch.strided:
            assert actual.stride() == alone.stride() and actual.storage_offset() == 0
            assert actual.untyped_storage().nbytes() == alone.untyped_storage().nbytes()
    obj[-1].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage freed"):
        round_trip(obj)


@pytest.mark.parametrize("length", [2**16 - 1, 2**16, 10**6])
def test_large_bytes_among_things_that_look_like_them(length):
    header = pickle.BINBYTES + length.to_bytes(4, "little")
    blob = b"b" * length
    obj = [blob, blob, b"x" * length + header, "s" * length, header, list(range(length // 3))]
    obj += [pickle.FRAME * length, bytearray(length), torch.ones(length), pickle.dumps(blob)]
    arrived = round_trip(obj)
    assert_same(arrived, obj)
    assert arrived[0] is arrived[1]


def test_unpickling_puts_the_switch_interval_back():
    before = sys.getswitchinterval()
    round_trip(torch.ones(1))
    eventually(lambda: sys.getswitchinterval() == pytest.approx(before))
