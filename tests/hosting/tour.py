"""One pass through every feature, with a real worker, for each kind of place that a database may be."""

import json
import signal

import pytest

from oarlock import JobCancelled, JobFailed, Limit, Retry, Workflow
from tests.support.helpers import eventually

AWKWARD_TEXT = 'it\'s 100% \\ $1 %s :name "é" \U0001f6a3'

TASKS = """
@app.task(name="echo")
def echo(value):
    oarlock.current().progress(seen=True)
    return value

@app.task(name="flaky")
async def flaky():
    if oarlock.current().attempt < 3:
        raise ValueError("not yet")
    return "at last"

@app.task(name="endless")
async def endless():
    note("endless")
    await agate("never")

@app.task(name="crashes_once")
def crashes_once():
    if not (HERE / "crashed").exists():
        (HERE / "crashed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"

@app.task(name="durable")
def durable():
    job = oarlock.current()
    first = job.step("first", lambda: 1)
    job.sleep("nap", 0.01)
    return [first, job.wait_for("go"), *job.gather([job.spawn("child", echo.bind(3))])]

app.schedule("often", "* * * * * *", echo.using(queue="ticks").bind("tick"))
"""


def take_the_tour(project, each_child_logs="is ready", **worker_settings):
    """Gives the worker's log, and the checks in which the doctor found a problem.

    Neither of the worker's two children is ended before it has logged `each_child_logs`.
    """
    app = project.app
    project.write(TASKS)
    worker = project.worker(**worker_settings)
    worker.await_log(each_child_logs)
    assert app.enqueue("crashes_once").result(60) == "survived"
    worker.await_log(each_child_logs, 2)

    # More than once or twice each, since a driver prepares only what it has seen before.
    single = [app.enqueue("echo", {"value": n}) for n in range(10)]
    bulk = app.enqueue_many(app.bind("echo", {"value": n}) for n in range(100))
    limit = Limit("line", ordered=True)
    lined_up = [app.enqueue("echo", {"value": n}, limits=[limit], group="g") for n in range(3)]
    rated = app.enqueue("echo", {"value": AWKWARD_TEXT}, limits=[Limit("rate", rate=5, per=1)], labels=["l"])
    retried = app.enqueue("flaky", retry=Retry(attempts=3, delay=0.01))
    failing = app.enqueue("flaky", retry=Retry(attempts=1))
    keyed = [app.enqueue("echo", {"value": n}, key="k", on_conflict="replace", delay=3600) for n in range(2)]
    durable, endless = app.enqueue("durable"), app.enqueue("endless")
    app.signal(durable.id, "go", 2)
    flow = Workflow("flow")
    flow.map(
        "each", app.bind("echo"), over=flow.add("list", app.bind("echo", {"value": [1, 2]})), item="value"
    )
    started = app.start(flow)
    app.subscriptions.add("happened", "echo")
    [published] = app.publish("happened", {"value": "news"})

    assert [job.result(60) for job in single + bulk + lined_up] == [*range(10), *range(100), *range(3)]
    assert (rated.result(60), rated.info().progress) == (AWKWARD_TEXT, {"seen": True})
    assert (retried.result(60), len(retried.info().errors)) == ("at last", 2)
    with pytest.raises(JobFailed, match="not yet"):
        failing.result(60)
    assert (keyed[1].id, keyed[0].retry(), keyed[0].result(60)) == (keyed[0].id, True, 1)
    assert (durable.result(60), published.result(60)) == ([1, 2, 3], "news")
    assert started.result(60)["each"] == {"results": [1, 2]}
    project.await_notes("endless")
    assert endless.cancel()
    with pytest.raises(JobCancelled):
        endless.result(60)
    eventually(lambda: app.jobs.count(queue="ticks", state="completed"))
    assert app.jobs.delete(state="failed") == 1
    app.queues.pause("ticks")
    assert [queue.name for queue in app.queues.list() if queue.paused] == ["ticks"]

    findings = json.loads(project.cli("doctor", "--json", check=False).stdout)
    worker.signal(signal.SIGTERM)
    assert (worker.wait(), app.workers.list()) == (0, [])
    assert "is unavailable" not in worker.log
    assert "Traceback" not in worker.log.replace("Traceback", "", worker.log.count("ValueError: not yet\n"))
    return worker.log, {finding["check"] for finding in findings if not finding["ok"]}
