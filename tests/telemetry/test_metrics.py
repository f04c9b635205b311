import os
import signal
import time

import httpx
import psycopg
import pytest

import oarlock
from oarlock import App, Retry, Workflow
from oarlock.model.claims import Claim, Outcome
from oarlock.server import Server
from oarlock.store.jobs.outcomes import Verdict
from oarlock.store.reports import rollups, tenant_totals
from oarlock.telemetry.meter import Meter
from tests.server.api.support import ADMIN_TOKEN, WORKER_TOKEN
from tests.support.cluster import free_port
from tests.support.helpers import advance_clock, drain, eventually
from tests.telemetry.support import outcomes, parse, scrape


def test_every_way_of_ending_is_counted_once(app):
    @app.task(name="fine", tenant="acme")
    def fine():
        time.sleep(0.011)

    @app.task(name="flaky", queue="flaky", retry=Retry(attempts=3, delay=0))
    def flaky():
        raise ValueError

    fine.enqueue()
    fine.using(retention=0).enqueue()
    fine.using(group="g", key="k").enqueue()
    fine.using(queue="late", expires=5).enqueue()
    fine.using(queue="unwanted").enqueue().cancel()
    flaky.enqueue()
    flow = Workflow("flow")
    flow.add("only", fine.using(queue="steps").bind())
    app.start(flow)
    advance_clock(app, 100)
    drain(app)
    app._database.run(rollups.save({}, {}))  # the workflow may have ended after the worker's last save

    assert outcomes(app, "acme") == {
        "default": {"completed": 3},
        "late": {"failed": 1},
        "unwanted": {"cancelled": 1},
        "steps": {"completed": 1},
    }
    assert outcomes(app)["flaky"] == {"failed": 1, "retried": 2}
    assert outcomes(app)["oarlock.workflows"] == {"completed": 1}
    metrics = scrape(app)
    assert metrics["oarlock_job_outcomes_total", "default", "completed"] == 3
    assert metrics["oarlock_job_duration_seconds_count", "flaky"] == 3
    assert metrics["oarlock_job_duration_seconds_count", "late"] == 0
    assert metrics["oarlock_job_duration_seconds_bucket", "default", "0.01"] == 0
    assert metrics["oarlock_job_duration_seconds_sum", "default"] >= 0.033
    delays = [metrics["oarlock_job_start_delay_seconds_bucket", "default", le] for le in ("60.0", "300.0")]
    assert delays == [0, 3]
    assert (metrics["oarlock_jobs", "flaky", "failed"], metrics["oarlock_jobs", "default", "ready"]) == (1, 0)


def test_a_job_that_completes_in_its_own_transaction_is_counted_once(postgres_url):
    app = App(postgres_url)

    @app.task(name="own")
    def own():
        with psycopg.connect(postgres_url) as connection:
            oarlock.current().complete(tx=connection)

    own.enqueue()
    drain(app)
    assert outcomes(app) == {"default": {"completed": 1}}
    app.close()


def test_counts_outlast_a_failed_save(postgres_url):
    app = App(postgres_url)
    app.migrate()
    meter = Meter(app._database)
    meter.count([Outcome(Claim(1, 1, 1, 0, 0.0, 0, queue="q"), "completed")], [Verdict("completed")])
    meter.stop()
    with psycopg.connect(postgres_url) as blocker:
        blocker.execute("lock oarlock.total")
        meter.run()
    assert outcomes(app) == {}
    meter.run()
    assert outcomes(app) == {"q": {"completed": 1}}
    app.close()


@pytest.mark.slow
def test_labels_are_bounded_and_names_stay_text(app):
    odd = 'a "queue" \\ {é}'
    app.enqueue_many([app.bind("task", queue=odd)] * 2)
    app.enqueue_many([app.bind("task", queue=f"q{n}") for n in range(rollups.MAX_TOTALLED_QUEUES + 9)])
    metrics = scrape(app)
    ready = {key[1]: value for key, value in metrics.items() if key[::2] == ("oarlock_jobs", "ready")}
    assert (len(ready), ready[odd], ready["(other)"]) == (rollups.MAX_TOTALLED_QUEUES + 1, 2, 10)
    assert len({key[1] for key in metrics if len(key) > 1}) == len(ready)


def test_the_vacuum_horizon_shows_an_old_transaction(postgres_url):
    app = App(postgres_url)
    app.migrate()
    with psycopg.connect(postgres_url) as old:
        old.execute("set transaction isolation level repeatable read")
        old.execute("select pg_sleep(0.2)")
        for _ in range(5):
            app.enqueue("task")
        metrics = scrape(app)
    assert metrics["oarlock_vacuum_horizon_age_seconds",] >= 0.2
    assert metrics["oarlock_vacuum_horizon_age_transactions",] >= 5
    app.close()


