"""`Channel.map`: the caller runs items, while a worker puts the results in order.

Who may touch what: the list of results belongs to that worker until the future has it.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from asyncobj._atomic import drain
from asyncobj._call.future import Future, future_of
from asyncobj._call.promise import Outcome, Promise
from asyncobj._compat import devices
from asyncobj._protocol.requests import EVERYONE
from asyncobj._runtime import workers
from asyncobj._runtime.failures import clone, detach
from asyncobj._services.jobs.job import Job
from asyncobj._services.jobs.messages import Made, Result
from asyncobj._services.jobs.problems import Problem
from asyncobj._services.jobs.running import Function
from asyncobj._services.records import BATCH_BYTES, size_of

Progress = Callable[[int], object]

_TELLING_TIME = 1.0  # How long a rank whose function has raised waits for the others to be told.


def run_map(
    fn: Callable[[Any], object], items: Sequence[object], progress: Progress | None, job: Job
) -> Future[Any]:
    result = Promise("map")
    try:
        job.open(at_exit=lambda: None)
        if job.is_root:
            workers.submit_blocking(partial(_collect_on_root, job, progress, result))
        elif _is_for_all(job):
            workers.submit_blocking(partial(_collect_forwarded, job, result))
        else:
            job.ended.listen(partial(workers.submit, partial(_conclude, job, None, result)))
        job.opening.wait()
        _run_items(job, Function(job, fn, items))
        return future_of(result)
    except BaseException:
        result.ignore()
        raise


def _is_for_all(job: Job) -> bool:
    return job.channel.action.root == EVERYONE and job.opening.session.size > 1


def _run_items(job: Job, function: Function) -> None:
    while True:
        change = job.changes.next
        if job.ended.outcome or job.runner.is_dismissed:
            return
        has_run = function.run_one()
        if function.error is not None:
            job.ended.wait(_TELLING_TIME)
            raise function.error
        if not has_run:
            change.wait()


def _collect_on_root(job: Job, progress: Progress | None, result: Promise) -> None:
    values: list[object] = [None] * (job.terms.length or 0)
    forwarder = _Forwarder(job) if _is_for_all(job) else None
    missing = len(values)
    try:
        job.opening.wait()
        with job.opening.caller.on_stream():
            while missing and not job.ended.outcome:
                arrived = _wait_for_results(job, job.scheduler.backlog.take_all)
                for index, content in arrived:
                    value = job.load(index, content)
                    if forwarder:
                        forwarder.add(index, content, value)
                    values[index] = job.value_or_error(value)
                missing -= len(arrived)
                if progress and arrived:
                    progress(len(arrived))
        if not missing:
            if forwarder:
                forwarder.send()
            job.post(partial(job.scheduler.end, None))
    except BaseException as error:
        job.stop(detach(error))
    job.ended.wait()
    _conclude(job, values, result)


def _collect_forwarded(job: Job, result: Promise) -> None:
    values: list[object] = [None] * (job.terms.length or 0)
    failure: BaseException | None = None
    with job.opening.caller.on_stream():
        while True:
            arrived = _wait_for_results(job, partial(drain, job.runner.forwarded))
            if not arrived:
                break
            try:
                for index, content in arrived:
                    value = content if isinstance(content, Problem) else job.coder.decode(content)
                    values[index] = job.value_or_error(value)
            except BaseException as error:  # It is this rank's alone, so the job goes on.
                failure = failure or detach(error)
    if failure and job.error() is None:
        result.fail(failure)
    else:
        _conclude(job, values, result)


def _wait_for_results(job: Job, take: Callable[[], Iterable[Result]]) -> list[Result]:
    """Return none only once the job has ended."""
    while True:
        change, has_ended = job.changes.next, job.ended.outcome
        arrived = list(take())
        if arrived or has_ended:
            return arrived
        change.wait()


def _conclude(job: Job, values: list[object] | None, result: Promise) -> None:
    error = job.error()
    if error is not None:
        result.fail(clone(error))
        return
    try:
        with job.opening.caller.on_stream():
            readiness = None if values is None else devices.mark_result(values)
        result.settle(Outcome(values, readiness=readiness))
    except BaseException as failure:
        result.fail(detach(failure))


class _Forwarder:
    """Sends the results on to the other ranks, each as an object, so `max_bytes` is for each."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._results: list[Made] = []
        self._nbytes = 0

    def add(self, index: int, arrived: object, value: object) -> None:
        if type(value) is Problem:
            made: Made = index, value
        elif type(arrived) is bytes:
            made = index, arrived
        else:  # The memory of a large one now belongs to the value.
            made = index, self._job.coder.encode(value)
        self._results.append(made)
        self._nbytes += size_of(made[1])
        if self._nbytes >= BATCH_BYTES:  # Each record goes to every rank, so they must be few.
            self.send()

    def send(self) -> None:
        self._job.post(partial(self._job.scheduler.forward, self._results))
        self._results, self._nbytes = [], 0
