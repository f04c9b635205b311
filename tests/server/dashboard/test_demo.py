"""`oarlock demo --serve`."""

import re

import pytest

from tests.server.dashboard.support import Client, words
from tests.support.helpers import eventually


@pytest.mark.slow
def test_the_demo_serves_a_live_workload_and_leaves_nothing(make_project, sqlite_url, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    demo = make_project(sqlite_url).start("demo", "--serve", "--port", 0, env={"TMPDIR": str(scratch)})
    demo.await_log("Ctrl-C")
    client = Client(re.search(r"http://127\.0\.0\.1:\d+/ui", demo.log)[0])
    eventually(lambda: client.job_ids(state="completed"), timeout=90)
    assert "“exports” has 12 unfinished jobs and no live worker" in words(client.get("/"))
    demo.popen.terminate()
    assert demo.wait() == 0
    assert "Traceback" not in demo.log
    assert list(scratch.iterdir()) == []
