"""`into=model`, which must leave what `load_state_dict` would, and DTensors in both forms."""

import contextlib
import copy
import gc
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from asyncobj import Channel
from tests.support.accelerators import keep_busy, new_stream
from tests.support.memory import peak_rise, private_bytes
from tests.support.objects import assert_same
from tests.support.ranks import NCCL, SIM, eventually, is_posted, on_ranks, post, use_device

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def send_into(obj, into, channel=None):
    channel = channel or Channel()
    return channel.broadcast(None if channel.rank else obj, into=into).wait()


def refused_on_receivers(rank, text):
    return pytest.raises(ValueError, match=text) if rank else contextlib.nullcontext()


def plain():
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64))
    model(torch.randn(4, 64))
    return model


def tied():
    model = plain()
    model[2].weight = model[0].weight
    return model


def quantized():
    return torch.ao.quantization.quantize_dynamic(plain(), {nn.Linear})


class Calibrated(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.extra = {"scales": torch.randn(200_000), "steps": torch.randint(10**6, ()).item()}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def averaging():
    """Its first layer's hook needs the old weights."""

    def average(module, state, prefix, *_):
        state[prefix + "weight"] = (state[prefix + "weight"] + module.weight) / 2

    model = plain()
    model[0].register_load_state_dict_pre_hook(average)
    return model


def tied_to_a_hook():
    model = averaging()
    model[2].weight = model[0].weight
    return nn.Sequential(model[2], model[0])


def swapping():
    def swap(_, state, *__):
        state["0.weight"], state["2.weight"] = state["2.weight"], state["0.weight"]

    model = plain()
    model.register_load_state_dict_pre_hook(swap)
    return model


def post_hooked():
    def double(module, _):
        module[0].weight.detach().mul_(2)

    model = plain()
    model.register_load_state_dict_post_hook(double)
    return model


def in_inference_mode():
    with torch.inference_mode():
        return plain()


class Keeper:
    """It is no module, and keeps the very tensors that it is given."""

    def __init__(self):
        self.state = {"nested": [torch.randn(200_000)]}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


MODELS = {
    "plain": plain,
    "tied": tied,
    "quantized": quantized,
    "extra state": lambda: nn.Sequential(Calibrated()),
    "averaging": averaging,
    "tied to a hook": tied_to_a_hook,
    "swapping": swapping,
    "post hook": post_hooked,
    "inference": in_inference_mode,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)),
    "keeper": Keeper,
}


def seeded(make, seed):
    torch.manual_seed(seed)
    return make()


@pytest.mark.parametrize("options", [{}, {"transport": "group"}, {"weights_only": True}], ids=str)
@pytest.mark.parametrize("kind", MODELS)
@on_ranks(2, machines="0")
def test_a_model_is_as_after_load_state_dict(rank, size, kind, options):
    make, channel = MODELS[kind], Channel(**options)
    model, expected = seeded(make, rank), seeded(make, rank)
    with torch.inference_mode(kind == "inference"):
        expected.load_state_dict(seeded(make, 0).state_dict())
    got = send_into(model.state_dict(), model, channel)
    for seed in (2, 3):  # The sender uses its file again.
        send_into(seeded(make, seed).state_dict(), make(), channel)
    assert_same(model.state_dict(), expected.state_dict())
    assert got.keys() == expected.state_dict().keys()


@on_ranks(2)
def test_the_root_loads_too_and_the_result_holds_the_models_memory(rank, size):
    model, sent = seeded(plain, 1), seeded(plain, 2).state_dict()
    weight, address = model[0].weight, model[0].weight.data_ptr()
    got = send_into(sent, model)
    assert_same(model.state_dict(), sent)
    assert model[0].weight is weight and got["0.weight"].data_ptr() == weight.data_ptr() == address
    assert got._metadata == sent._metadata


class Gate:
    def __reduce__(self):
        return wait_for_the_second_call, ()


def wait_for_the_second_call():
    eventually(lambda: is_posted("called twice"))


@on_ranks(2)
def test_the_root_ends_as_the_others_when_an_earlier_call_changes_what_it_sent(rank, size):
    channel, model = Channel(), seeded(Calibrated, 0)
    earlier = seeded(Calibrated, 1).state_dict() | {"_extra_state": Gate()}
    futures = [channel.broadcast(state, into=model) for state in (earlier, model.state_dict())]
    if rank == 0:
        post("called twice")
    torch.futures.wait_all(futures)
    assert_same(model.state_dict(), seeded(Calibrated, 0).state_dict())


