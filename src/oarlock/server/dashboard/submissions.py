"""Having a form take effect once, however often it is sent, and to whichever server."""

import hashlib
import time
from collections.abc import Callable

import msgspec

from oarlock.background import suppress_and_log
from oarlock.client import bulk
from oarlock.model import codec
from oarlock.server.changes import record_change
from oarlock.server.dashboard.request_context import Outcome, RequestContext
from oarlock.server.errors import HttpError, as_http_error
from oarlock.store.access import spent_tokens

REMEMBERED_SECONDS = 7 * 86400
# How long a repeated submission waits for the outcome of the first, which may still be running.
PATIENCE = 10.0
POLL_INTERVAL = 0.05


def submit(context: RequestContext, change: Callable[[], Outcome]) -> Outcome:
    """The form's token is spent before `change` runs, so a crash may lose a change but never repeats one."""
    request = context.request
    if "form_id" not in request.form:
        return _make(context, change)
    # All of a page's forms have one `form_id`, and a form may be sent again with other values.
    token = hashlib.sha256(
        ascii([context.viewer, request.here, sorted(request.form.items())]).encode()
    ).hexdigest()
    deadline = time.monotonic() + PATIENCE
    while not context.run(spent_tokens.spend(token, REMEMBERED_SECONDS)):
        if stored := context.run(spent_tokens.outcome_of(token)):
            first = msgspec.json.decode(stored, type=Outcome)
            return first._replace(message=f"That form had been sent already. {first.message}")
        if time.monotonic() > deadline:
            raise HttpError(
                409, "this form was sent before, and may have taken effect: check before you send it again"
            )
        time.sleep(POLL_INTERVAL)
    try:
        outcome = _make(context, change)
    except Exception as error:
        http_error = as_http_error(error, request.method, request.mount + request.path)
        if http_error.status < 500:  # after any other error, the change may have been committed
            context.run(spent_tokens.refund(token))
        raise http_error from None
    with suppress_and_log("saving a form's outcome"):
        context.run(spent_tokens.save_outcome(token, codec.encode(outcome)))
    return outcome


def _make(context: RequestContext, change: Callable[[], Outcome]) -> Outcome:
    with bulk.acting_as(context.viewer.actor):
        outcome = change()
    if outcome.changed:
        record_change(context.app._database, context.viewer.actor, outcome.message, outcome.on_job)
    return outcome
