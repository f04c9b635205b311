"""What Oarlock asks of a PostgreSQL server that others share."""

import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from oarlock import App, Workflow
from tests.support.cluster import Cluster
from tests.support.helpers import eventually


@pytest.mark.unpooled
def test_a_burst_of_commits_sends_few_notifications(postgres_url):
    """Each NOTIFY holds a server-wide lock through its commit, so their number is what must stay low."""
    app = App(postgres_url)
    app.migrate()
    with (
        psycopg.connect(postgres_url, autocommit=True) as listener,
        psycopg.connect(postgres_url) as producer,
    ):
        listener.execute("listen oarlock")
        producer.autocommit = True
        began = time.monotonic()
        producer.execute(
            "do $$ begin for n in 1..3000 loop perform oarlock.ring('work'); commit; end loop; end $$"
        )
        elapsed = time.monotonic() - began
        listener.execute("select 1")  # after which it has been sent all there is
        assert 1 <= len(list(listener.notifies(timeout=0.5))) <= 1 + elapsed / 0.002

        time.sleep(0.01)
        App(postgres_url, notify=False).enqueue("task")
        assert list(listener.notifies(timeout=0.2)) == []
        app.enqueue("task")
        assert [each.payload for each in listener.notifies(timeout=20, stop_after=1)] == ["work"]
    app.close()


@pytest.mark.slow
def test_overlapping_transactions_use_no_multixacts_for_their_jobs(make_project):
    def multixacts(connection):
        connection.execute("checkpoint")
        return int(
            connection.execute("select next_multixact_id::text from pg_control_checkpoint()").fetchone()[0]
        )

    with (
        Cluster({"max_connections": 100}) as cluster,
        psycopg.connect(cluster.url(), autocommit=True) as admin,
    ):
        project = make_project(cluster.url())
        project.write("""
            @app.task(name="task")
            async def task(item=None): pass

            @app.task(name="gathers")
            def gathers():
                oarlock.current().wait_for("finish")
        """)
        project.worker("--processes", 2, "--lease", 600)
        before, began = multixacts(admin), time.monotonic()
        # One parent, for whose steps the workers and for whose signals the producers all write at once.
        flow = Workflow("shared")
        flow.map("each", project.app.bind("task"), over=list(range(500)))
        flow.add("gathers", project.app.bind("gathers"))
        shared = project.app.start(flow)
        [listening] = project.app.jobs.list(task="gathers")

        def produce(number):
            with psycopg.connect(cluster.url()) as connection:
                for batch in range(4):
                    calls = [
                        project.app.bind("task", key=f"{number} {batch} {n}" if n % 2 else None)
                        for n in range(10)
                    ]
                    project.app.enqueue_many(calls, tx=connection)
                    project.app.signal(listening.id, "news", batch, tx=connection)
                    time.sleep(0.02)
                    connection.commit()

        with ThreadPoolExecutor(64) as pool:
            list(pool.map(produce, range(64)))
        project.app.signal(listening.id, "finish")
        assert len(shared.result(90)["each"]["results"]) == 500
        eventually(lambda: project.app.jobs.count(task="task", state="completed") == 2560 + 500, timeout=90)
        # A claim may meet its lease's renewal, which happens once a second whatever the number of jobs.
        assert multixacts(admin) - before <= 4 * (time.monotonic() - began + 1)
        project.close()
