"""One use of each public call that takes a group, for tests of what all of them must refuse."""

import torch

import asyncobj

TORCH_STYLE_CALLS = [
    lambda group: asyncobj.all_gather_object([None], 1, group),
    lambda group: asyncobj.all_gather_object([None], 1, group, async_op=True),
    lambda group: asyncobj.gather_object(1, [None], 0, group),
    lambda group: asyncobj.broadcast_object_list([1], 0, group),
    lambda group: asyncobj.scatter_object_list([None], [1], 0, group),
    lambda group: asyncobj.send_object_list([1], 0, group),
    lambda group: asyncobj.recv_object_list([None], 0, group, timeout=0),
    lambda group: asyncobj.all_gather_single(torch.empty(1, 2), torch.ones(2), group),
    lambda group: asyncobj.all_gather_coalesced([[torch.empty(2)]], [torch.ones(2)], group),
]

METHOD_CALLS = [
    lambda channel: channel.all_gather(1),
    lambda channel: channel.gather(1),
    lambda channel: channel.broadcast(1),
    lambda channel: channel.scatter([1]),
    lambda channel: channel.all_to_all([1]),
    lambda channel: channel.reduce(1),
    lambda channel: channel.all_reduce(1),
    lambda channel: channel.scan(1),
    lambda channel: channel.barrier(),
    lambda channel: channel.send(1, 0),
    lambda channel: channel.recv(0),
    lambda channel: channel.recv_any(),
    lambda channel: channel.collector(),
    lambda channel: channel.latest(),
    lambda channel: channel.share([1]),
    lambda channel: channel.map(abs, [1]),
    lambda channel: channel.imap(abs, [1]),
    lambda channel: channel.stacks(),
    lambda channel: channel.shrink(),
]

CALLS = TORCH_STYLE_CALLS + METHOD_CALLS
