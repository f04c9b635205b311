"""Tasks that leak, hang or start other programs, and how the worker's processes end."""

import signal
from collections import Counter

import pytest

from oarlock import Job, Retry
from tests.support.helpers import eventually, is_gone

HANGING = """
import subprocess
SHELL = "sleep 1000 & echo $! > {}.pid; wait"

def hang_here(name):
    try:
        subprocess.run(SHELL.format(name), shell=True)
    finally:
        note("finally")

@app.task(name="thread")
def thread(): hang_here("thread")

@app.task(name="process", executor="process")
def process(): hang_here("process")

@app.task(name="loop")
async def loop():
    try:
        await (await asyncio.create_subprocess_shell(SHELL.format("loop"))).wait()
    finally:
        note("finally")
"""
KINDS = ("thread", "process", "loop")


@pytest.fixture
def project(make_project, sqlite_url):
    return make_project(sqlite_url)


def sleepers(project):
    files = [project.folder / f"{kind}.pid" for kind in KINDS]
    eventually(lambda: all(file.exists() and file.read_text() for file in files))
    return [int(file.read_text()) for file in files]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["timeout", "cancel", "SIGTERM", "SIGKILL", "SIGKILL to the group"])
def test_what_a_task_started_ends_with_it(project, ending):
    project.write(HANGING)
    timeout = 2 if ending == "timeout" else None
    jobs = [project.app.enqueue(kind, timeout=timeout, retry=Retry(attempts=1)) for kind in KINDS]
    worker = project.worker("--grace", 0.1)
    pids = sleepers(project)
    if ending == "cancel":
        project.app.jobs.cancel(state="running")
    elif ending == "SIGKILL to the group":
        worker.signal_group(signal.SIGKILL)
    elif ending != "timeout":
        worker.signal(getattr(signal, ending))
    eventually(lambda: all(map(is_gone, pids)))
    if ending in ("timeout", "cancel"):
        eventually(lambda: all(job.info().finished_at for job in jobs))
        assert len(project.notes("finally")) == 3
        assert worker.log.count("is ready") == 1
    if ending == "timeout":
        for job, line in zip(
            jobs, ["subprocess.run(", "subprocess.run(", "create_subprocess_shell"], strict=True
        ):
            [error] = job.info().errors
            assert (error.type, line in error.traceback) == ("TimeoutError", True)


@pytest.mark.slow
def test_an_isolated_task_has_the_main_thread_and_its_start_is_not_timed(project):
    project.write(
        """
        @app.on_startup
        def slowly():
            time.sleep(1.2)

        @app.middleware
        async def around(job):
            await asyncio.sleep(0.01)
            yield

        @app.task(name="alarm", executor="process")
        def alarm():
            signal.signal(signal.SIGALRM, lambda *_: note("rang"))
            signal.raise_signal(signal.SIGALRM)

        @app.task(name="in_c", executor="process")
        def in_c():
            sum(range(10**12))
        """
    )
    rings = project.app.enqueue("alarm", timeout=1)
    hangs = project.app.enqueue("in_c", timeout=0.2, retry=Retry(attempts=1))
    assert project.worker("--drain", ready=False).wait() == 0
    assert (rings.info().state, len(project.notes("rang"))) == ("completed", 1)
    assert "in in_c" in hangs.info().errors[0].traceback


@pytest.mark.slow
@pytest.mark.parametrize("executor", [None, "process"])
@pytest.mark.parametrize("bound", [("--max-jobs-per-process", 3), ("--max-memory", "200MB")])
def test_a_leaky_process_is_replaced_and_no_attempt_is_spent(project, executor, bound):
    project.write(
        """
        leaked = []

        @app.task(name="leak")
        def leak():
            leaked.append(b"x" * 60_000_000)
            note("ran")
        """
    )
    jobs = [project.app.enqueue("leak", executor=executor) for _ in range(7)]
    assert project.worker("--drain", "--concurrency", 1, *bound, ready=False).wait() == 0
    assert {(info.state, info.attempts, info.crashes) for info in map(Job.info, jobs)} == {
        ("completed", 1, 0)
    }
    by_process = Counter(note["pid"] for note in project.notes("ran"))
    assert (by_process.total(), max(by_process.values())) == (7, 3)


@pytest.mark.parametrize(
    "hindrance",
    [
        "",
        pytest.param(
            "threading.Thread(target=time.sleep, args=[1000], daemon=False).start()", marks=pytest.mark.slow
        ),
        pytest.param("atexit.register(time.sleep, 1000)", marks=pytest.mark.slow),
    ],
)
def test_a_clean_exit_runs_atexit_in_every_process_and_is_bounded(project, hindrance):
    project.write(
        f"""
        import atexit, threading
        {hindrance}
        atexit.register(note, "exit")

        @app.task(name="work")
        def work():
            note("ran")
        """
    )
    project.app.enqueue("work")
    project.app.enqueue("work", executor="process")
    worker = project.worker("--drain", ready=False)
    assert worker.wait() == 0
    ran = {note["pid"] for note in project.notes("ran")}
    assert {note["pid"] for note in project.notes("exit")} == {*ran, worker.pid}
    assert len(ran) == 2


@pytest.mark.slow
def test_finally_runs_in_a_process_that_hangs_in_os_system(project):
    project.write(
        """
        @app.task(name="shell", executor="process")
        def shell():
            try:
                os.system("echo $$ > shell.pid; sleep 1000")
            finally:
                note("finally")
        """
    )
    job = project.app.enqueue("shell")
    project.worker()
    eventually((project.folder / "shell.pid").exists)
    job.cancel()
    eventually(lambda: job.info().finished_at)
    assert len(project.notes("finally")) == 1
