"""Turning saved outcomes into metrics and lifecycle events, in a worker or the HTTP server."""

from collections.abc import Sequence

from oarlock.model.claims import Outcome
from oarlock.model.records import WAITING_STATES
from oarlock.store.database.database import Database
from oarlock.store.jobs.outcomes import Verdict
from oarlock.telemetry.events import Events, about_attempt
from oarlock.telemetry.meter import Meter, is_completion


class Recorder:
    def __init__(self, database: Database, events: Events) -> None:
        self.meter = Meter(database)
        self.events = events

    def saved(self, outcomes: Sequence[Outcome], verdicts: Sequence[Verdict]) -> None:
        self.meter.count(outcomes, verdicts)
        if "completed" in self.events.subscribers or "deferred" in self.events.subscribers:
            events = []
            for outcome, verdict in zip(outcomes, verdicts, strict=True):
                claim, seconds = outcome.claim, outcome.seconds
                if is_completion(outcome, verdict):
                    events.append(about_attempt("completed", claim, duration=seconds))
                elif _is_deferral(outcome, verdict):
                    reason = verdict.reason or outcome.kind
                    events.append(
                        about_attempt("deferred", claim, duration=seconds, reason=reason, delay=verdict.delay)
                    )
            self.events.emit(events)


def _is_deferral(outcome: Outcome, verdict: Verdict) -> bool:
    """Whether the job started, and will run again without having spent an attempt."""
    waits = verdict.state in WAITING_STATES
    return waits and outcome.seconds > 0 and outcome.kind in ("snoozed", "suspended", "released")
