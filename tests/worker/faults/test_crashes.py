"""Processes and machines that die, and jobs that kill them."""

import os
import signal
import time

import psutil
import pytest

from oarlock import JobFailed, Retry
from tests.support.helpers import eventually, is_gone

HELD = """
@app.task(name="held")
def held(n: int = 0):
    note("start", n=n, attempt=oarlock.current().attempt)
    gate("finish")
    return os.getpid()
"""


@pytest.mark.slow
def test_a_dead_childs_job_restarts_within_two_seconds_plus_the_time_to_import(project):
    # Python imports sitecustomize first of all, so this times every import of the new child.
    (project.folder / "sitecustomize.py").write_text("import time\nBEGAN = time.time()")
    project.write(HELD + 'import sitecustomize\nnote("imported", took=time.time() - sitecustomize.BEGAN)')
    search_path = os.pathsep.join(filter(None, [str(project.folder), os.environ.get("PYTHONPATH")]))
    project.worker(env={"PYTHONPATH": search_path})
    job = project.app.enqueue("held", retry=Retry(attempts=1))
    [first] = project.await_notes("start")
    os.kill(first["pid"], signal.SIGKILL)
    killed_at = time.time()
    second = project.await_notes("start", 2)[1]
    [imports] = [note["took"] for note in project.notes("imported") if note["pid"] == second["pid"]]
    assert second["at"] - killed_at - imports < 2
    project.open_gate("finish")
    assert job.result(30) == second["pid"]
    info = job.info()
    assert (info.attempts, info.crashes, info.errors[0].type) == (1, 1, "ProcessDied")


@pytest.mark.slow
def test_a_survivor_takes_over_from_a_dead_machine(project):
    project.write(HELD)
    doomed = project.worker("--lease", 2)
    jobs = [project.app.enqueue("held", {"n": n}) for n in range(5)]
    project.await_notes("start", 5)
    project.worker("--lease", 2)
    doomed.signal_group(signal.SIGKILL)
    survivor = project.await_notes("start", 10)[-1]["pid"]
    project.open_gate("finish")
    assert [job.result(30) for job in jobs] == [survivor] * 5
    assert [worker.pid for worker in project.app.workers.list()] == [survivor]


@pytest.mark.slow
def test_recovery_is_finished_by_another_worker_if_the_first_dies_doing_it(project):
    project.write(HELD)
    project.write('app.task(name="other")(lambda: None)', module="bystander")
    doomed = project.worker("--lease", 1, "--concurrency", 100)
    project.app.enqueue_many(project.app.bind("held", {"n": n}) for n in range(100))
    project.await_notes("start", 100)
    doomed.signal_group(signal.SIGKILL)
    project.open_gate("finish")
    rescuer = project.worker("--lease", 1, module="bystander")
    rescuer.await_log("stopped renewing its lease")
    rescuer.signal_group(signal.SIGKILL)
    assert project.worker("--lease", 1, "--drain", ready=False).wait() == 0
    assert project.app.jobs.count(state="completed") == 100


@pytest.mark.slow
def test_children_die_with_their_supervisor(project):
    project.write(HELD)
    worker = project.worker("--processes", 2)
    worker.await_log("is ready", 2)
    project.app.enqueue("held", executor="process")
    project.await_notes("start")
    family = [child.pid for child in psutil.Process(worker.pid).children(recursive=True)]
    assert len(family) == 4  # two children, the isolated process and its group's guard
    worker.signal(signal.SIGKILL)
    eventually(lambda: all(map(is_gone, family)))


@pytest.mark.slow
def test_a_job_that_kills_its_process_fails_alone(project):
    project.write("""
        import ctypes, resource

        @app.task(name="poison")
        def poison():
            note("poison")
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)

        @app.task(name="good")
        async def good(n: int):
            await asyncio.sleep(0.02)
            return n
    """)
    app, once = project.app, Retry(attempts=1)
    calls = [app.bind("good", {"n": n}, retry=once) for n in range(100)]
    jobs = app.enqueue_many([*calls[:50], app.bind("poison"), *calls[50:]])
    poison = jobs.pop(50)
    assert project.worker("--drain", "--concurrency", 4, ready=False).wait(100) == 0
    with pytest.raises(JobFailed, match=r"crashed.*signal 11"):
        poison.result(0)
    assert len(project.notes("poison")) == 5
    assert [job.result(0) for job in jobs] == list(range(100))


@pytest.mark.slow
def test_a_worker_without_the_code_recovers_a_job_and_leaves_it_waiting(project):
    project.write(HELD)
    project.write('app.task(name="other")(lambda: None)', module="old")
    app, policy = project.app, Retry(attempts=2, delay=7)
    project.worker("--lease", 2, module="old")
    job = app.enqueue("held", retry=policy)
    app.enqueue("other").result(30)
    assert (job.info().state, app.queues.list()[0].unserved_tasks) == ("ready", ["held"])

    knowing = project.worker("--lease", 2)
    project.await_notes("start")
    knowing.signal_group(signal.SIGKILL)
    eventually(lambda: job.info().state == "ready")
    app.enqueue("other").result(30)
    info = job.info()
    assert (info.state, info.attempts, info.retry) == ("ready", 0, policy)
    assert "no live worker for held" in project.cli("queues").stdout
