"""The torch-style calls against torch's own."""

import copy
import inspect
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import asyncobj
from tests.support.objects import assert_same, sample
from tests.support.ranks import on_ranks

NAMES = [
    "all_gather_object",
    "gather_object",
    "broadcast_object_list",
    "scatter_object_list",
    "send_object_list",
    "recv_object_list",
]


@pytest.mark.parametrize("name", NAMES)
def test_the_arguments_begin_with_torchs(name):
    ours, theirs = (
        inspect.signature(getattr(m, name)).parameters.values() for m in (asyncobj, dist)
    )
    assert [(p.name, p.default, p.kind) for p in list(ours)[: len(theirs)]] == [
        (p.name, p.default, p.kind) for p in theirs
    ]


def random_object(rng, depth=2):
    makers = [
        lambda: None,
        rng.random,
        lambda: "é" * rng.randrange(50),
        lambda: sample(rng.randrange(99), rng.choice([9, 9000, 200_000])),
        lambda: torch.arange(rng.randrange(1, 9) * 6.0).view(-1, 3).T,
        lambda: [random_object(rng, depth - 1) for _ in range(rng.randrange(4))],
        lambda: {(i, "key"): random_object(rng, depth - 1) for i in range(2)},
    ]
    return rng.choice(makers if depth else makers[:5])()


def random_call(shared, own, rank, members):
    """Return the name, positional and keyword arguments of this rank's part in a random call."""
    name = shared.choice(NAMES[:5] if len(members) > 1 else NAMES[:4])
    root, peer = shared.sample(members * (1 if len(members) > 1 else 2), 2)
    by_group_rank, length, extra = shared.random() < 0.5, shared.randint(1, 3), shared.randrange(2)
    objs = [random_object(own) for _ in range(max(length, len(members)))]
    out = ["old"] * (len(members) + extra)

    def at(word, who):
        return {f"group_{word}": members.index(who)} if by_group_rank else {word: who}

    if name == "all_gather_object":
        return name, [out, objs[0]], {}
    if name == "gather_object":
        return name, [objs[0], out if rank == root else None], at("dst", root)
    if name == "broadcast_object_list":
        return name, [objs[:length]], at("src", root)
    if name == "scatter_object_list":
        return name, [out, objs[: len(members)] if rank == root else None], at("src", root)
    if rank == peer:
        return "recv_object_list", [objs[:length]], at("src", root)
    return name if rank == root else None, [objs[:length]], at("dst", peer)


@on_ranks(5)
def test_random_calls_give_what_torch_gives(rank, size):
    shared, own = random.Random(7), random.Random(rank)
    memberships = [list(range(size)), [2], [1, 3], [0, 2, 4]]
    groups = [None, *map(dist.new_group, memberships[1:])]
    for _ in range(150):
        members, group = shared.choice(list(zip(memberships, groups, strict=True)))
        name, args, kwargs = random_call(shared, own, rank, members)
        if name and rank in members:
            ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
            returned = getattr(asyncobj, name)(*ours, group=group, **kwargs)
            assert returned == getattr(dist, name)(*theirs, group=group, **kwargs)
            assert_same(ours, theirs)
    for group in groups[1:]:
        asyncobj.close(group)
        dist.destroy_process_group(group)


@on_ranks(3)
def test_wrong_arguments_raise_the_types_that_torch_raises(rank, size):
    group = dist.new_group([1, 2])
    if rank == 0:
        return
    out, other = [None] * 2, 3 - rank
    calls = [
        ("gather_object", [0, out], {"dst": 1, "group_dst": 0}),
        ("gather_object", [0, out], {"dst": 0}),
        ("gather_object", [0, out], {}),
        ("gather_object", [0, None], {"dst": rank}),
        ("gather_object", [0, []], {"dst": rank}),
        ("gather_object", [0, out], {"dst": other}),
        ("broadcast_object_list", [out], {"src": 1, "group_src": 0}),
        ("broadcast_object_list", [out], {"src": 0}),
        ("broadcast_object_list", [None], {"src": other}),
        ("broadcast_object_list", [None], {"src": rank}),
        ("scatter_object_list", [[], out], {"src": 1}),
        ("scatter_object_list", [None, out], {"src": 1}),
        ("scatter_object_list", [out, None], {"src": rank}),
        ("scatter_object_list", [out, out], {"src": 7}),
        ("send_object_list", [out], {}),
        ("send_object_list", [out], {"dst": other, "group_dst": 0}),
        ("recv_object_list", [out], {"src": 0}),
        ("recv_object_list", [None], {"src": other}),
    ]
    for name, args, kwargs in calls:
        with pytest.raises((TypeError, ValueError)) as theirs:
            getattr(dist, name)(*args, group=group, **kwargs)
        with pytest.raises(theirs.type) as ours:
            getattr(asyncobj, name)(*args, group=group, **kwargs)
        # Torch's TypeErrors come from inside its code, and say nothing of the argument.
        assert theirs.type is TypeError or str(theirs.value) in str(ours.value), theirs.value
    assert asyncobj.Channel(group).all_gather(rank).wait() == [1, 2]
    asyncobj.close(group)


