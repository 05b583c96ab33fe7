"""All-gathers of tensors: one launch on the user's group, behind an asyncobj future."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

import torch

from asyncobj import _devices, _torch
from asyncobj._api.channel import Channel, is_outsider, warn_outsider
from asyncobj._api.objects import Group
from asyncobj._runtime import completion
from asyncobj._runtime.future import Future, finished

T = TypeVar("T")
Outputs = list[list[torch.Tensor]]

_ALIGNMENT = 16  # the largest item size, so that each tensor's bytes can be viewed as its dtype


@overload
def all_gather_single(
    output_tensor: torch.Tensor,
    input_tensor: torch.Tensor,
    group: Group = None,
    async_op: Literal[False] = False,
) -> None: ...
@overload
def all_gather_single(
    output_tensor: torch.Tensor,
    input_tensor: torch.Tensor,
    group: Group = None,
    *,
    async_op: Literal[True],
) -> Future[torch.Tensor]: ...
@overload
def all_gather_single(
    output_tensor: torch.Tensor,
    input_tensor: torch.Tensor,
    group: Group = None,
    async_op: bool = False,
) -> Future[torch.Tensor] | None: ...
@_torch.eager
def all_gather_single(
    output_tensor: torch.Tensor,
    input_tensor: torch.Tensor,
    group: Group = None,
    async_op: bool = False,
) -> Future[torch.Tensor] | None:
    """Gather every rank's `input_tensor` into `output_tensor`: stacked, joined on dim 0, or flat.

    With `async_op`, return a future of `output_tensor`.
    """
    channel = group if isinstance(group, Channel) else Channel(group, transport="host")
    if is_outsider(channel._resolve()):
        warn_outsider("all_gather_single")
        return finished(None) if async_op else None  # type: ignore[arg-type]
    _check_tensor(input_tensor, "input_tensor")
    size, shape = channel.size, tuple(input_tensor.shape)
    shapes = [(size, *shape), (size * input_tensor.numel(),)]
    shapes += [(size * shape[0], *shape[1:])] if shape else []
    _check_like(output_tensor, "output_tensor", input_tensor, shapes)
    if not output_tensor.is_contiguous() or output_tensor.is_conj() or output_tensor.is_neg():
        raise ValueError("output_tensor must be contiguous, and not a conjugate or negated view")
    with torch.no_grad():
        mine = _bytes(input_tensor)
        return _gather(channel, _bytes(output_tensor), mine, lambda: output_tensor, async_op)


@overload
def all_gather_coalesced(
    output_tensor_lists: Outputs,
    input_tensor_list: list[torch.Tensor],
    group: Group = None,
    async_op: Literal[False] = False,
) -> None: ...
@overload
def all_gather_coalesced(
    output_tensor_lists: Outputs,
    input_tensor_list: list[torch.Tensor],
    group: Group = None,
    *,
    async_op: Literal[True],
) -> Future[Outputs]: ...
@overload
def all_gather_coalesced(
    output_tensor_lists: Outputs,
    input_tensor_list: list[torch.Tensor],
    group: Group = None,
    async_op: bool = False,
) -> Future[Outputs] | None: ...
@_torch.eager
def all_gather_coalesced(
    output_tensor_lists: Outputs,
    input_tensor_list: list[torch.Tensor],
    group: Group = None,
    async_op: bool = False,
) -> Future[Outputs] | None:
    """Gather tensors of any dtypes in one launch: rank r's input i goes to output `[r][i]`.

    With `async_op`, return a future of `output_tensor_lists`.
    """
    channel = group if isinstance(group, Channel) else Channel(group, transport="host")
    if is_outsider(channel._resolve()):
        warn_outsider("all_gather_coalesced")
        return finished(None) if async_op else None  # type: ignore[arg-type]
    _check_coalesced(output_tensor_lists, input_tensor_list, channel.size)
    outputs = [list(row) for row in output_tensor_lists]
    slots = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in input_tensor_list]
    device = input_tensor_list[0].device if input_tensor_list else _devices.CPU
    with torch.no_grad():
        mine = torch.zeros(sum(slots), dtype=torch.uint8, device=device)
        for slot, tensor in zip(mine.split(slots), input_tensor_list, strict=True):
            _viewed_as(slot, tensor).copy_(tensor)
        everyone = mine.new_empty(channel.size, len(mine))

    def unpack() -> Outputs:
        with torch.inference_mode():  # which alone may write to tensors made under it
            for row, tensors in zip(everyone, outputs, strict=True):
                for slot, tensor in zip(row.split(slots), tensors, strict=True):
                    tensor.copy_(_viewed_as(slot, tensor))
        return output_tensor_lists

    return _gather(channel, everyone.view(-1), mine, unpack, async_op)


def _gather(
    channel: Channel,
    everyone: torch.Tensor,
    mine: torch.Tensor,
    result: Callable[[], T],
    async_op: bool,
) -> Future[T] | None:
    """Gather bytes, which every backend takes whatever the dtype."""
    group = channel._resolve()
    future: Future[T] = Future()
    if group is None or not len(mine):
        everyone[: len(mine)].copy_(mine)
        value = result()
        if async_op:
            completion.when(
                _devices.mark(mine.device), lambda error: future._complete(value, error)
            )
        return future if async_op else None
    work = _torch.all_gather_flat(everyone, mine, group=group, async_op=async_op)
    if not async_op:
        result()
        return None

    def finish() -> None:
        with _devices.on_side_stream(mine.device):
            value = result()
        future.set_result(value)

    completion.after([work], mine.device, finish, future.set_exception, keep=group)
    return future


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _viewed_as(slot: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return slot[: tensor.nbytes].view(tensor.dtype).view(tensor.shape) if len(slot) else tensor


def _check_coalesced(outputs: Any, inputs: Any, size: int) -> None:
    _check_list(inputs, "input_tensor_list", None)
    for i, tensor in enumerate(inputs):
        _check_tensor(tensor, f"input_tensor_list[{i}]")
        if tensor.device != inputs[0].device:
            raise ValueError(
                f"input_tensor_list[{i}] is on {tensor.device}, not {inputs[0].device}"
            )
    _check_list(outputs, "output_tensor_lists", size)
    for rank, row in enumerate(outputs):
        _check_list(row, f"output_tensor_lists[{rank}]", len(inputs))
        for i, (output, tensor) in enumerate(zip(row, inputs, strict=True)):
            _check_like(output, f"output_tensor_lists[{rank}][{i}]", tensor, [tuple(tensor.shape)])


def _check_list(value: Any, name: str, length: int | None) -> None:
    if not isinstance(value, list):
        raise TypeError(f"{name} must be a list, not {type(value).__name__}")
    if length is not None and len(value) != length:
        raise ValueError(f"{name} has length {len(value)}, expected {length}")


def _check_tensor(value: Any, name: str) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout is not torch.strided or value.is_quantized or value.is_nested:
        raise ValueError(f"{name} must be a dense tensor; all_gather_object takes the other kinds")


def _check_like(
    output: Any, name: str, tensor: torch.Tensor, shapes: list[tuple[int, ...]]
) -> None:
    _check_tensor(output, name)
    if output.dtype != tensor.dtype:
        raise ValueError(f"{name} has dtype {output.dtype}, expected {tensor.dtype}")
    if output.device != tensor.device:
        raise ValueError(f"{name} is on device {output.device}, expected {tensor.device}")
    if tuple(output.shape) not in shapes:
        expected = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"{name} has shape {tuple(output.shape)}, expected {expected}")
