"""broadcast(into=...)."""

import collections
import contextlib
import copyreg
import dataclasses
import enum
import gc
import logging
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from asyncobj import Channel, PeerLostError, RemoteError
from tests.support.accelerators import accelerator, keep_busy, new_stream
from tests.support.interrupts import each_line, raising
from tests.support.memory import peak_rise
from tests.support.objects import assert_same
from tests.support.private import after_a_remote_piece
from tests.support.ranks import NCCL, SIM, die, eventually, is_posted, on_ranks, post, use_device

both_transports = pytest.mark.parametrize("transport", ["host", "group"])
Pair = collections.namedtuple("Pair", "first second")


def counting(*shape, dtype=torch.float32):
    return (torch.arange(int(np.prod(shape))) % 251).to(dtype).view(shape)


def send_into(obj, into, channel=None):
    channel = channel or Channel()
    return channel.broadcast(None if channel.rank else obj, into=into).wait()


@both_transports
@pytest.mark.parametrize("options", [{}, {"weights_only": True}, {"copy": False}], ids=str)
@pytest.mark.parametrize("rows", [3, 3000])
@on_ranks(3)
def test_each_tensor_goes_to_its_place(rank, size, transport, options, rows):
    def make(fill):
        def tensor(*shape, dtype=torch.float32):
            return fill(counting(*shape, dtype=dtype))

        small = {str(n): tensor(n, dtype=torch.int16) for n in range(20)}
        return {"a": tensor(rows, 401), "b": [tensor(2049, dtype=torch.uint8), (tensor(), small)]}

    into, expected = make(torch.zeros_like), make(torch.clone)
    got = send_into(expected | {"step": 7}, into, Channel(transport=transport, **options))
    assert_same(got, expected | {"step": 7})
    assert (got["a"] is into["a"]) == (got["b"][1][0] is into["b"][1][0]) == (rank > 0)
    assert_same(into, expected if rank else make(torch.zeros_like))


@both_transports
@on_ranks(3)
def test_targets_of_every_kind(rank, size, transport):
    source, tied, wide = counting(1500, 700), torch.zeros(1500, 700), torch.zeros(1500, 1400)
    with torch.inference_mode():
        inference = torch.zeros(1500, 700)
    into = {
        "parameter": torch.nn.Parameter(torch.zeros(1500, 700)),
        "bfloat16": torch.zeros(1500, 700, dtype=torch.bfloat16),
        "strided": wide[:, ::2],
        "transposed": torch.zeros(700, 1500).T,
        "from a transposed one": torch.zeros(1500, 700),
        "inference": inference,
        "tied": tied,
        "tied too": tied.view(1500, 700),
    }
    sent = dict.fromkeys(into, source) | {"from a transposed one": source.T.contiguous().T}
    loss = into["parameter"].square().sum()
    # Each rank chooses for itself.
    got = send_into(
        Pair(sent, None), Pair(into, None) if rank == 2 else None, Channel(transport=transport)
    )
    assert type(got) is Pair and all(torch.equal(t.float(), source) for t in got.first.values())
    if rank == 2:
        assert all(got.first[name] is into[name] for name in into) and not wide[:, 1::2].any()
        assert into["parameter"].requires_grad and into["parameter"].is_leaf
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@dataclasses.dataclass
class Box:
    tensor: torch.Tensor
    shared: torch.Tensor


@on_ranks(2, machines="0")
def test_other_leaves_arrive_as_usual_and_keep_nothing_of_the_senders(rank, size):
    def make(n):
        shared = torch.full((200_000,), n)
        box = Box(torch.full((200_000,), n), shared)
        return {"w": shared, "box": box, "array": np.full(200_000, n), "bytes": bytes([n]) * 10**6}

    into = {"w": torch.zeros(200_000, dtype=torch.int64)}
    first = send_into(make(1), into)
    for n in (2, 3):  # The sender uses its file again.
        send_into(make(n), into)
    assert first["box"].tensor.unique() == first["box"].shared.unique() == 1
    assert set(first["array"]) == set(first["bytes"]) == {1}
    assert first["box"].tensor.resize_(10**6).shape == (10**6,) and into["w"][-1] == 3 * rank


class Deltas:
    loads = 0

    def __init__(self):
        self.values = torch.ones(200_000)

    def __setstate__(self, state):
        Deltas.loads += 1
        self.device = state["values"].device.type
        self.values = state["values"].cumsum_(0)


