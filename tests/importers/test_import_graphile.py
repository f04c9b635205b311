import signal
import subprocess
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest

from oarlock import App, ConfigurationError, Limit
from tests.importers.support import (
    await_a_blocked_session,
    contents,
    execute,
    invoke,
    node_command,
    node_options,
    report,
)
from tests.support.helpers import drain, eventually

pytestmark = pytest.mark.tools

COUNTS = {"waiting jobs": 6, "failed jobs": 1}
WORK = """
import { run } from "graphile-worker";

const crontab = "0 * * * * hourly ?fill=1d\\n0 0 1 1 * yearly";
await run({ crontab, taskList: { hourly() {}, yearly() {} } });
"""


def importing(source, target, *flags):
    return ["import", "graphile", "--from", source, "--database", target, *flags]


def add_many(url, count, payload="json_build_object('n', n)"):
    execute(
        url,
        f"""select count(*) from graphile_worker.add_jobs(array(
            select ('many', {payload}, null, null, null, 'k' || n, null, null)::graphile_worker.job_spec
            from generate_series(1, {count}) n))""",
    )


def test_jobs_arrive_as_they_were_and_run(filled_by_graphile, app, url):
    source = filled_by_graphile
    before = contents(source, "graphile_worker")
    assert report(*importing(source, url))["counts"] == COUNTS

    retrying = app.jobs.find("retrying").info()
    assert (retrying.state, retrying.attempts, retrying.retry.attempts) == ("scheduled", 1, 3)
    assert [retrying.last_error, retrying.errors[0].message] == ["the bank said no"] * 2
    assert [(retrying.created_at,)] == execute(
        source, "select created_at from graphile_worker.jobs where id = 1"
    )
    [failed] = app.jobs.list(state="failed")
    assert (failed.key, failed.args, failed.attempts, failed.reason) == ("hopeless", {"n": 2}, 1, "exhausted")
    parked, later = app.jobs.list(task="later")
    assert (parked.state, parked.run_at.year) == ("scheduled", 9998)
    assert (later.queue, later.priority, later.labels) == ("billing", 5, ["eu", "gpu"])
    assert later.limits == [Limit("queue:billing", concurrency=1)]
    assert later.run_at == datetime(2090, 1, 2, 3, 4, 5, 678000, UTC)
    assert not app.enqueue("flaky", key="retrying").created

    app.task(name="echo")(lambda **payload: payload)
    app.task(name="items")(lambda payload: payload)
    app.task(name="flaky")(lambda n: n)
    app.jobs.retry(ids=[failed.id])
    drain(app)
    assert [job.result for job in app.jobs.list(state="completed")] == [
        "text",
        [1, 2, {"n": 3}],
        {"user-id": 7, "class": "a", "": None, "self": "é\0"},
        2,
    ]
    app.jobs.delete(state="completed")
    assert report(*importing(source, url))["counts"] == {"already imported": 7}
    assert app.jobs.count() == 3
    assert contents(source, "graphile_worker") == before


def test_a_dry_run_counts_and_creates_nothing(filled_by_graphile, url):
    result = invoke(*importing(filled_by_graphile, url, "--dry-run"))
    assert "7 of 7 jobs" in result.stderr
    assert "nothing was written" in result.stdout
    assert report(*importing(filled_by_graphile, url, "--dry-run"))["counts"] == COUNTS
    assert (
        not Path(url.removeprefix("sqlite:///")).exists() if "sqlite" in url else not contents(url, "oarlock")
    )


def test_a_repeat_brings_what_changed_and_loses_nothing_to_a_key(graphile_url, app, url):
    app.enqueue("mine", key="retrying")
    assert report(*importing(graphile_url, url))["counts"] == COUNTS | {"brought without their key": 1}
    execute(
        graphile_url,
        """select graphile_worker.add_job('items', '[4]', job_key => 'list'), graphile_worker.add_job('new'),
            graphile_worker.add_job(E'bad\\nname')""",
    )
    counts = {"already imported": 6, "waiting jobs": 2, "changed since the last import": 1, "left behind": 1}
    assert report(*importing(graphile_url, url, "--dry-run"), status=1)["counts"] == counts
    again = report(*importing(graphile_url, url), status=1)
    assert again["counts"] == counts
    assert "control characters" in again["left_behind"][0]
    assert [(job.state, job.args["payload"]) for job in app.jobs.list(key="list")] == [
        ("ready", [1, 2, {"n": 3}, 4]),
        ("cancelled", [1, 2, {"n": 3}]),
    ]
    assert (app.jobs.find("retrying").info().task, app.jobs.count(task="flaky")) == ("mine", 2)


def test_a_repeat_keeps_a_job_that_was_replaced_here_too(graphile_url, app, url):
    report(*importing(graphile_url, url))
    execute(graphile_url, "select graphile_worker.add_job('items', '[4]', job_key => 'list')")
    app.enqueue("items", {"payload": [5]}, key="list", on_conflict="replace")
    assert report(*importing(graphile_url, url))["counts"]["brought without their key"] == 1
    waiting = [job.args["payload"] for job in app.jobs.list(task="items", state="ready")]
    assert waiting == [[1, 2, {"n": 3}, 4], "text", [5]]