@on_ranks(2)
def test_a_non_member_warns_and_changes_nothing(rank, size):
    group = dist.new_group([0])
    if rank == 0:
        return
    out = ["old"]
    arguments = {"all_gather_object": [out, 1], "gather_object": [1, out, 0]}
    arguments["scatter_object_list"] = [out, None, 0]
    for name in NAMES:
        call, args = getattr(asyncobj, name), arguments.get(name, [out, 0])
        answer = -1 if name == "recv_object_list" else None
        with pytest.warns(UserWarning, match=f"{name}.*does not belong") as warned:
            assert call(*args, group=group) == answer
            assert call(*args, group=asyncobj.Channel(group), async_op=True).value() == answer
        assert out == ["old"] and {warning.filename for warning in warned} == {__file__}
    with pytest.warns(UserWarning, match="does not belong"):
        assert dist.all_gather_object(out, 1, group) is asyncobj.Channel(group).barrier().value()


def test_device_may_be_an_index():
    assert asyncobj.broadcast_object_list([1], device=0, async_op=True).wait() == [1]


@on_ranks(2)
def test_the_items_of_a_list_arrive_apart_as_with_torch(rank, size):
    for library in (dist, asyncobj):
        library.broadcast_object_list(out := [[torch.ones(5000)]] * 2)
        assert (out[0] is out[1]) == (rank == 0)


@on_ranks(3)
def test_distributed_checkpoint_runs_on_our_functions(rank, size, tmp_path):
    mesh = init_device_mesh("cpu", (size,))
    used = set()

    def state(scale):
        weight = distribute_tensor(torch.arange(70.0).view(7, 10) * scale, mesh, [Shard(0)])
        return {"weight": weight, "step": 5 * scale, f"own{rank}": torch.full((3,), rank * scale)}

    def counted(name):
        return lambda *args, **kwargs: used.add(name) or getattr(asyncobj, name)(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for name in NAMES:
            patch.setattr(dist, name, counted(name))
        dcp.save(state(1), checkpoint_id=tmp_path)
        dcp.load(loaded := state(0), checkpoint_id=tmp_path)
    assert {"gather_object", "scatter_object_list"} <= used
    assert torch.equal(loaded["weight"].full_tensor(), torch.arange(70.0).view(7, 10))
    assert (loaded["step"], loaded[f"own{rank}"].tolist()) == (5, [rank] * 3)


@pytest.mark.parametrize("members_only", [False, True])
@on_ranks(4, fresh=True)
def test_the_users_own_groups_are_not_disturbed(rank, size, members_only):
    if rank in (0, 3) or not members_only:
        dist.new_group([0, 3], use_local_synchronization=members_only)
    if members_only:  # some versions of torch count that group on its members only, and then hang
        dist.distributed_c10d._world.group_count = 5
    odd = dist.new_group([1, 3])  # whose ranks now hold different numbers of groups
    if rank in (1, 3):
        assert asyncobj.Channel(odd).all_gather(rank).wait() == [1, 3]
    everyone = dist.new_group([0, 1, 2, 3])
    dist.all_reduce(total := torch.ones(1), group=everyone)
    assert total.item() == 4
    assert asyncobj.Channel(everyone).all_gather(rank).wait() == [0, 1, 2, 3]
