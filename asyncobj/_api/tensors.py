"""All-gathers of tensors: one launch on the user's group, behind an asyncobj future."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from asyncobj._api import checks
from asyncobj._api.channel import Channel
from asyncobj._api.functions import Group
from asyncobj._api.handle import handle_for
from asyncobj._call.future import Future, finished, future_of
from asyncobj._call.promise import Promise
from asyncobj._compat import devices, torch_private
from asyncobj._runtime import call_site, completion, process
from asyncobj._runtime.failures import detach

T = TypeVar("T")
Outputs = list[list[torch.Tensor]]

_ALIGNMENT = 16  # This is the largest item size, so any slot can be viewed as any dtype.


@torch_private.eager
def all_gather_single(
    output_tensor: torch.Tensor,
    input_tensor: torch.Tensor,
    group: Group = None,
    async_op: bool = False,
) -> Future[torch.Tensor] | None:
    """Gather one tensor from each rank into one tensor, in one launch on the group.

    Args:
        output_tensor: contiguous, and shaped as the inputs stacked, joined on dimension 0, or flat.
        input_tensor: this rank's tensor.
        group: a process group, or a `Channel` on it.
        async_op: whether to return a future in place of waiting.

    Returns:
        With `async_op`, a future of `output_tensor`. Otherwise `None`.

    Raises:
        TypeError, ValueError: a tensor has the wrong kind, shape, dtype or device.

    Example:
        >>> from asyncobj.testing import run_ranks
        >>> def gather(channel):
        ...     out, mine = torch.empty(4), torch.full((2,), float(channel.rank))
        ...     return all_gather_single(out, mine, channel, async_op=True).wait()
        >>> run_ranks(gather, size=2)
        [tensor([0., 0., 1., 1.]), tensor([0., 0., 1., 1.])]
    """
    members = _members(group, "all_gather_single")
    if checks.is_non_member(members):
        return finished(None) if async_op else None  # type: ignore[arg-type]
    _check_tensor(input_tensor, "input_tensor")
    size, shape = _size(members), tuple(input_tensor.shape)
    shapes = [(size, *shape), (size * input_tensor.numel(),)]
    shapes += [(size * shape[0], *shape[1:])] if shape else []
    _check_like(output_tensor, "output_tensor", input_tensor, shapes)
    if not output_tensor.is_contiguous() or output_tensor.is_conj() or output_tensor.is_neg():
        raise ValueError("output_tensor must be contiguous, and not a conjugate or negated view")
    with torch.no_grad():
        mine = _bytes(input_tensor)
        return _gather(members, _bytes(output_tensor), mine, lambda: output_tensor, async_op)


@torch_private.eager
def all_gather_coalesced(
    output_tensor_lists: Outputs,
    input_tensor_list: list[torch.Tensor],
    group: Group = None,
    async_op: bool = False,
) -> Future[Outputs] | None:
    """Gather several tensors of any dtypes from each rank, in one launch on the group.

    Args:
        output_tensor_lists: a list for each rank. Rank r's input i goes to `[r][i]`.
        input_tensor_list: this rank's tensors, all on one device.
        group: a process group, or a `Channel` on it.
        async_op: whether to return a future in place of waiting.

    Returns:
        With `async_op`, a future of `output_tensor_lists`. Otherwise `None`.

    Raises:
        TypeError, ValueError: a list or a tensor has the wrong length, shape, dtype or device.

    Example:
        >>> def gather(channel):
        ...     mine = [torch.ones(2), torch.tensor(channel.rank)]
        ...     outputs = [[torch.empty_like(tensor) for tensor in mine] for _ in range(2)]
        ...     return all_gather_coalesced(outputs, mine, channel, async_op=True).wait()
        >>> run_ranks(gather, size=2)[0]
        [[tensor([1., 1.]), tensor(0)], [tensor([1., 1.]), tensor(1)]]
    """
    members = _members(group, "all_gather_coalesced")
    if checks.is_non_member(members):
        return finished(None) if async_op else None  # type: ignore[arg-type]
    _check_coalesced(output_tensor_lists, input_tensor_list, _size(members))
    outputs = [list(row) for row in output_tensor_lists]
    slots = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in input_tensor_list]
    device = input_tensor_list[0].device if input_tensor_list else devices.CPU
    with torch.no_grad():
        mine = torch.zeros(sum(slots), dtype=torch.uint8, device=device)
        for slot, tensor in zip(mine.split(slots), input_tensor_list, strict=True):
            _viewed_as(slot, tensor).copy_(tensor)
        everyone = mine.new_empty(_size(members), len(mine))

    def unpack() -> Outputs:
        with torch.inference_mode():  # Only this mode may write to tensors that were made in it.
            for row, tensors in zip(everyone, outputs, strict=True):
                for slot, tensor in zip(row.split(slots), tensors, strict=True):
                    tensor.copy_(_viewed_as(slot, tensor))
        return output_tensor_lists

    return _gather(members, everyone.view(-1), mine, unpack, async_op)


def _members(group: Group, name: str) -> dist.ProcessGroup | None:
    process.require_gil()
    channel = group if isinstance(group, Channel) else Channel(group, transport="host")
    members = handle_for(channel).resolve_group()
    if checks.is_non_member(members):
        call_site.warn(f"{name} does nothing on a rank that does not belong to the given group")
    return members


def _size(group: dist.ProcessGroup | None) -> int:
    return 1 if group is None else group.size()


def _gather(
    group: dist.ProcessGroup | None,
    everyone: torch.Tensor,
    mine: torch.Tensor,
    result: Callable[[], T],
    async_op: bool,
) -> Future[T] | None:
    """Gather bytes, which every backend takes whatever the dtype."""
    work = None
    if group is None or not len(mine):
        everyone[: len(mine)].copy_(mine)
    else:
        work = torch_private.all_gather_flat(everyone, mine, group=group, async_op=async_op)
    if not async_op:
        result()
        return None
    promise = Promise("an all-gather of tensors")

    def finish(error: Exception | None) -> None:
        try:
            if error is None:
                with devices.on_side_stream(mine.device):
                    value = result()
                promise.succeed(value)
        except Exception as failure:
            error = detach(failure)
        if error is not None:
            promise.fail(error)

    if work is None:
        used = [mine.device] if devices.is_accelerator(mine.device) else []
        completion.when(devices.mark(used).has_run, finish)
    else:
        completion.after([work], mine.device, finish, keep=group)
    return future_of(promise)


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