def test_an_outage_is_a_figure():
    assert scrape(App(f"postgresql://127.0.0.1:{free_port()}/none")) == {("oarlock_database_up",): 0}


@pytest.mark.slow
def test_the_health_port_reports_all_processes_across_a_death(postgres_url, make_project):
    project, port = make_project(postgres_url), free_port()
    project.write("""
        gate("import")

        @app.on_startup
        def start():
            gate("startup")

        @app.on("retrying")
        def retrying(event):
            note("retrying", error=event.error.type)

        @app.task(name="work")
        def work(wait=None):
            note("work")
            if wait:
                gate(wait)
    """)
    options = ("--processes", 2, "--concurrency", 1, "--health-host", "127.0.0.1", "--health-port", port)
    worker = project.worker(*options, ready=False)
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30)

    def statuses():
        try:
            return [http.head(path).status_code for path in ("/health", "/ready", "/metrics")]
        except httpx.ConnectError:
            return None

    def metric(*key):
        return parse(http.get("/metrics").text).get(key)

    assert eventually(statuses) == [200, 503, 503]
    project.open_gate("import")
    eventually(lambda: statuses() == [200, 503, 200])
    project.open_gate("startup")
    worker.await_log("is ready", 2)
    eventually(lambda: statuses() == [200, 200, 200])
    assert metric("oarlock_workers") == 2

    for _ in range(2):
        project.app.enqueue("work", {"wait": "both"})
    assert len({note["pid"] for note in project.await_notes("work", 2)}) == 2
    project.open_gate("both")
    eventually(lambda: metric("oarlock_job_outcomes_total", "default", "completed") == 2)

    project.app.enqueue("work", {"wait": "again"})
    os.kill(project.await_notes("work", 3)[-1]["pid"], signal.SIGKILL)
    [event] = project.await_notes("retrying")
    assert (event["error"], event["pid"] != worker.pid) == ("ProcessDied", True)
    project.open_gate("again")
    eventually(lambda: metric("oarlock_job_outcomes_total", "default", "completed") == 3)
    assert metric("oarlock_job_outcomes_total", "default", "retried") == 1
    assert {http.get("/ready").status_code for _ in range(50)} == {200}


@pytest.mark.slow
async def test_the_server_counts_http_workers_and_shows_only_the_admin(app, monkeypatch):
    seen = []
    app.on("completed", "failed")(lambda event: seen.append((event.kind, event.task, event.tenant)))
    server = Server(app, api_keys=["key:acme"], worker_token=WORKER_TOKEN, admin_token=ADMIN_TOKEN)
    http = httpx.AsyncClient(transport=httpx.ASGITransport(server), base_url="http://localhost")

    async def call(token, path, **body):
        headers = {"Authorization": f"Bearer {token}"}
        return await http.request("POST" if body else "GET", path, headers=headers, json=body or None)

    async with server:
        for retention in (0, 60, 60):
            await app.aenqueue("remote", queue="q", tenant="acme", retention=retention)
        leased = (await call(WORKER_TOKEN, "/api/v1/queues/q/lease", max_jobs=3, wait_secs=30)).json()["jobs"]
        for each, action in zip(leased, ("complete", "complete", "fail"), strict=True):
            body = {"lease_token": each["lease_token"], "error": "no", "retryable": False}
            for _ in range(2):  # a repeated report counts once
                await call(WORKER_TOKEN, f"/api/v1/jobs/{each['job']['id']}/{action}", **body)
    assert outcomes(app, "acme") == {"q": {"completed": 2, "failed": 1}}
    eventually(lambda: len(seen) == 3)
    assert seen == [("completed", "remote", "acme")] * 2 + [("failed", "remote", "acme")]

    refusals = [(await call(token, "/metrics")).status_code for token in ("wrong", "key", WORKER_TOKEN)]
    assert refusals == [401, 403, 403]
    response = await call(ADMIN_TOKEN, "/metrics")
    assert response.headers["content-type"] == "text/plain; version=0.0.4; charset=utf-8"
    assert parse(response.text)["oarlock_job_duration_seconds_count", "q"] == 3

    await app.aenqueue("remote", queue="waiting", tenant="acme")
    await app.queues.apause("private")
    exact = (await call("key", "/api/v1/stats")).json()
    monkeypatch.setattr(tenant_totals, "EXACT_UP_TO", 1)
    estimate = (await call("key", "/api/v1/stats")).json()
    assert (exact["jobs_created"], exact["jobs_completed"], exact["jobs_failed"]) == (3, 1, 1)
    assert estimate == exact | {"jobs_created": 4, "jobs_completed": 2}  # with the job that kept no record
    assert [q["queue"] for q in (await call("key", "/api/v1/queues")).json()["queues"]] == ["q", "waiting"]
