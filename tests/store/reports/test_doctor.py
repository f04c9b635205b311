import json
from contextlib import ExitStack

import psycopg
import pytest

from tests.support.cluster import Cluster
from tests.support.helpers import eventually

TASKS = """
    @app.task(name="known")
    def known(): pass
"""


def problems(project, *options):
    done = project.cli("doctor", "--json", *options, check=False)
    found = [finding for finding in json.loads(done.stdout) if not finding["ok"]]
    assert done.returncode == bool(found)
    assert all(finding["remedy"] for finding in found)
    return {
        check: " | ".join(f["message"] for f in found if f["check"] == check)
        for check in {f["check"] for f in found}
    }


@pytest.fixture
def cluster():
    with Cluster({"max_connections": 23, "max_prepared_transactions": 1}) as cluster:
        yield cluster


@pytest.mark.slow
def test_it_names_queues_and_tasks_that_no_worker_serves(project):
    project.write(TASKS)
    project.app.enqueue("known", queue="idle")
    project.app.enqueue("unknown")
    project.worker("--queues", "default")
    assert problems(project)["workers"] == (
        "no live worker of queue 'default' knows 'unknown' | "
        "queue 'idle' has 1 unfinished jobs and no live worker"
    )


def test_it_creates_no_schema(project):
    done = project.cli("doctor", check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "oarlock migrate" in done.stderr


def test_a_healthy_file_passes(sqlite_url, make_project):
    project = make_project(sqlite_url)
    project.app.migrate()
    assert "PROBLEM" not in project.cli("doctor").stdout


@pytest.mark.slow
def test_a_healthy_server_passes_and_each_ailment_is_named(cluster, make_project):
    project = make_project(cluster.url())
    project.write(TASKS)
    worker = project.worker()
    eventually(lambda: problems(project) == {})
    worker.close()

    with ExitStack() as stack:
        admin = stack.enter_context(psycopg.connect(cluster.url(), autocommit=True))
        old = stack.enter_context(psycopg.connect(cluster.url(), application_name="nightly report"))
        old.execute("set transaction isolation level repeatable read")
        old.execute("select 1")
        admin.execute("begin; create table forgotten (); prepare transaction 'two-phase'")
        admin.execute("alter table oarlock.hint set (autovacuum_enabled = false)")
        admin.execute("alter system set autovacuum = off")
        admin.execute("alter system set synchronous_commit = off")
        admin.execute("select pg_reload_conf()")
        with psycopg.connect(cluster.url()) as churn:
            churn.execute("insert into oarlock.job_progress select n, '' from generate_series(1, 110000) n")
            churn.execute("delete from oarlock.job_progress")
        admin.execute("update oarlock.lease set period = 3600")  # a worker that is alive and does not listen
        for _ in range(15):
            stack.enter_context(psycopg.connect(cluster.url()))
        found = eventually(
            lambda: (found := problems(project, "--old-after", 0)).get("dead tuples") and found
        )

        assert f"session {old.info.backend_pid} (nightly report)" in found["vacuum horizon"]
        assert "'two-phase' has been prepared" in found["vacuum horizon"]
        assert "oarlock.job_progress has 110,000 dead rows" in found["dead tuples"]
        assert found["autovacuum"] == "autovacuum is off on the server | it is off for oarlock.hint"
        assert found["wake-ups"].startswith("0 sessions listen, for 1 workers")
        assert found["connections"].endswith("of 20 are in use")
        assert found["durability"].startswith("synchronous_commit is off")