@on_ranks(2)
def test_a_lazy_module_and_an_optimizer(rank, size):
    trained = seeded(lambda: nn.Linear(64, 64), 0)
    optimizer = torch.optim.Adam(trained.parameters(), lr=0.5)
    trained(torch.ones(64)).sum().backward()
    optimizer.step()
    send_into(trained.state_dict(), model := nn.LazyLinear(64))
    send_into(optimizer.state_dict(), fresh := torch.optim.Adam(model.parameters()))
    assert_same(model.state_dict(), trained.state_dict())
    assert_same(fresh.state_dict(), optimizer.state_dict())


@on_ranks(2)
def test_a_state_dict_that_does_not_suit_changes_nothing(rank, size):
    model, state = seeded(plain, 1), seeded(plain, 2).state_dict()
    before = copy.deepcopy(model.state_dict())
    float4 = torch.empty(64, dtype=torch.float4_e2m1fn_x2)
    for sent, text in [
        (dict(list(state.items())[:-1]), r"nothing has come for into\['2.bias'\]"),
        (state | {"x": 1, "y": 2}, r"no entry for what came as into\['x'\] and 1 more"),
        (state | {"2.bias": None}, r"into\['2.bias'\] is a tensor, but none"),
        (state | {"1.bias": torch.ones(3)}, r"into\['1.bias'\] has shape"),
        (state | {"2.bias": float4}, r"into\['2.bias'\], of torch.float32, cannot take"),
        (list(state.values()), "a list has come"),
    ]:
        with pytest.raises(ValueError, match=text):
            send_into(sent, model)
        assert_same(model.state_dict(), before)


@on_ranks(2)
def test_hooks_may_rename_and_forgive_keys(rank, size):
    def rename(_, state, *__):
        state["weight"] = state.pop("old name")

    sent, renaming, forgiving = torch.ones(64, 64), nn.Linear(64, 64, False), nn.Linear(64, 64)
    renaming.register_load_state_dict_pre_hook(rename)
    forgiving.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    send_into({"old name": sent}, renaming)
    send_into({"weight": sent}, forgiving)
    assert torch.equal(renaming.weight, sent) and torch.equal(forgiving.weight, sent)


class Assigning(nn.Linear):
    def load_state_dict(self, state):
        return super().load_state_dict(state, assign=True)


@on_ranks(2)
def test_a_model_on_meta_never_drops_the_weights(rank, size):
    for make in (plain, swapping):
        with pytest.raises(ValueError, match=r"into\['0.weight'\] is a meta tensor.*to_empty"):
            send_into(plain().state_dict(), make().to("meta"))
    sent = seeded(lambda: nn.Linear(64, 64), 0).state_dict()
    send_into(sent, model := Assigning(64, 64, device="meta"))
    assert_same(model.state_dict(), sent)


@pytest.mark.parametrize("kind", ["quantized", "extra state"])
@on_ranks(2)
def test_a_state_dict_that_is_not_the_whole_model_is_refused_as_into(rank, size, kind):
    model = seeded(MODELS[kind], rank)
    with refused_on_receivers(rank, r"into\['0\..*into=model"):
        send_into(model.state_dict(), model.state_dict())
    assert_same(model.state_dict(), seeded(MODELS[kind], rank).state_dict())


@pytest.mark.skipif("WITHOUT_LINUX" in os.environ, reason="needs files in memory")
@on_ranks(2, fresh=True, machines="0")
def test_no_rank_needs_a_tenth_of_the_model(rank, size):
    model = nn.Sequential(*(nn.Linear(2**11, 2**11) for _ in range(8)), Calibrated())
    nn.init.constant_(model[7].weight, rank + 1)
    send_into(plain().state_dict(), plain())
    gc.disable()
    private = [private_bytes()]
    model.register_load_state_dict_post_hook(lambda *_: private.append(private_bytes()))
    rise = peak_rise(lambda: send_into(model.state_dict(), model))
    assert model[7].weight.unique() == 1 and private[1] - private[0] < 2**27 / 10
    assert rank == 0 or rise < 2**27 / 10  # The root's peak includes the file that it sends.


class Training:
    """Unpickling this changes the root's model, as a training step might."""

    model = None

    def __reduce__(self):
        return train, ()


def train():
    Training.model.weight.detach().fill_(5)


@on_ranks(2)
def test_the_root_copies_nothing_that_is_in_place(rank, size):
    Training.model = model = Calibrated()
    nn.init.ones_(model.weight)
    send_into(model.state_dict() | {"_extra_state": Training()}, model)
    assert model.weight.unique() == (1 if rank else 5)


def sharded(model, mesh):
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return model


def whole(model):
    state = model.state_dict()
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}


def layers():
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2))


