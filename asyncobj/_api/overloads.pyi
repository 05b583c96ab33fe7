"""The overloads of the calls whose result depends on `async_op`. Only type checkers read this."""

from typing import Any, Literal, TypeVar, overload

import torch

from asyncobj._api.checks import Device
from asyncobj._api.functions import Group
from asyncobj._api.tensors import Outputs
from asyncobj._call.future import Future
from asyncobj._call.options import Timeout

T = TypeVar("T")

@overload
def all_gather_object(
    object_list: list[Any],
    obj: T,
    group: Group = None,
    weights_only: bool = False,
    *,
    async_op: Literal[False] = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> None: ...
@overload
def all_gather_object(
    object_list: list[Any],
    obj: T,
    group: Group = None,
    weights_only: bool = False,
    *,
    async_op: Literal[True],
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T]]: ...
@overload
def all_gather_object(
    object_list: list[Any],
    obj: T,
    group: Group = None,
    weights_only: bool = False,
    *,
    async_op: bool,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T]] | None: ...
@overload
def gather_object(
    obj: T,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
    weights_only: bool = False,
    *,
    async_op: Literal[False] = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> None: ...
@overload
def gather_object(
    obj: T,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
    weights_only: bool = False,
    *,
    async_op: Literal[True],
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T] | None]: ...
@overload
def gather_object(
    obj: T,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
    weights_only: bool = False,
    *,
    async_op: bool,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T] | None] | None: ...
@overload
def broadcast_object_list(
    object_list: list[T],
    src: int | None = None,
    group: Group = None,
    device: Device = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    async_op: Literal[False] = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> None: ...
@overload
def broadcast_object_list(
    object_list: list[T],
    src: int | None = None,
    group: Group = None,
    device: Device = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    async_op: Literal[True],
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T]]: ...
@overload
def broadcast_object_list(
    object_list: list[T],
    src: int | None = None,
    group: Group = None,
    device: Device = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    async_op: bool,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T]] | None: ...
@overload
def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[T] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    async_op: Literal[False] = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> None: ...
@overload
def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[T] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    async_op: Literal[True],
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T]]: ...
@overload
def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[T] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    async_op: bool,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[list[T]] | None: ...
@overload
def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: Device = None,
    group_dst: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    async_op: Literal[False] = False,
    timeout: Timeout = None,
) -> None: ...
@overload
def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: Device = None,
    group_dst: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    async_op: Literal[True],
    timeout: Timeout = None,
) -> Future[None]: ...
@overload
def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: Device = None,
    group_dst: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    async_op: bool,
    timeout: Timeout = None,
) -> Future[None] | None: ...
@overload
def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: Device = None,
    group_src: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    async_op: Literal[False] = False,
    timeout: Timeout = None,
    map_location: Device = None,
) -> int: ...
@overload
def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: Device = None,
    group_src: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    async_op: Literal[True],
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[int]: ...
@overload
def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: Device = None,
    group_src: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    async_op: bool,
    timeout: Timeout = None,
    map_location: Device = None,
) -> Future[int] | int: ...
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
