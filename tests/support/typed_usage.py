"""Checked by mypy, never run."""

from typing import Any

import torch
from typing_extensions import assert_type

import asyncobj
from asyncobj import Channel, Future


async def usage(channel: Channel, out: list[Any], x: int, flag: bool, t: torch.Tensor) -> None:
    assert_type(await channel.all_gather(x), list[int])
    assert_type(channel.gather(x).wait(), list[int] | None)
    assert_type(await channel.scatter([x]), int)
    assert_type(await channel.all_reduce(x), int)
    assert_type(channel.broadcast(x).then(lambda done: str(done.value())), Future[str])
    assert_type(asyncobj.all_gather_object(out, x), None)
    assert_type(asyncobj.all_gather_object(out, x, async_op=True), Future[list[int]])
    assert_type(asyncobj.all_gather_object(out, x, async_op=flag), Future[list[int]] | None)
    assert_type(asyncobj.recv_object_list(out, 0), int)
    assert_type(asyncobj.recv_object_list(out, 0, async_op=True), Future[int])
    assert_type(asyncobj.all_gather_single(t, t, async_op=True), Future[torch.Tensor])


async def negate(n: int) -> int:
    return -n


def negate_all(numbers: list[int]) -> list[int]:
    return [-n for n in numbers]


async def services(channel: Channel, numbers: list[int]) -> None:
    assert_type(next(channel.imap(float, numbers)), tuple[int, Any])
    assert_type(channel.imap(sorted, numbers, batch_size=8).cancel(0), bool)
    assert_type(channel.map(negate_all, numbers, batch_size=8).wait(), list[int] | None)
    async for pair in channel.imap(negate, numbers):
        assert_type(pair, tuple[int, Any])
    assert_type(await channel.shrink(), Channel)
    assert_type(await channel.stacks(), dict[int, str | None])
    with channel.latest() as weights:
        assert_type(await weights.get(), tuple[int, Any])
    async with channel.latest() as weights:
        assert_type(weights.publish({}, version=5), int)
