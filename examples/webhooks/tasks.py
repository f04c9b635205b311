"""A webhook sender: in order for each endpoint, and quiet for as long as an endpoint asks."""

import json
import time
import urllib.error
import urllib.request
from email.utils import parsedate_to_datetime
from typing import Any

import oarlock
from oarlock import App, Fail, Limit, Retry, Snooze

app = App()


@app.task(
    name="webhooks.deliver",
    # An event that fails for good is kept as a failed job, and the endpoint's later events go on.
    limits=[Limit("endpoint:{url}", ordered=True, on_failure="continue")],
    retry=Retry(attempts=8, delay=[1, 5, 300, 1800]),
)
def deliver(url: str, event: dict[str, Any]) -> int:
    # A delivery can be repeated after a crash, so the receiver gets an id by which to drop the repeat.
    headers = {"Content-Type": "application/json", "Webhook-Id": str(oarlock.current().id)}
    request = urllib.request.Request(url, json.dumps(event).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=30) as response:
            return int(response.status)
    except urllib.error.HTTPError as refusal:
        with refusal:
            if refusal.code == 429:
                raise Snooze(
                    seconds_to_wait(refusal.headers["Retry-After"]), limit=f"endpoint:{url}"
                ) from None
            if refusal.code < 500:
                raise Fail(f"the endpoint answered {refusal.code}") from None
            raise


def seconds_to_wait(retry_after: str | None) -> float:
    """`Retry-After` is a number of seconds or a date."""
    if retry_after is None:
        return 60
    if retry_after.isdigit():
        return int(retry_after)
    return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 1)
