"""Hooks, middleware, the process executor, logs, the health port and reloading."""

import asyncio
import contextvars
import json
import signal
import socket
import urllib.error
import urllib.request

import psutil
import pytest

import oarlock
from oarlock import ConfigurationError, JobCancelled, JobFailed, Retry
from tests.support.cluster import free_port
from tests.support.helpers import aeventually, drain, eventually

sqlite_only = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


@sqlite_only
def test_hooks_surround_the_jobs_and_share_resources_with_them(app):
    events, client = [], contextvars.ContextVar("client")

    @app.on_startup
    async def connect():
        client.set("connected")

    app.on_startup(lambda: events.append("started"))
    app.on_shutdown(lambda: events.append("last"))
    app.on_shutdown(lambda: 1 / 0)

    @app.task
    def on_thread():
        events.append(client.get())
        client.set("spoiled")

    @app.task
    async def on_loop():
        on_thread()

    app.enqueue_many([on_thread.bind(), on_thread.bind(), on_loop.bind(), on_loop.bind()])
    drain(app, concurrency=1)
    assert events == ["started", *["connected"] * 4, "last"]


@sqlite_only
async def test_a_failing_startup_hook_stops_the_worker_before_it_claims(app):
    job = app.task(name="t")(lambda: None).enqueue()
    app.on_startup(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        async with app.worker():
            pass
    assert (job.info().state, app.workers.list()) == ("ready", [])


@sqlite_only
@pytest.mark.parametrize("is_async", [False, True])
def test_middleware_wraps_each_attempt_outermost_first(app, is_async):
    events = []

    @app.middleware
    def outer(job):
        events.append(f"outer {job.attempt}")
        yield
        events.append("outer done")

    @app.middleware
    async def inner(job):
        try:
            yield
        except KeyError:
            events.append(f"inner saw {oarlock.current().task}")
            raise

    def work():
        return {2: "done"}[oarlock.current().attempt]

    async def awork():
        return work()

    job = app.task(name="t", retry=Retry(delay=0))(awork if is_async else work).enqueue()
    drain(app)
    assert (job.result(0), events) == ("done", ["outer 1", "inner saw t", "outer 2", "outer done"])
    with pytest.raises(ConfigurationError, match="generator"):
        app.middleware(lambda job: None)


async def test_cancelling_an_in_process_worker_hands_its_jobs_back(app):
    started = asyncio.Event()

    @app.task
    async def forever():
        started.set()
        await asyncio.Event().wait()

    job = await forever.aenqueue()
    running = asyncio.create_task(app.worker(grace=0).run())
    await started.wait()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert (job.info().state, job.info().attempts, app.workers.list()) == ("ready", 0, [])


@sqlite_only
async def test_a_task_that_cancels_itself_after_it_returns_harms_no_other(app):
    @app.task
    async def careless():
        asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)

    @app.task
    async def neighbour():
        await asyncio.sleep(0.01)

    await app.aenqueue_many([careless.bind(), neighbour.bind()] * 20)
    async with app.worker(concurrency=1):
        await aeventually(lambda: app.jobs.count(state="completed") == 40)


APART = """
resource = None

@app.on_startup
def prepare():
    global resource
    resource = os.getpid()

@app.task(name="where", executor="process")
def where(wait: bool = False):
    note("where")
    oarlock.current().progress("here")
    if wait:
        gate("together")
    return resource

@app.task(name="spin")
async def spin():
    note("spin")
    while True:
        pass
"""


@pytest.mark.slow
def test_a_process_runs_the_hooks_is_reused_and_can_be_killed_alone(project):
    project.write(APART)
    app, worker = project.app, project.worker()
    first = app.enqueue("where")
    assert first.result(30) == app.enqueue("where").result(30) != app.workers.list()[0].pid
    assert first.info().progress == "here"

    cancelled = app.enqueue("spin", executor="process")
    [spinning] = project.await_notes("spin")
    cancelled.cancel()
    with pytest.raises(JobCancelled):
        cancelled.result(30)
    assert not psutil.pid_exists(spinning["pid"])
    with pytest.raises(JobFailed, match="TimeoutError"):
        app.enqueue("spin", executor="process", timeout=0.5, retry=Retry(attempts=1)).result(30)
    assert worker.log.count("is ready") == 1


