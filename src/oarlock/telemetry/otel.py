"""Spans and metrics, by OpenTelemetry's conventions for messaging."""

import inspect
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, TypeVar, cast

from opentelemetry import context, metrics, propagate, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode

from oarlock.model.attempt import Attempt
from oarlock.model.claims import Failure
from oarlock.model.control_flow import Snooze, Suspended, contents_of
from oarlock.model.records import Spec
from oarlock.model.trace_meta import trace_of
from oarlock.telemetry.failures import describe

T = TypeVar("T")

# The histogram bounds that the conventions advise, extended for jobs that take minutes.
BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60, 300, 900, 3600)
FLUSH_MILLISECONDS = 2000

DESTINATION = "messaging.destination.name"
MESSAGE_ID = "messaging.message.id"
TASK = "oarlock.task"


def _operation(name: str) -> dict[str, Any]:
    return {"messaging.system": "oarlock", "messaging.operation.name": name, "messaging.operation.type": name}


def _context_of(carrier: Mapping[str, str] | None) -> context.Context:
    return propagate.extract(carrier or {}, context.Context())


@contextmanager
def _attached(origin: context.Context) -> Iterator[None]:
    token = context.attach(origin)
    try:
        yield
    finally:
        context.detach(token)


def _in_use(span: Span, *, ends: bool = True) -> Any:
    # OpenTelemetry's own record of an exception would not hide secret arguments.
    return trace.use_span(span, end_on_exit=ends, record_exception=False, set_status_on_exception=False)


def _mark(span: Span, failure: Failure) -> dict[str, str]:
    details = {"exception.type": failure.qualified_type or failure.type, "exception.message": failure.message}
    span.add_event("exception", details | {"exception.stacktrace": failure.traceback or ""})
    span.set_status(StatusCode.ERROR, str(failure))
    span.set_attribute("error.type", failure.type)
    return {"error.type": failure.type}


class Instruments:
    def __init__(self) -> None:
        self._tracer = trace.get_tracer("oarlock", version("oarlock"))
        meter = metrics.get_meter("oarlock", version("oarlock"))

        def seconds(name: str, description: str) -> metrics.Histogram:
            return meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=BOUNDS)

        self._sent = meter.create_counter("messaging.client.sent.messages", "{message}", "Jobs sent.")
        self._consumed = meter.create_counter(
            "messaging.client.consumed.messages", "{message}", "Attempts begun."
        )
        self._send_time = seconds("messaging.client.operation.duration", "How long an enqueue took.")
        self._process_time = seconds("messaging.process.duration", "How long an attempt ran.")
        self._start_delay = seconds(
            "oarlock.job.start_delay", "From when a job was due until it was claimed."
        )

    def current(self) -> dict[str, str]:
        carrier: dict[str, str] = {}
        if trace.get_current_span().get_span_context().is_valid:
            propagate.inject(carrier)
        return carrier

    @contextmanager
    def send(
        self, specs: Sequence[Spec], origins: Sequence[Mapping[str, str] | None]
    ) -> Iterator[Callable[[list[int]], None]]:
        """A span as a child of its one origin, or linked to several. Yields a callback for the job ids."""
        counts = Counter((spec.queue, spec.task) for spec in specs)
        labels = _operation("send")
        for label, values in zip((DESTINATION, TASK), map(set, zip(*counts, strict=True)), strict=True):
            if len(values) == 1:
                labels[label] = values.pop()
        parent, links = context.get_current(), []
        if len(origins) > 1:
            spans = [trace.get_current_span(_context_of(origin)) for origin in origins if origin]
            links = [Link(span.get_span_context()) for span in spans]
        elif origins[0] and not trace.get_current_span().get_span_context().is_valid:
            parent = _context_of(origins[0])
        batch = {"messaging.batch.message_count": len(specs)} if len(specs) > 1 else {}
        name = f"send {labels[DESTINATION]}" if DESTINATION in labels else "send"
        span = self._tracer.start_span(name, parent, SpanKind.PRODUCER, labels | batch, links)
        began, error_type = time.monotonic(), {}
        with _attached(parent), _in_use(span):
            try:
                yield lambda ids: None if batch else span.set_attribute(MESSAGE_ID, str(ids[0]))
            except Exception as error:
                error_type = _mark(span, describe(error))
                raise
            finally:
                self._send_time.record(time.monotonic() - began, labels | error_type)
                for (queue, task), count in counts.items():
                    self._sent.add(count, labels | {DESTINATION: queue, TASK: task} | error_type)

    @contextmanager
    def process(self, job: Attempt) -> Iterator[None]:
        """The outermost middleware. Every attempt is a child of the span that enqueued its job."""
        claim = job._claim
        labels = _operation("process") | {DESTINATION: claim.queue, TASK: job._signature.task}
        details: dict[str, Any] = {MESSAGE_ID: str(claim.id), "oarlock.attempt": claim.attempt}
        optional = {"oarlock.tenant": claim.tenant, "oarlock.parent_id": claim.parent_id}
        details |= {name: str(value) for name, value in optional.items() if value}
        parent = _context_of(trace_of(claim.meta))
        origin = trace.get_current_span(parent).get_span_context()
        span = self._tracer.start_span(
            f"process {claim.queue}",
            parent,
            SpanKind.CONSUMER,
            labels | details,
            [Link(origin)] * origin.is_valid,
        )
        self._consumed.add(1, labels)
        self._start_delay.record(max(0.0, claim.claimed_at - claim.run_at), labels)
        began, raised = time.monotonic(), None
        with _attached(parent), _in_use(span):
            try:
                yield
            except BaseException as error:
                raised = error
                raise
            finally:
                failure = _failure_of(job, raised)
                error_type = _mark(span, failure) if failure else {}
                self._process_time.record(time.monotonic() - began, labels | error_type)

    def step(self, name: str, function: Callable[[], T]) -> Callable[[], T]:
        @contextmanager
        def within(span: Span) -> Iterator[None]:
            with _in_use(span, ends=False):
                try:
                    yield
                except BaseException as error:
                    if isinstance(error, Exception):
                        _mark(span, describe(error))
                    span.end()
                    raise

        async def finish(span: Span, result: Awaitable[Any]) -> Any:
            with within(span):
                value = await result
            span.end()
            return value

        def call() -> T:
            # The name often holds an index, and so would make a poor name for the span.
            span = self._tracer.start_span("step", attributes={"oarlock.step": name})
            with within(span):
                result = function()
            if inspect.iscoroutine(result):
                return cast(T, finish(span, result))
            span.end()
            return result

        return call

    def flush(self) -> None:
        """The SDK does this in `atexit`, which a process with a stuck task does not run."""
        for provider in (trace.get_tracer_provider(), metrics.get_meter_provider()):
            if force_flush := getattr(provider, "force_flush", None):
                force_flush(FLUSH_MILLISECONDS)


def _failure_of(job: Attempt, raised: BaseException | None) -> Failure | None:
    """Waiting, snoozing and being stopped are not errors. Running out of time is."""
    if job._outcome:
        return job._outcome.failure
    if job._interruption:
        return job._interrupted_outcome().failure
    if raised is None or all(isinstance(each, Snooze | Suspended) for each in contents_of(raised)):
        return None
    return describe(raised)
