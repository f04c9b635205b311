"""Summarising a document for a fee: a model writes, a person approves, and a rejection is refunded."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from urllib.error import HTTPError
from urllib.request import urlopen

import oarlock
from oarlock import Fail, Limit, Retry

app = oarlock.App()


@dataclass
class Charge:
    reference: str
    cents: int


def post(path: str, **body: Any) -> Iterator[Any]:
    """The lines of JSON that a service answers with, as they arrive."""
    with urlopen(os.environ["SERVICES_URL"] + path, json.dumps(body).encode(), timeout=30) as response:
        yield from map(json.loads, response)


def charge(reference: str, cents: int) -> Charge:
    # A step runs again if its worker dies before saving it. The provider knows a repeat by its reference.
    [answer] = post("/charge", reference=reference, cents=cents)
    return Charge(reference, answer["cents"])


def refund(paid: Charge) -> None:
    [_] = post("/refund", reference=paid.reference)


def write_summary(model: str, document: str) -> str:
    stream, words = oarlock.current().stream, []
    stream.write({"model": model})  # tells a reader to drop the draft that it has been showing
    for word in post("/complete", model=model, prompt=document):
        stream.write(word)
        words.append(word)
    return " ".join(words)


def publish(reference: str, summary: str) -> None:
    [_] = post("/publish", reference=reference, summary=summary)


@app.task(name="review")
def review(document: str) -> str:
    job = oarlock.current()
    reference = f"review-{job.id}"
    job.using(undo=refund).step("charge", charge, reference, 200)

    model = job.using(retry=Retry(attempts=2, delay=0.1), timeout=60, limits=[Limit("llm", concurrency=4)])
    try:
        summary = model.step("primary", write_summary, "large", document)
    except (HTTPError, TimeoutError):
        summary = model.step("backup", write_summary, "small", document)

    job.progress(awaiting_approval=summary)
    if not job.wait_for("approved", timeout=timedelta(days=3)):
        raise Fail("the editor rejected the summary")
    job.step("publish", publish, reference, summary)
    return summary