@both_transports
@pytest.mark.parametrize("map_location", ["cpu", "meta"])
@on_ranks(3)
def test_another_leafs_code_runs_once_on_its_usual_tensors(rank, size, transport, map_location):
    cycle, into, Deltas.loads = [], {"w": torch.zeros(200_000)}, 0
    cycle.append(cycle)
    sent = {"leaf": Deltas(), "w": torch.ones(200_000), "cycle": cycle}
    got = send_into(sent, into, Channel(transport=transport, map_location=map_location))
    assert (Deltas.loads, got["leaf"].device) == (1, map_location) and into["w"].all() == bool(rank)
    assert map_location == "meta" or got["leaf"].values[-1] == 200_000
    assert got["cycle"][0] is got["cycle"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@on_ranks(2)
def test_a_tensor_that_copy_refuses_is_found_before_any_is_written(rank, size):
    into = [torch.zeros(2), torch.zeros(2)]
    sent = [torch.ones(2), torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8)]
    with pytest.raises(ValueError, match=r"into\[1\]") if rank else contextlib.nullcontext():
        send_into(sent, into)
    assert not into[0].any()


@both_transports
@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"b": [torch.zeros(3)]}, "into['b'][0] has shape (3,), but the one that came (2,)"),
        ({"b": []}, "a tensor has come for into['b'][0]"),
        ({"b": None}, "a tensor has come for into['b'][0]"),
        ({"c": {"d": torch.zeros(1)}}, "into['c']['d'] is a tensor, but none has come"),
        ({"step": torch.zeros(())}, "into['step'] is a tensor, but none has come"),
        ({"b": [torch.zeros(1).expand(2)]}, "into['b'][0] is an expanded view"),
    ],
)
@on_ranks(3)
def test_a_wrong_place_is_named_and_nothing_is_written(rank, size, transport, change, text):
    sent = {"a": torch.ones(200_000), "b": [torch.ones(2)], "step": 1}
    into, channel = {"a": torch.zeros(200_000), "b": [torch.zeros(2)]}, Channel(transport=transport)
    if rank == 2:
        with pytest.raises(ValueError, match=re.escape(text)):
            send_into(sent, into | change, channel)
        assert not into["a"].any()
    else:
        assert_same(send_into(sent, into, channel), sent)
    assert channel.all_gather(rank).wait() == [0, 1, 2]


@on_ranks(2)
def test_an_object_with_no_tensor_is_checked_too(rank, size):
    future = Channel().broadcast({"a": 1}, into={"a": torch.zeros(1)})
    if rank:
        with pytest.raises(ValueError, match=r"into\['a'\]"):
            future.wait()


@on_ranks(2, fresh=True, machines="01")
def test_a_sender_that_dies_in_mid_payload_leaves_into_unchanged(rank, size):
    Channel().barrier().wait()
    into = [torch.zeros(2**22) for _ in range(8)]
    if rank == 1:
        after_a_remote_piece(die)
    with pytest.raises(PeerLostError):
        Channel().broadcast([torch.ones_like(tensor) for tensor in into], 1, into=into).wait()
    assert not any(tensor.any() for tensor in into)


class Gate:
    def __reduce__(self):
        return wait_if_receiving, ()


def wait_if_receiving():
    eventually(lambda: Channel().rank == 0 or is_posted("sent more"))


@on_ranks(2, machines="0")
def test_the_sender_neither_waits_for_a_slow_receiver_nor_overwrites_what_it_reads(rank, size):
    channel, into = Channel(), [None, torch.zeros(200_000)]
    first = channel.broadcast([Gate(), torch.ones(200_000)], into=into)
    if rank == 0:
        first.wait()
    for _ in range(3):
        channel.broadcast([None, torch.full((200_000,), 2.0)]).wait()
    post("sent more")
    assert first.wait()[1].unique() == 1


@both_transports
@on_ranks(2, machines="0")
def test_broadcasts_in_flight_write_in_their_order(rank, size, transport):
    channel, into = Channel(transport=transport), {"w": torch.zeros(200_000)}
    first = channel.broadcast({"w": torch.ones(200_000), "gate": Gate()}, into=into)
    second = channel.broadcast({"w": torch.full((200_000,), 2.0)}, into=into)
    if rank:
        with pytest.raises(TimeoutError):
            second.wait(0.2)
        post("sent more")
    first.wait(), second.wait()
    assert into["w"].unique() == 2 * rank


@on_ranks(2, machines="0")
def test_a_call_that_fails_neither_holds_up_later_writes_nor_lets_them_overtake(rank, size):
    channel, into = Channel(), [torch.zeros(3)]
    first = channel.broadcast([torch.ones(3), Gate()], into=into)
    failing = [channel.broadcast(threading.Lock(), into=into) for _ in range(1200)]
    last = channel.broadcast([torch.full((3,), 2.0)], into=into)
    for future in failing:
        with pytest.raises(RemoteError if rank else TypeError):
            future.wait()
    if rank:
        with pytest.raises(TimeoutError):
            last.wait(0.2)
        post("sent more")
    first.wait(), last.wait()
    assert into[0].unique() == 2 * rank