def test_a_repeat_waits_for_an_old_form_that_is_locked(graphile_url):
    url = graphile_url
    report(*importing(url, url))
    execute(url, "select graphile_worker.add_job('items', '[4]', job_key => 'list')")
    with ThreadPoolExecutor() as pool, psycopg.connect(url) as obstacle:
        obstacle.execute("select from oarlock.job where key = 'list' for update")
        repeating = pool.submit(report, *importing(url, url))
        await_a_blocked_session(url)
    assert "brought without their key" not in repeating.result()["counts"]
    states = execute(url, "select state from oarlock.jobs where key = 'list' order by id")
    assert states == [("cancelled",), ("ready",)]


def test_a_repeat_does_not_deadlock_with_a_producer(graphile_url):
    url = graphile_url
    report(*importing(url, url))
    execute(url, "select graphile_worker.add_job('items', '[4]', job_key => 'list')")
    with ThreadPoolExecutor() as pool, psycopg.connect(url) as producer:
        producer.execute("select oarlock.enqueue('items', key => 'list')")  # takes the key, but not its job
        repeating = pool.submit(report, *importing(url, url))
        await_a_blocked_session(url)
        producer.execute("select from oarlock.job where key = 'list' for update nowait")
    assert repeating.result()["counts"]["changed since the last import"] == 1


def test_a_live_worker_is_refused_and_its_crontab_carries_on(graphile_url, sqlite_url, tmp_path):
    arguments = importing(graphile_url, sqlite_url)
    known = "select identifier from graphile_worker._private_known_crontabs"
    worker = subprocess.Popen(node_command(WORK), **node_options(graphile_url), stdout=subprocess.DEVNULL)
    try:
        eventually(lambda: len(execute(graphile_url, known)) == 2)
        eventually(lambda: "live workers" in str(report(*arguments, "--dry-run")["notes"]))
        with pytest.raises(ConfigurationError, match="listening pools: 1"):
            invoke(*arguments)
    finally:
        worker.kill()
        worker.wait()
    execute(
        graphile_url,
        """update graphile_worker._private_known_crontabs set last_execution = now() - interval '3 hours';
        update graphile_worker._private_jobs set locked_at = now(), attempts = 3 where key = 'retrying'""",
    )
    with pytest.raises(ConfigurationError, match="locked jobs: 1"):
        invoke(*arguments)

    (tmp_path / "crontab").write_text("0 * * * * hourly ?fill=1d\n")
    done = report(*arguments, "--force", "--crontab", tmp_path / "crontab")
    assert (done["counts"]["schedules"], done["notes"][-1][-7:]) == (1, "yearly.")
    with closing(App(sqlite_url)) as app:
        assert app.jobs.find("retrying").info().attempts == 2
        app.task(name="hourly")(lambda _cron: _cron["ts"])
        drain(app)
        hours = [
            datetime.fromisoformat(job.result)
            for job in app.jobs.list(task="hourly")
            if job.meta.get("schedule")
        ]
        assert len(hours) in (3, 4)  # an hour may have turned meanwhile
        assert hours == [hours[0] - timedelta(hours=n) for n in range(len(hours))]


def test_an_import_that_is_killed_can_be_repeated(graphile_url, postgres_url, make_project):
    add_many(graphile_url, 800)
    project, arguments = make_project(postgres_url), importing(graphile_url, postgres_url)
    with psycopg.connect(postgres_url) as rival:
        project.app.enqueue("rival", key="k700", tx=rival)  # stops it in the middle of its second batch
        process = project.start(*arguments)
        await_a_blocked_session(postgres_url)
        process.signal(signal.SIGKILL)
        process.wait()
        rival.rollback()
    assert project.app.jobs.count() == 500
    assert report(*arguments)["counts"] == {"already imported": 500, "waiting jobs": 307}
    numbers = execute(postgres_url, "select args ->> 'n' from oarlock.jobs where task = 'many'")
    assert sorted(int(n) for (n,) in numbers) == list(range(1, 801))


def test_memory_does_not_grow_with_the_backlog(graphile_url, sqlite_url, monkeypatch):
    monkeypatch.setattr("oarlock.importers.importer.BATCH_BYTES", 500_000)
    add_many(graphile_url, 1000, "json_build_object('text', repeat('x', 20000))")
    report(*importing(graphile_url, sqlite_url, "--from-schema", "theirs"))  # loads the modules
    tracemalloc.start()
    try:
        assert report(*importing(graphile_url, sqlite_url))["counts"]["waiting jobs"] == 1006
        assert tracemalloc.get_traced_memory()[1] < 1000 * 20_000 / 2
    finally:
        tracemalloc.stop()


def test_a_source_that_cannot_be_read_whole_is_refused(graphile_url, sqlite_url):
    role = urlsplit(graphile_url).path[1:]
    execute(graphile_url, f"create role {role} login in role pg_read_all_data")
    try:
        with pytest.raises(ConfigurationError, match="row-level security"):
            invoke(*importing(f"{graphile_url}?options=-crole%3D{role}", sqlite_url))
    finally:
        execute(graphile_url, f"drop role {role}")
    with pytest.raises(ConfigurationError, match="no tables of graphile-worker"):
        invoke(*importing(graphile_url, sqlite_url, "--from-schema", "other"))
    with pytest.raises(ConfigurationError, match="oarlock move"):
        invoke(*importing(sqlite_url, graphile_url))
