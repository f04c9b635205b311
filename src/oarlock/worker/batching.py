"""Running a batch task.

Each job is an ordinary attempt on the event loop, whose function is replaced by `_BatchCollector.join`: it
adds the job's item to a batch and awaits that item's outcome. So arguments, middleware, timeouts, retries
and results work as they do for any job.
"""

import asyncio
import contextvars
import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from oarlock.background import in_thread
from oarlock.model.attempt import Interruption, running_batch
from oarlock.model.claims import Outcome
from oarlock.model.secrets.redaction import Scrubber
from oarlock.tasks.batch import BatchTask, outcomes_of, result_of
from oarlock.tasks.running_job import RunningJob, current
from oarlock.worker.processes.isolation import Isolation
from oarlock.worker.slots import Slots


class _Member(NamedTuple):
    item: Any
    joined_at: float
    outcome: asyncio.Future[Any]


class _Call(NamedTuple):
    jobs: tuple[RunningJob, ...]
    handle: asyncio.Task[Sequence[Any]]


class BatchSlots(Slots):
    def __init__(
        self, task: BatchTask, names: Sequence[str], isolation: Isolation, report: Callable[[Outcome], None]
    ) -> None:
        self._collector = _BatchCollector(task)
        joining_task = copy(task)
        joining_task._is_async = True
        joining_task._signature = copy(task._signature)
        joining_task._signature.call_by_name = self._collector.join
        joining_task._signature.dependencies = {}  # they are supplied to the batch's one call
        size = task._batching.size * task._batching.concurrency
        super().__init__(dict.fromkeys(names, joining_task), size, isolation, report)

    def stop_waiting(self) -> None:
        """Run partial batches at once, as the worker is stopping. Call it on the event loop."""
        self._collector.wait = 0.0
        self._collector.dispatch()

    def interrupt(self, job: RunningJob, why: Interruption) -> None:
        # A running batch continues for its other jobs, so the watchdog would report this one as stuck.
        if why != "cancel" or job not in self._collector.calls:
            super().interrupt(job, why)


class _BatchCollector:
    def __init__(self, task: BatchTask) -> None:
        self.wait = task._batching.wait
        self.calls: dict[RunningJob, _Call] = {}
        self._task = task
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._members: dict[RunningJob, _Member] = {}
        self._free = task._batching.concurrency
        self._timer: asyncio.Handle | None = None

    async def join(self, /, **arguments: Any) -> Any:
        job, outcome = current(), self._loop.create_future()
        [item] = (self._task._signature.defaults | arguments).values()
        self._members[job] = _Member(item, self._loop.time(), outcome)
        if len(self._members) in (1, self._task._batching.size):
            self._dispatch_in(0)  # after the jobs that were claimed with this one have joined
        try:
            result, frames = await asyncio.shield(outcome)
        except asyncio.CancelledError:
            if self._members.pop(job, None):
                raise
            call = self.calls.get(job)
            if call and self._task._is_async and all(each._interruption for each in call.jobs):
                call.handle.cancel()
            # The claim and its limits are kept for as long as the item is being worked on.
            result, frames = await outcome
        if isinstance(result, BaseException):
            # Reset the traceback, or an exception shared by the batch would collect frames from every job.
            raise result.with_traceback(frames)
        return result

    def dispatch(self) -> None:
        size = self._task._batching.size
        while self._members and self._free:
            left = next(iter(self._members.values())).joined_at + self.wait - self._loop.time()
            if len(self._members) < size and left > 0:
                return self._dispatch_in(left)
            members = {job: self._members.pop(job) for job in list(islice(self._members, size))}
            # One exception or log line may quote any item, so each job scrubs the whole batch's secrets.
            scrubber = Scrubber(secret for job in members for secret in job._secrets())
            for job in members:
                job._scrubber = scrubber
            context = self._context.copy()
            context.run(running_batch.set, tuple(members))
            handle = self._loop.create_task(
                self._call([each.item for each in members.values()]), context=context
            )
            handle.add_done_callback(partial(self._deliver_outcomes, members))
            self.calls |= dict.fromkeys(members, _Call(tuple(members), handle))
            self._free -= 1
        return None

    def _dispatch_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, self.dispatch)

    async def _call(self, items: list[Any]) -> Sequence[Any]:
        count = len(items)  # now, as the function may change the list
        call = partial(self._task._call_supplied, partial(self._task._batch_function, items))
        try:
            if self._task._is_async:
                returned = call()
            else:
                returned = await in_thread(partial(contextvars.copy_context().run, _caught, call))
            returned = await returned if inspect.iscoroutine(returned) else result_of(returned)
            return outcomes_of(returned, count)
        except BaseException as error:
            return [error] * count

    def _deliver_outcomes(
        self, members: Mapping[RunningJob, _Member], handle: asyncio.Task[Sequence[Any]]
    ) -> None:
        outcomes = [asyncio.CancelledError()] * len(members) if handle.cancelled() else handle.result()
        for (job, member), outcome in zip(members.items(), outcomes, strict=True):
            del self.calls[job]
            if not member.outcome.done():
                member.outcome.set_result((outcome, getattr(outcome, "__traceback__", None)))
        self._free += 1
        self.dispatch()


def _caught(call: Callable[[], Any]) -> Any:
    """Return the exception instead of raising it, as a future cannot carry StopIteration."""
    try:
        return call()
    except BaseException as error:
        return error