@on_ranks(2, machines="0")
def test_calls_that_wait_to_write_hold_no_thread(rank, size):
    channel, into = Channel(), [torch.zeros(3)]
    futures = [channel.broadcast([torch.zeros(3), Gate()], into=into)]
    futures += [channel.broadcast([torch.full((3,), n)], into=into) for n in range(1, 1001)]
    channel.all_gather(torch.ones(1)).wait()  # A worker loads this after it has seen the others.
    if rank:
        assert threading.active_count() < 20 and not futures[-1].done()
        post("sent more")
    for future in futures:
        future.wait()
    assert into[0].unique() == 1000 * rank


@on_ranks(2, fresh=True)
def test_an_interrupted_call_holds_up_no_later_write(rank, size):
    logging.getLogger("asyncobj").disabled = True  # Nobody reads the interrupted calls' errors.
    into = [torch.zeros(1)]
    for number, at_line in each_line(rank, raising(KeyboardInterrupt)):
        # A call that is interrupted as it begins takes no turn, so no channel is used again.
        channel = Channel(name=f"interrupted {number}")
        with contextlib.suppress(KeyboardInterrupt), at_line:
            channel.broadcast([torch.tensor([number])], 1, into=into)
        later = channel.broadcast([torch.tensor([number])], 1, into=into)
        assert rank or (later.wait(20)[0] is into[0] and into[0] == number)


def quantized():
    return torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8)


def float4():
    return torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)


