"""Signals, and tasks that raise what is not an Exception."""

import signal

import pytest

from oarlock import Limit, Retry
from tests.support.helpers import eventually

TASKS = """
@app.task(name="on_loop")
async def on_loop(until: str):
    note("start")
    await agate(until)

@app.task(name="on_thread")
def on_thread(until: str):
    note("start")
    gate(until)

@app.task(name="in_process", executor="process")
def in_process(until: str):
    note("start")
    gate(until)

@app.on_shutdown
def goodbye():
    note("shutdown")
"""
KINDS = ["on_loop", "on_thread", "in_process"]


def test_sigterm_stops_claims_and_lets_running_jobs_finish(project):
    project.write(TASKS)
    worker = project.worker("--concurrency", 3, "--grace", 60)
    running = [project.app.enqueue(kind, {"until": "finish"}) for kind in KINDS]
    project.await_notes("start", 3)
    waiting = project.app.enqueue("on_loop", {"until": "finish"})
    worker.signal_group(signal.SIGTERM)  # as systemd and Ctrl-C do
    worker.await_log("Stopping")
    project.open_gate("finish")
    assert worker.wait() == 0
    assert [job.info().state for job in running] == ["completed"] * 3
    assert (waiting.info().state, project.app.workers.list()) == ("ready", [])
    assert len(project.notes("shutdown")) == 2


@pytest.mark.parametrize(("grace", "signals"), [(0.2, [signal.SIGTERM]), (600, [signal.SIGINT] * 2)])
@pytest.mark.slow
def test_jobs_that_outlast_the_grace_keep_their_attempts_and_free_their_limits(project, grace, signals):
    project.write(TASKS)
    app = project.app
    worker = project.worker("--grace", grace)
    jobs = [
        app.enqueue(kind, {"until": "finish"}, retry=Retry(attempts=1), limits=[Limit(kind, concurrency=1)])
        for kind in KINDS
    ]
    project.await_notes("start", 3)
    for number in signals:
        worker.signal(number)
        worker.await_log("Stopping")
    assert worker.wait(30) == 0
    for info in (job.info() for job in jobs):
        assert (info.state, info.attempts, info.crashes, info.errors) == ("ready", 0, 0, [])
    project.open_gate("finish")
    assert project.worker("--drain", ready=False).wait() == 0
    assert app.jobs.count(state="completed") == 3


@pytest.mark.slow
def test_a_blocked_loop_cannot_keep_the_worker_from_exiting(sqlite_url, make_project):
    project = make_project(sqlite_url)
    project.write("""
        @app.task(name="blocker")
        async def blocker():
            note("start")
            time.sleep(600)
    """)
    worker = project.worker("--grace", 0)
    job = project.app.enqueue("blocker")
    project.await_notes("start")
    worker.signal(signal.SIGTERM)
    assert worker.wait(30) == 0
    assert (job.info().state, job.info().attempts, job.info().crashes) == ("ready", 0, 0)


@pytest.mark.slow
def test_a_base_exception_fails_only_its_own_attempt(project):
    project.write("""
        ERRORS = {kind.__name__: kind for kind in
                  (asyncio.CancelledError, SystemExit, KeyboardInterrupt, GeneratorExit, StopIteration)}

        @app.task(name="on_thread")
        def on_thread(error: str):
            raise ERRORS[error]

        @app.task(name="on_loop")
        async def on_loop(error: str):
            raise ERRORS[error]

        @app.task(name="in_subtask")
        async def in_subtask(error: str):
            await asyncio.create_task(on_loop(error))

        @app.task(name="neighbour")
        async def neighbour():
            note("start")
            await agate("finish")
    """)
    app, worker = project.app, project.worker()
    neighbour = app.enqueue("neighbour")
    errors = ["CancelledError", "SystemExit", "KeyboardInterrupt", "GeneratorExit"]
    cases = [(task, error) for task in ("on_thread", "on_loop", "in_subtask") for error in errors]
    cases.append(("on_thread", "StopIteration"))
    jobs = [app.enqueue(task, {"error": error}, retry=Retry(attempts=2, delay=0)) for task, error in cases]
    eventually(lambda: app.jobs.count(state="failed") == len(jobs))
    assert [[error.type for error in job.info().errors] for job in jobs] == [[e, e] for _, e in cases]
    project.open_gate("finish")
    neighbour.result(30)
    assert (len(project.notes("start")), worker.log.count("is ready")) == (1, 1)


@pytest.mark.slow
def test_a_thread_that_ignores_its_timeout_is_ended_with_its_process(sqlite_url, make_project):
    project = make_project(sqlite_url)
    project.write(TASKS)
    app, worker = project.app, project.worker()
    neighbour = app.enqueue("on_loop", {"until": "finish"})
    stuck = app.enqueue("on_thread", {"until": "never"}, timeout=0.1, retry=Retry(attempts=1))
    worker.await_log("is ready", 2)
    assert stuck.info().state == "running"
    project.open_gate("finish")
    eventually(lambda: stuck.info().state == "failed")
    assert stuck.info().last_error.startswith("TimeoutError")
    assert (neighbour.info().state, len(project.notes("start"))) == ("completed", 2)


def test_a_process_that_a_task_forks_can_be_terminated(sqlite_url, make_project):
    project = make_project(sqlite_url)
    project.write("""
        import multiprocessing

        @app.task(name="forks")
        def forks():
            context = multiprocessing.get_context("fork")
            started = context.Event()
            process = context.Process(target=lambda: (started.set(), time.sleep(60)))
            process.start()
            started.wait()
            process.terminate()
            process.join(10)
            return process.exitcode
    """)
    project.worker()
    assert project.app.enqueue("forks").result(30) == -signal.SIGTERM
