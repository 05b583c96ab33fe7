"""From any torch future or Work to an asyncio future."""

import asyncio
from typing import Any

import torch
import torch.distributed as dist

from asyncobj import _devices, _torch
from asyncobj._runtime import completion
from asyncobj._runtime.future import Future


def wrap(x: "torch.futures.Future[Any] | dist.Work") -> "asyncio.Future[Any]":
    """Return a future of the running loop for a torch `Future` or `Work`.

    A Work gives the value of its own future, or `None` if it has none, once it has really finished,
    on a GPU too. Cancelling leaves `x` running, except that it withdraws an asyncobj receive.
    """
    wrapped = asyncio.get_running_loop().create_future()
    future = x if isinstance(x, Future) else _follow(x)
    alarm = future._alarm()

    def on_alarm(_: object) -> None:
        if wrapped.done():
            return
        try:
            # Reading a torch future here makes this thread's stream wait for its tensors.
            wrapped.set_result(future.value() if future is x or is_work else x.wait())
        except StopIteration as error:  # which an asyncio future refuses
            wrapped.set_exception(RuntimeError(f"the future failed with {error!r}"))
        except BaseException as error:
            wrapped.set_exception(error)

    def on_done(_: object) -> None:
        if wrapped.cancelled():
            alarm.cancel()
            future._abandon()

    is_work = isinstance(x, dist.Work)
    alarm.add_done_callback(on_alarm)
    wrapped.add_done_callback(on_done)
    return wrapped


def _follow(x: Any) -> Future[Any]:
    future: Future[Any] = Future()
    if isinstance(x, _torch.NativeFuture):
        x.add_done_callback(lambda _: future._settle())
    elif isinstance(x, dist.Work):
        stream = _devices.caller().stream

        def finish() -> None:
            future.set_result(x.get_future().wait() if completion.has_future(x) else None)

        device = _devices.CPU if stream is None else stream.device
        completion.after([x], device, finish, future.set_exception)
    else:
        raise TypeError(
            f"wrap takes a torch Future or Work, not {type(x).__name__}; was async_op=True passed?"
        )
    return future