# What is sent beside a first tensor, its target, and the error.
UNSUITED = {
    "meta": lambda: (torch.ones(2), torch.ones(2, device="meta"), r"\['b'\] is a meta.*to_empty"),
    "quantized": lambda: ((quantized(),), (quantized(),), r"\['b'\]\[0\] is quantized.*into=model"),
    "lazy": lambda: (torch.ones(2), torch.nn.UninitializedBuffer(), r"\['b'\] has yet.*into=model"),
    "extra": lambda: ({"l._extra_state": 1}, {"l._extra_state": 0}, "extra state.*into=model"),
    "empty extra": lambda: ({"_extra_state": [1]}, {"_extra_state": []}, "extra state"),
    "float4": lambda: (torch.ones(2, dtype=torch.uint8), float4(), r"\['b'\], of torch.float4"),
    "from float4": lambda: (float4(), torch.zeros(2), r"\['b'\], of torch.float32"),
    "csr": lambda: (torch.ones(2, 2).to_sparse_csr(), torch.eye(2).to_sparse_csr(), r"\['b'\], of"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", UNSUITED)
@on_ranks(2)
def test_a_target_that_a_copy_does_not_suit_is_refused_before_any_write(rank, size, kind):
    source, target, text = UNSUITED[kind]()
    into = {"a": torch.zeros(2), "b": target}
    with pytest.raises(ValueError, match=text) if rank else contextlib.nullcontext():
        send_into({"a": torch.ones(2), "b": source}, into)
    assert not into["a"].any()


@on_ranks(2)
def test_float4_goes_into_float4(rank, size):
    sent, into = torch.arange(5000).to(torch.uint8), torch.zeros(5000, dtype=torch.uint8)
    send_into([sent.view(torch.float4_e2m1fn_x2)], [into.view(torch.float4_e2m1fn_x2)])
    assert torch.equal(into, sent * rank)


@on_ranks(2)
def test_an_into_with_tensors_where_none_are_looked_for_is_refused(rank, size):
    box, model = Box(torch.zeros(2), torch.zeros(2)), torch.nn.Linear(1, 1)
    for into, text in [
        (box, "not Box"),
        (model.parameters(), "not generator"),
        ({"w": torch.zeros(2), "box": box}, r"into\['box'\] is a Box that holds a tensor"),
        ({"model": model}, r"into\['model'\] is a Linear"),
        ([{torch.zeros(2)}], r"into\[0\] is a set"),
    ]:
        with pytest.raises(TypeError, match=text):
            Channel().broadcast(box, into=into)
    into = {"w": torch.zeros(2), "box": Box(1, Box), "function": counting}
    assert send_into({"w": torch.ones(2)}, into)["w"].all()


class Side(enum.Enum):
    LEFT, RIGHT = 1, 2


@on_ranks(2, machines="0")
def test_local_classes_beside_the_tensors(rank, size):
    cloudpickle = pytest.importorskip("cloudpickle")

    class Local(dict):
        def double(self):
            return 2 * self[Side.LEFT]

    def make(n):
        shared = torch.full((200_000,), n)
        local = Local(sides={Side.LEFT: shared, Side.RIGHT: None})
        local[Side.LEFT], local.note = n, [Local]
        return {"w": shared, "other": Box(local, lambda: n)}

    channel, into = Channel(pickle_module=cloudpickle), {"w": torch.zeros(200_000)}
    first = send_into(make(1), into, channel)["other"]
    for n in (2, 3):  # The sender uses its file again.
        send_into(make(n), into, channel)
    assert (first.tensor.double(), first.shared(), into["w"].unique()) == (2, 1, 3 * rank)
    assert first.tensor["sides"][Side.LEFT].unique() == 1


@on_ranks(2, machines="0")
def test_a_class_with_an_extension_code_beside_the_tensors(rank, size):
    copyreg.add_extension(__name__, "Box", 241)
    try:
        into = [torch.zeros(200_000)]
        got = send_into([torch.ones(200_000), Box(1, 2)], into)
        assert got[1] == Box(1, 2) and into[0].unique() == rank
    finally:
        copyreg.remove_extension(__name__, "Box", 241)


@on_ranks(2, machines="0")
def test_a_container_that_holds_itself_keeps_nothing_of_the_senders(rank, size):
    def make(n):
        state = {"w": torch.full((200_000,), n)}
        state["all"] = state
        return state

    into = make(0)
    first = send_into(make(1), into)
    for n in (2, 3):
        send_into(make(n), into)
    assert first["all"]["w"].unique() == 1 and into["w"].unique() == 3 * rank


@pytest.mark.skipif("WITHOUT_LINUX" in os.environ, reason="needs files in memory")
@pytest.mark.parametrize(("dtype", "copy"), [(torch.float32, True), (torch.bfloat16, False)])
@on_ranks(2, fresh=True, machines="0")
def test_a_receiver_needs_under_a_tenth_of_the_model(rank, size, dtype, copy):
    state = [
        torch.full((2**14, 2**10), 1.0 - rank, dtype=dtype if rank else None) for _ in range(4)
    ]
    channel = Channel(copy=copy)
    send_into([state[0][:1000]], [state[0][:1000]], channel)
    gc.disable()
    rise = peak_rise(lambda: send_into(state, state, channel))
    assert all(tensor.all() for tensor in state) and (rank == 0 or rise < 2**28 / 10)
    # Nor does it keep the sender's file mapped.
    eventually(lambda: rank == 0 or "memfd:" not in Path("/proc/self/maps").read_text())


@pytest.mark.slow
@both_transports
@on_ranks(2, fresh=True, machines="0")
def test_a_real_model_with_tied_weights(rank, size, transport):
    os.environ.pop("RES_OPTIONS")
    from transformers import AutoConfig, AutoModelForCausalLM

    name = "distilbert/distilgpt2"
    trained = AutoModelForCausalLM.from_pretrained(name)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).eval()
    got = send_into(trained.state_dict(), model, Channel(transport=transport))
    assert type(got) is collections.OrderedDict and got._metadata == trained.state_dict()._metadata
    if rank:
        assert model.lm_head.weight is model.transformer.wte.weight
        tokens = torch.arange(8)[None]
        assert torch.equal(model(tokens).logits, trained(tokens).logits)


@both_transports
@pytest.mark.parametrize("backend", [NCCL, SIM])
@on_ranks(2, fresh=True, machines="0")
def test_device_targets_are_written_in_stream_order_with_no_second_copy(
    rank, size, backend, transport
):
    device, channel = use_device(backend), Channel(transport=transport)
    state = [
        torch.full((length,), 7.0 * (rank == 0), device=device) for length in [2**21] * 8 + [5]
    ]
    send_into(state[-1], state[-1], channel)
    accelerator().synchronize()
    reserved = accelerator().memory_reserved()
    with new_stream():
        keep_busy(0.3)
        earlier = torch.empty_like(state[0]).copy_(state[0])
        future = channel.broadcast(state, into=state)
    with new_stream():
        assert [set(tensor.tolist()) for tensor in future.wait()] == [{7}] * 9
    if rank:
        assert set(earlier.tolist()) == {0} and future.wait()[0] is state[0]
        # NCCL itself delivers the object in one buffer on the device.
        allowed = 2**23 + 2**26 * (transport == "group") + 2**26 / 10
        assert accelerator().memory_reserved() - reserved < allowed
