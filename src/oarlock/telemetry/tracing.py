"""Carrying a trace from a request to its jobs. OpenTelemetry is loaded only if the application set it up."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from oarlock.model.call import Call
from oarlock.model.trace_meta import trace_of, with_trace
from oarlock.telemetry.events import Events, event_about

if TYPE_CHECKING:
    from oarlock.telemetry.otel import Instruments

T = TypeVar("T")

# Propagation headers, such as traceparent.
Carrier = Mapping[str, str]


class _Enqueued(Protocol):
    id: int
    created: bool


Sent = Callable[[Sequence[_Enqueued]], None]


_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(r"[ -~]{1,512}")

# The trace of the HTTP request being served, kept here so that it reaches jobs without OpenTelemetry.
_incoming: ContextVar[Carrier | None] = ContextVar("oarlock_trace", default=None)
_NO_TELEMETRY: AbstractContextManager[Any] = nullcontext(lambda jobs: None)


def instruments() -> "Instruments | None":
    """None until the application has installed a tracer provider or a meter provider."""
    trace, metrics = sys.modules.get("opentelemetry.trace"), sys.modules.get("opentelemetry.metrics")
    if _is_installed(trace, "get_tracer_provider") or _is_installed(metrics, "get_meter_provider"):
        return _instruments()
    return None


def _is_installed(api: ModuleType | None, getter: str) -> bool:
    # Another thread may be in the middle of importing the module.
    get = getattr(api, getter, None)
    return get is not None and not type(get()).__name__.startswith(("Proxy", "_Proxy", "NoOp"))


@cache
def _instruments() -> "Instruments":
    from oarlock.telemetry.otel import Instruments

    return Instruments()


def receive(headers: Mapping[str, str]) -> None:
    """Jobs that are enqueued in this context continue the trace of these HTTP headers, if it is valid."""
    carrier = None
    if (parent := headers.get("traceparent")) and _TRACEPARENT.fullmatch(parent):
        carrier = {"traceparent": parent}
        if _TRACESTATE.fullmatch(state := headers.get("tracestate", "")):
            carrier["tracestate"] = state
    _incoming.set(carrier)


def current() -> Carrier | None:
    otel = instruments()
    return (otel and otel.current()) or _incoming.get()


def continuing(calls: list[Call[T]], carrier: Carrier | None) -> list[Call[T]]:
    """Copies of the calls, whose jobs belong to this trace."""
    if not carrier:
        return calls
    specs = {spec: with_trace(spec, carrier) for spec in {call._spec for call in calls}}
    return [Call(specs[call._spec], call._args, call._load_result) for call in calls]


def sending(events: Events, pieces: list[list[Call[T]]]) -> AbstractContextManager[Sent]:
    """Wrap an enqueue in a span, adding the trace to `pieces` in place. Yields a callback for the jobs."""
    otel = instruments()
    if pieces and (otel or "enqueued" in events.subscribers or _incoming.get()):
        return _sending(events, pieces, otel)
    return _NO_TELEMETRY


@contextmanager
def _sending(events: Events, pieces: list[list[Call[T]]], otel: "Instruments | None") -> Iterator[Sent]:
    calls = [call for piece in pieces for call in piece]
    # The server sends the calls of many requests together, each already in its own trace.
    own = [trace_of(meta) for meta in {call._spec.meta for call in calls}]
    shared = all(carrier == own[0] for carrier in own)
    origins = [own[0] or current()] if shared else own
    span = otel.send([call._spec for call in calls], origins) if otel else nullcontext(lambda ids: None)
    with span as note_ids:
        if shared:
            carrier = current() if otel else origins[0]
            pieces[:] = [continuing(piece, carrier) for piece in pieces]

        def sent(jobs: Sequence[_Enqueued]) -> None:
            note_ids([job.id for job in jobs])
            if "enqueued" in events.subscribers:
                created = ((call._spec, job) for call, job in zip(calls, jobs, strict=True) if job.created)
                events.emit(event_about("enqueued", spec, job.id, 0) for spec, job in created)

        yield sent


def step(name: str, function: Callable[[], T]) -> Callable[[], T]:
    """A durable step's function, in a span of its own."""
    otel = instruments()
    return otel.step(name, function) if otel else function
