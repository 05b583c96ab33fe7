"""A call's story, from checking its arguments to its result. `start` tells it on one screen."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from asyncobj._api import checks
from asyncobj._api.plans import Plan, Task
from asyncobj._api.sessions import Session
from asyncobj._call import results
from asyncobj._call.call import Delivery
from asyncobj._call.future import failed, finished, future_of
from asyncobj._call.options import Handle
from asyncobj._call.receipt import Receipt
from asyncobj._call.transport import Work
from asyncobj._codec.dump import Capture
from asyncobj._compat import devices, torch_private
from asyncobj._protocol.requests import Contribution, Failure, Request
from asyncobj._runtime import call_site
from asyncobj._runtime.failures import describe, detach

P = ParamSpec("P")
R = TypeVar("R")

_NO_SPAN = contextlib.nullcontext()


def start(
    plan: Plan[object], session: Session, begun: list[Delivery], origin: Work | None = None
) -> Delivery:
    """Check, encode and submit on this thread. The delivery then decodes and finishes."""
    task = plan.check(session)
    delivery = _prepare(plan, session, task, checks.seconds(plan.timeout), origin)
    begun.append(delivery)
    try:
        contribution = _encode(delivery, task, session)
    except Exception as error:
        # This call fails now, and the failure travels as data so that the others' calls fail too.
        contribution = _forfeit(delivery, session, error)
        delivery.fail(detach(error))
    session.transport.submit(delivery.work, contribution)  # It moves the sizes, then the payloads.
    return delivery


def operation(make_plan: Callable[P, Plan[R]]) -> Callable[P, R]:
    """Turn a function that returns a plan into the public call that carries the plan out.

    Whatever is raised on the caller's thread, at whatever line, the call still takes its turn.
    """

    @functools.wraps(make_plan)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        begun: list[Delivery] = []
        try:
            return _run(make_plan, args, kwargs, begun)
        except BaseException as error:
            _recover(make_plan, args, kwargs, begun, error)
            raise

    signature = inspect.signature(make_plan)
    (returned,) = signature.return_annotation.__args__
    call.__signature__ = signature.replace(return_annotation=returned)  # type: ignore[attr-defined]
    return call


def start_for(origin: Work, handle: Handle, name: str, task: Task, timeout: float) -> Delivery:
    """Make a call of the library's own, from any thread, as if the caller of `origin` had."""
    assert handle.session
    return start(Plan(handle, name, timeout, lambda _: task), handle.session, [], origin)


@torch_private.eager
def _run(
    make_plan: Callable[..., Plan[object]], args: Any, kwargs: Any, begun: list[Delivery]
) -> object:
    plan = make_plan(*args, **kwargs)
    if sys.is_finalizing():
        raise RuntimeError(f"{plan.name} cannot run, because the interpreter is shutting down")
    if (session := plan.handle.open()) is None:
        return _as_outsider(plan)
    if plan.refusal:
        return failed(plan.refusal, plan.name)
    delivery = start(plan, session, begun)
    if plan.blocks:
        result = delivery.wait()
        return result if plan.returns_result else None
    return plan.wrap(delivery) if plan.wrap else future_of(delivery.promise)


@torch_private.eager
def _recover(
    make_plan: Callable[..., Plan[object]],
    args: Any,
    kwargs: Any,
    begun: list[Delivery],
    error: BaseException,
) -> None:
    """Make sure that a call which has raised has taken its turn, or left its message."""
    if sys.is_finalizing():
        return
    # If the group or the peer is itself at fault, there is nobody to tell.
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        plan = make_plan(*args, **kwargs)
        session = begun[0].session if begun else plan.handle.open()
        if session is None:
            return
        if not begun and (action := plan.forfeit(session)):
            begun.append(_prepare(plan, session, Task(action, {}, results.NOTHING), None))
        for delivery in begun:
            if isinstance(delivery.promise, Receipt):
                delivery.take_back(error)
            else:
                session.transport.submit(delivery.work, _forfeit(delivery, session, error))
                delivery.abandon()


def _prepare(
    plan: Plan[object],
    session: Session,
    task: Task,
    timeout: float | None,
    origin: Work | None = None,
) -> Delivery:
    options = plan.handle.options
    if options.context.name:
        plan.handle.require_host("a name", session)
    if task.overrides:
        options = dataclasses.replace(options, **task.overrides)
    if timeout is None:
        timeout = session.group_timeout() if options.timeout is None else options.timeout
    site = origin.request.site if origin else call_site.find(known_depth=5)
    request = Request(
        task.action,
        options.context,
        plan.name,
        site,
        time.monotonic(),
        timeout,
        options.weights_only,
    )
    caller = origin.caller if origin else devices.caller()
    delivery = Delivery(session, request, caller, options, task.rule, plan.blocks)
    delivery.work.device = task.device
    return delivery


def _encode(delivery: Delivery, task: Task, session: Session) -> Contribution:
    options, trace = delivery.options, delivery.work.trace
    if task.encoded is not None:
        delivery.work.is_forfeit = isinstance(task.encoded, Failure)
        return task.encoded
    with trace.span("capture") if trace else _NO_SPAN:
        captures = {}
        for dst, obj in task.objects.items():
            capture = captures[dst] = Capture(options.context.max_bytes)
            capture.dump(obj, options.pickle_module, options.weights_only, task.each)
        contribution = session.transport.pack(delivery.work, captures, options.copy)
    if trace:
        trace.bytes_out = sum(capture.nbytes for capture in captures.values())
        trace.enter("sizes")
    return contribution


def _forfeit(delivery: Delivery, session: Session, error: BaseException) -> Failure:
    delivery.work.is_forfeit = not delivery.work.is_started
    return Failure(session.rank, describe(error))


def _as_outsider(plan: Plan[object]) -> object:
    if plan.wrap:
        raise ValueError(f"this process is not a member of the group, so it has no {plan.name}")
    call_site.warn(f"{plan.name} does nothing on a rank that does not belong to the given group")
    answer = -1 if plan.returns_result else None  # Torch's own receive gives this rank.
    return answer if plan.blocks else finished(answer)