@pytest.mark.slow
@sqlite_only
def test_a_second_burst_reuses_the_processes_of_the_first(project):
    project.write(APART)
    project.worker("--concurrency", 4)
    first = project.app.enqueue_many([project.app.bind("where", {"wait": True})] * 4)
    project.await_notes("where", 4)
    project.open_gate("together")
    pids = {job.result(30) for job in first}
    second = project.app.enqueue_many([project.app.bind("where")] * 20)
    assert {job.result(30) for job in second} <= pids


CHATTY = r"""
import logging

@app.task(name="chatty", retry=Retry(attempts=2, delay=0))
def chatty():
    logging.getLogger("shop").warning("plain\nforged \0 \ud800 \x1b[2J")
    oarlock.current().logger.info("own")
    raise ValueError("no")
"""


@pytest.mark.slow
@sqlite_only
@pytest.mark.parametrize("executor", [None, "process"])
def test_each_json_log_line_about_a_job_names_it(project, executor):
    project.write(CHATTY)
    job = project.app.enqueue("chatty", executor=executor, retry=Retry(attempts=2, delay=0))
    log = project.cli("worker", "tasks", "--drain", "--log-format", "json").stderr
    lines = [line for line in map(json.loads, log.splitlines()) if "job_id" in line]
    assert {(line["job_id"], line["task"]) for line in lines} == {(job.id, "chatty")}
    assert sorted((line["attempt"], line["message"][:5]) for line in lines) == [
        *[(1, start) for start in ("Retry", "own", "plain")],
        *[(2, start) for start in ("Faile", "own", "plain")],
    ]
    assert "in chatty" in lines[-1]["traceback"]


@pytest.mark.slow
@sqlite_only
def test_text_logs_are_readable_and_cannot_be_forged(project):
    project.write(CHATTY + '\napp.task(name="prints")(lambda: print("printed"))')
    worker = project.worker(env={"PYTHONUNBUFFERED": ""})
    project.app.enqueue("chatty")
    project.app.enqueue("prints")
    worker.await_log(r"WARNING [chatty #1, attempt 1] plain\nforged \x00 \ud800 \x1b[2J")
    worker.await_log("    ValueError: no")
    worker.await_log("printed")


@pytest.mark.slow
@sqlite_only
def test_the_health_port_tells_living_from_ready(project):
    project.write("""
        app.on_startup(lambda: gate("start"))
        app.task(name="held")(lambda: (note("held"), gate("finish")))
    """)
    with socket.create_server(("127.0.0.1", port := free_port())):
        options = ["--health-host", "127.0.0.1", "--health-port", port]
        assert "cannot open the health port" in project.cli("worker", "tasks", *options, check=False).stderr

    def status(path):
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return direct.open(f"http://127.0.0.1:{port}{path}", timeout=10).status
        except urllib.error.URLError as error:
            return getattr(error, "code", None)

    worker = project.worker(*options, ready=False)
    eventually(lambda: status("/health") == 200)
    assert (status("/ready"), status("/other")) == (503, 404)
    project.open_gate("start")
    eventually(lambda: status("/ready") == 200)
    project.app.enqueue("held")
    project.await_notes("held")
    worker.signal(signal.SIGTERM)
    worker.await_log("Stopping")
    assert (status("/health"), status("/ready")) == (200, 503)


@pytest.mark.slow
@sqlite_only
def test_reload_runs_the_new_code_and_outlives_a_syntax_error(project):
    project.write('app.task(name="version")(lambda: 1)')
    worker = project.worker("--reload")
    assert project.app.enqueue("version").result(30) == 1
    project.write("def broken(")
    worker.await_log("SyntaxError")
    project.write('app.task(name="version")(lambda: 22)')
    assert project.app.enqueue("version").result(30) == 22
    worker.signal(signal.SIGTERM)
    assert (worker.wait(), project.app.workers.list()) == (0, [])
