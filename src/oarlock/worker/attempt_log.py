"""The log lines about how attempts ended."""

import logging
import time
from collections.abc import Sequence

from oarlock.model.claims import Outcome
from oarlock.store.jobs.outcomes import Verdict
from oarlock.telemetry.logs import log_fields
from oarlock.telemetry.meter import is_completion

log = logging.getLogger("oarlock")

# Completions beyond this many in a second are logged as one count, except at the debug level.
COMPLETIONS_LISTED = 100


class AttemptLog:
    def __init__(self) -> None:
        self._second_began = 0.0
        self._completions = 0

    def write(self, outcomes: Sequence[Outcome], verdicts: Sequence[Verdict]) -> None:
        if time.monotonic() - self._second_began > 1:
            self.flush()
        verbose = log.isEnabledFor(logging.DEBUG)
        for outcome, verdict in zip(outcomes, verdicts, strict=True):
            if verdict.state == "completed" and not verbose:
                self._completions += 1
                if self._completions > COMPLETIONS_LISTED:
                    continue
            _log_outcome(outcome, verdict)

    def flush(self) -> None:
        if self._completions > COMPLETIONS_LISTED:
            log.info("%d more jobs completed", self._completions - COMPLETIONS_LISTED)
        self._second_began, self._completions = time.monotonic(), 0


def _log_outcome(outcome: Outcome, verdict: Verdict) -> None:
    failure = outcome.failure
    extra = log_fields(outcome.claim) | {"traceback": failure and failure.traceback}
    if is_completion(outcome, verdict):
        log.info("Completed in %.3f s", outcome.seconds, extra=extra)
    elif verdict.state == "failed":
        log.error("Failed (%s): %s", verdict.reason, failure, extra=extra)
    elif verdict.state == "cancelled":
        log.info("Cancelled", extra=extra)
    elif outcome.kind == "released":
        log.log(logging.INFO if outcome.seconds else logging.DEBUG, "Handed back", extra=extra)
    elif verdict.state == "stale":
        log.warning("Outcome not saved: this attempt no longer holds the job", extra=extra)
    elif failure:
        log.warning("Retrying in %.1f s after %s", verdict.delay or 0, failure, extra=extra)
    else:
        log.info("Waiting for %s", verdict.reason or f"{verdict.delay or 0:g} s", extra=extra)
