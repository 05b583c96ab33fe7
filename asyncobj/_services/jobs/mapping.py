"""`Channel.map`: the caller runs items, while a worker of the root's puts the results in order."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from asyncobj._call.future import Future, future_of
from asyncobj._call.promise import Outcome, Promise
from asyncobj._compat import devices
from asyncobj._errors import PeerLostError, RemoteError
from asyncobj._protocol.requests import EVERYONE
from asyncobj._runtime import workers
from asyncobj._runtime.failures import clone, detach
from asyncobj._services.jobs.job import Job
from asyncobj._services.jobs.runner import drain
from asyncobj._services.jobs.running import Function

_ERRORS = (RemoteError, PeerLostError)
_TELLING_TIME = 1.0  # How long a rank whose function has raised waits for the others to be told.


def run_map(
    fn: Callable[[Any], object],
    items: Sequence[object],
    progress: Callable[[int], object] | None,
    job: Job,
) -> Future[Any]:
    result = Promise("map")
    try:
        job.open(at_exit=lambda: None)
        if job.is_root:
            workers.submit_blocking(partial(_collect, job, progress, result))
        else:
            job.ended.listen(partial(workers.submit, partial(_conclude, job, None, result)))
        job.opening.wait()
        _run_items(job, Function(job, fn, items))
        return future_of(result)
    except BaseException:
        result.ignore()
        raise


def _run_items(job: Job, function: Function) -> None:
    while (change := job.changes.next) and not (job.ended.outcome or job.runner.is_dismissed):
        has_run = function.run_one()
        if function.error:
            job.ended.wait(_TELLING_TIME)
            raise function.error
        if not has_run:
            change.wait()


def _collect(job: Job, progress: Callable[[int], object] | None, result: Promise) -> None:
    values: list[object] = [None] * (job.terms.length or 0)
    missing = len(values)
    try:
        job.opening.wait()
        with job.opening.caller.on_stream():
            while (change := job.changes.next) and missing and not job.ended.outcome:
                if not (arrived := list(drain(job.scheduler.results))):
                    change.wait()
                    continue
                for index, content in arrived:
                    values[index] = job.value_of(index, content)
                missing -= len(arrived)
                if progress:
                    progress(len(arrived))
            if not missing:
                is_for_all = job.channel.action.root == EVERYONE and job.opening.session.size > 1
                objects = [job.coder.encode(_with_plain_errors(values))] if is_for_all else []
                job.post(partial(job.scheduler.end, None, objects))
    except BaseException as error:
        job.stop(detach(error))
    job.ended.wait()
    _conclude(job, values, result)


def _conclude(job: Job, values: object, result: Promise) -> None:
    if error := job.error():
        result.fail(clone(error))
        return
    assert job.runner.ending
    try:
        with job.opening.caller.on_stream():
            for encoded in job.runner.ending.objects:
                values = _with_errors(*cast(Any, job.coder.decode(encoded)))
            readiness = None if values is None else devices.mark_result(values)
        result.settle(Outcome(values, readiness=readiness))
    except BaseException as failure:
        result.fail(detach(failure))


def _with_plain_errors(values: list[Any]) -> tuple[list[object], list[int]]:
    """The restricted loader of `weights_only` admits no exception, so these travel as tuples."""
    plain, failed = values.copy(), [i for i, value in enumerate(values) if type(value) in _ERRORS]
    for index in failed:
        error = values[index]
        plain[index] = _ERRORS.index(type(error)), str(error), error.ranks
    return plain, failed


def _with_errors(values: list[Any], failed: list[int]) -> list[object]:
    for index in failed:
        kind, text, ranks = values[index]
        values[index] = _ERRORS[kind](text, ranks=ranks)
    return values
