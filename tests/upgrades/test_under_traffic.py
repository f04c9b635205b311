"""Upgrading while the released version's producers and workers are running."""

import io
import socket
import subprocess
import tarfile
from collections import Counter
from pathlib import Path

import pytest

from oarlock import SchemaError
from tests.support.cluster import free_port
from tests.support.helpers import eventually, sql

RELEASE = "fb2d061"
TASKS = """
    @app.task(name="work")
    async def work(n: int, limit: str = ""):
        note("start", n=n, limit=limit)
        await asyncio.sleep(0.02)
        note("end", n=n, limit=limit)
"""
PRODUCER = """
    import itertools, sqlite3, sys
    import httpx, psycopg
    from tasks import app, work

    def by_http(n):
        job = {"task_name": "work", "payload": {"n": n}, "config": {"key": f"k{n}", "group": "http"}}
        headers = {"Authorization": "Bearer dev"}
        httpx.post(sys.argv[1], json=job, headers=headers, timeout=30).raise_for_status()

    if (url := os.environ["OARLOCK_DATABASE_URL"]).startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), timeout=30, isolation_level=None)
        IN_SQL = "insert into oarlock_enqueue (task, args, key) values ('work', ?, ?)"
    else:
        connection = psycopg.connect(url, autocommit=True)
        IN_SQL = "select oarlock.enqueue('work', %s::json, key => %s)"

    KINDS = [
        lambda n: work.bind(n),
        lambda n: work.using(key=f"k{n}", group=f"g{n % 5}", labels=["x"]).bind(n),
        lambda n: work.using(limits=[Limit("two", concurrency=2)], group=f"g{n % 5}").bind(n, "two"),
        lambda n: work.using(limits=[Limit("line", ordered=True)], delay=0.1).bind(n, "line"),
        lambda n: work.using(limits=[Limit("rate", rate=1000)], idempotency_key=str(n)).bind(n),
    ]
    for first in itertools.count(0, 2 * len(KINDS) + 2):
        if (HERE / "stop.gate").exists():
            break
        calls = [kind(first + k) for k, kind in enumerate(KINDS * 2)]
        app.enqueue_many(calls[:5])
        for call in calls[5:]:
            app.enqueue_many([call])
        n = first + len(calls)
        by_http(n)
        connection.execute(IN_SQL, [json.dumps({"n": n + 1}), f"k{n + 1}"]).fetchall()
        note("sent", count=n + 2)
        time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The environment in which Python imports the released Oarlock."""
    archive = subprocess.run(
        ["git", "archive", RELEASE, "src"], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this checkout does not have the commit {RELEASE}")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": str(folder / "src")}


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def most_at_once(notes, limit):
    running = most = 0
    for note in notes:
        if note.get("limit") == limit:
            running += 1 if note["event"] == "start" else -1
            most = max(most, running)
    return most


@pytest.mark.slow
@pytest.mark.tools
def test_released_producers_carry_on_and_released_workers_stop(project, released):
    project.write(TASKS)
    project.write(PRODUCER, module="producer")
    old = project.worker(env=released)
    port = free_port()
    project.start("serve", "--dev", "--port", port, env=released)
    eventually(lambda: is_listening(port))
    producer = project.start(python=["producer.py", f"http://127.0.0.1:{port}/api/v1/jobs"], env=released)
    project.await_notes("end", 60)

    project.worker()
    assert sql(project.app, "select max(version) from {migration}") == [(2,)]
    old.await_log("older than the database's schema")
    project.await_notes("sent", len(project.notes("sent")) + 10)
    project.open_gate("stop")
    assert producer.wait() == 0, producer.log
    sent = project.notes("sent")[-1]["count"]
    eventually(lambda: project.app.jobs.count(state="completed") == sent, timeout=60)

    notes = project.notes()
    assert Counter(note["n"] for note in notes if note["event"] == "end") == Counter(range(sent))
    assert (most_at_once(notes, "two"), most_at_once(notes, "line")) in [(1, 1), (2, 1)]
    in_line = [note["n"] for note in notes if note["event"] == "start" and note["limit"] == "line"]
    assert in_line == sorted(in_line)
    eventually(lambda: not any(limit.running for limit in project.app.limits.list()))


def declare_too_old(app):
    sql(app, "insert into {migration} (version, oldest_reader) values (99, 99)")


@pytest.mark.slow
def test_a_running_worker_notices_that_it_is_too_old(project):
    project.write(TASKS)
    worker = project.worker()
    declare_too_old(project.app)
    assert worker.wait() != 0
    assert "upgrade Oarlock" in worker.log


def test_a_running_producer_notices_that_it_is_too_old(app, monkeypatch):
    monkeypatch.setattr("oarlock.store.database.database.SCHEMA_RECHECK_INTERVAL", 0)
    app.enqueue("task")
    declare_too_old(app)
    for _ in range(2):
        with pytest.raises(SchemaError, match="upgrade Oarlock"):
            app.enqueue("task")