@pytest.mark.parametrize("has_hook", [False, True])
@on_ranks(3)
def test_fsdp2_takes_its_own_parts_of_whole_tensors(rank, size, has_hook):
    model, trained = sharded(seeded(layers, 1), init_device_mesh("cpu", (size,))), seeded(layers, 2)
    if has_hook:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    inputs, before = torch.ones(64), whole(model)
    for into in (model, model.state_dict()):
        with refused_on_receivers(rank, r"into\['0.weight'\] holds part.*full_tensor\(\)"):
            send_into(model.state_dict(), into)
    with refused_on_receivers(rank, r"into\['0.weight'\] is a DTensor.*into=model"):
        send_into(trained.state_dict(), model.state_dict())
    assert_same(whole(model), before)
    with torch.no_grad():
        model(inputs)  # The outermost module's parameters now stay gathered.
    with Channel().latest() as weights:
        if rank == 0:
            weights.publish(trained.state_dict())
        for turn in range(size):  # One rank loads at a time, so a collective would hang.
            if rank == turn:
                weights.get(into=model).wait(20)
            dist.barrier()
    assert_same(whole(model), dict(trained.state_dict()))
    assert torch.equal(model(inputs), trained(inputs))


@on_ranks(4, fresh=True)
def test_fsdp2_over_tensor_parallelism(rank, size):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    model = sharded(parallelize_module(seeded(layers, 1), mesh["tensor"], plan), mesh["data"])
    sent = seeded(layers, 2).state_dict()
    send_into(sent, model)
    assert_same(whole(model), dict(sent))


def holding(tensor):
    module = nn.Module()
    module.register_buffer("w", tensor)
    return module


@pytest.mark.parametrize("form", ["containers", "model"])
@on_ranks(2)
def test_a_dtensor_goes_only_into_the_same_part(rank, size, form):
    mesh, values = init_device_mesh("cpu", (size,)), torch.arange(1.0, 4097).view(64, 64)

    def make(tensor, placement):
        return distribute_tensor(tensor, mesh, [placement], src_data_rank=None)

    def load(source, target):
        model = holding(target)
        into = model if form == "model" else model.state_dict()
        send_into({"w": source}, into if rank else None)

    for sent, own in [(Shard(0), Replicate()), (Shard(0), Shard(1)), (Replicate(), Shard(0))]:
        with refused_on_receivers(rank, r"into\['w'\] holds.*full_tensor\(\)"):
            load(make(values, sent), target := make(values * 0, own))
        assert not target.to_local().any()
    with refused_on_receivers(rank, r"holds the whole tensor, but.*part 0 of 2"):
        load(make(values, Shard(0)), values * 0)
    with refused_on_receivers(rank, r"into\['w'\] is a DTensor.*Partial"):
        load(values, DTensor.from_local(values * 0, mesh, [Partial()]))
    for source in (make(values, Replicate()), values):
        load(source, target := make(values * 0, Replicate()))
        assert torch.equal(target.to_local(), values * rank)


@on_ranks(4, fresh=True)
def test_replicas_share_a_shard_and_a_rank_outside_the_mesh_takes_nothing(rank, size):
    mesh, values = init_device_mesh("cpu", (2, 2)), torch.arange(1.0, 4097).view(64, 64)
    own = distribute_tensor(values * (rank == 0), mesh, [Replicate(), Shard(1)], src_data_rank=None)
    with refused_on_receivers(rank % 2, "holds part 1 of 2"):
        send_into({"w": own}, holding(own))
    assert torch.equal(own.to_local(), values[:, :32] * (rank % 2 == 0))
    own = distribute_tensor(values * 0, DeviceMesh("cpu", [3, 1]), [Shard(1)], src_data_rank=None)
    send_into({"w": values}, holding(own))
    expected = {3: values[:, :32], 1: values[:, 32:]}.get(rank, torch.empty(0))
    assert torch.equal(own.to_local(), expected)


@pytest.mark.parametrize("backend", [NCCL, SIM])
@pytest.mark.parametrize("has_hook", [False, True])
@on_ranks(2, machines="0")
def test_a_model_on_a_device_is_written_after_the_work_queued_on_it(rank, size, backend, has_hook):
    model = holding(torch.full((2**19,), 7.0 * (rank == 0), device=use_device(backend)))
    if has_hook:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    assert model.w.cpu().unique() == 7 * (rank == 0)
    with new_stream():
        keep_busy(0.3 * rank)
        earlier = torch.empty_like(model.w).copy_(model.w)
        future = Channel().broadcast(model.state_dict(), into=model)
    with new_stream():
        future.wait()
        assert model.w.cpu().unique() == 7 and earlier.cpu().unique() == 7 * (rank == 0)


@on_ranks(2)
def test_a_scripted_model(rank, size):
    model = torch.jit.script(seeded(plain, rank))
    send_into(model.state_dict(), model)
    assert_same(dict(model.state_dict()), dict(seeded(plain, 0).state_dict()))
