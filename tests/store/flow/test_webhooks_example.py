"""The webhook sender in `examples/`, with real workers and a mock of its endpoints."""

import re
import runpy
import time
from email.utils import formatdate
from pathlib import Path

import pytest

from tests.support.helpers import advance_clock, eventually

EXAMPLE = Path(__file__).parents[3] / "examples" / "webhooks"


@pytest.fixture
def mock():
    with runpy.run_path(str(EXAMPLE / "receivers.py"))["running"]() as receivers:
        yield receivers


@pytest.mark.slow
def test_it_runs_as_its_docstring_says_and_waits_out_the_retry_after(project):
    process = project.start(python=[str(EXAMPLE / "main.py")])
    assert process.wait() == 0, process.log
    lines = re.findall(r"^/(\w+) event (\d): (\d+) at (\S+) s$", process.log, re.M)
    assert [" ".join(line[:3]) for line in lines] == [
        *("busy 1 200", "busy 2 429", "busy 2 200", "busy 3 200"),
        *("failing 1 500", "failing 1 200", "failing 2 200", "failing 3 200"),
        *("healthy 1 200", "healthy 2 200", "healthy 3 200"),
    ]
    assert round(float(lines[2][3]) - float(lines[1][3]), 1) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("as_date", [False, True])
def test_each_endpoint_gets_its_events_in_order_and_a_retry_after_holds_back_only_its_own(
    project, app, mock, as_date
):
    mock.retry_after = formatdate(time.time() + 3600, usegmt=True) if as_date else "3600"
    mock.answers = {"/busy": [200, 200, 429], "/failing": [200, 500, 200, 410], "/healthy": []}
    deliver = runpy.run_path(str(EXAMPLE / "tasks.py"))["deliver"]
    app.enqueue_many([deliver.bind(mock.url + path, {"n": n}) for n in range(20) for path in mock.answers])
    project.start("worker", str(EXAMPLE / "tasks.py"), "--processes", "2")

    def received(path):
        return [(request.event["n"], request.status) for request in mock.requests[path]]

    def accepted(start):
        return [(n, 200) for n in range(start, 20)]

    eventually(lambda: app.jobs.count(state="completed") == 2 + 19 + 20)
    assert received("/healthy") == accepted(0)
    assert received("/failing") == [(0, 200), (1, 500), (1, 200), (2, 410), *accepted(3)]
    # The pause is on the endpoint, so the next event waits even if the refused one leaves the line.
    [refused] = eventually(lambda: app.jobs.list(state="scheduled"))
    app.jobs.cancel(ids=[refused.id])
    [waiting, *_] = eventually(lambda: [job for job in app.jobs.list(state="blocked") if job.blocked_until])
    assert waiting.blocked_on == f"limit:endpoint:{mock.url}/busy"
    assert received("/busy") == [(0, 200), (1, 200), (2, 429)]
    advance_clock(app, 3600)
    eventually(lambda: app.jobs.count(state="completed") == 19 + 19 + 20)
    assert received("/busy")[3:] == accepted(3)
