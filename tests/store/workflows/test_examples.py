"""The examples run as their docstrings say."""

import runpy
from collections import Counter
from pathlib import Path

import pytest

from tests.support.helpers import eventually

EXAMPLES = Path(__file__).parents[3] / "examples"


def printed_by(project, example):
    process = project.start(python=[str(EXAMPLES / example)])
    assert process.wait() == 0, process.log
    return [line for line in process.log.splitlines() if "connection pooler" not in line]


def test_the_order_pipeline_ships_one_order_and_undoes_the_other(project):
    assert [
        line for line in printed_by(project, "order_pipeline.py") if line.startswith(("stock", "order"))
    ] == [
        "stock of oar: 2",
        "order 1: charged 9000",
        "order 1: shipped as ['1/1', '1/2']",
        "stock of oar: 0",
        "order 2: charged 9000",
        "order-2: refunded 9000",
        "stock of oar: 2",
        "order 2: Fail: the warehouse could not pack it",
    ]


def test_the_map_reduce_counts_words(project):
    assert printed_by(project, "map_reduce.py")[:3] == ["merrily: 4", "row: 3", "graph TD"]


@pytest.mark.slow
def test_the_document_review_publishes_one_summary_and_refunds_the_other(project):
    printed = printed_by(project, "document_review/main.py")
    assert "small model: Oars rest in oarlocks, (draft 4)" in printed
    assert "Published: Oars rest in oarlocks, (draft 4)" in printed
    assert printed[-1] == "Effects: charge review-1, publish review-1, charge review-2, refund review-2"


# Runs the example as it is, and kills its process the first time that a job gets to each point.
KILLING = """
import functools

import tasks
from oarlock.tasks.running_job import RunningJob, StreamWriter
from oarlock.tasks.step_calls import StepCalls

app = tasks.app


def die_once(point):
    mark = HERE / f"{oarlock.current().id} {point}"
    if not mark.exists():
        mark.touch()
        note("killed", job=oarlock.current().id, point=point)
        os.kill(os.getpid(), signal.SIGKILL)


def dying_after(function, point):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        try:
            result = function(*args, **kwargs)
        except Exception:
            die_once(point(*args))
            raise
        if name := point(*args):
            die_once(name)
        return result

    return wrapper


for name in ("charge", "refund", "publish"):
    setattr(tasks, name, dying_after(getattr(tasks, name), lambda *_, name=name: f"ran {name}"))
tasks.write_summary = dying_after(tasks.write_summary, lambda model, _: f"ran {model}")
StepCalls.step = dying_after(StepCalls.step, lambda _, name, *rest: f"left {name}")
RunningJob.wait_for = dying_after(RunningJob.wait_for, lambda _, name: f"left {name}")
StreamWriter.write = dying_after(StreamWriter.write, lambda _, value: value == "two" and "streaming")
"""


@pytest.mark.slow
@pytest.mark.parametrize("approved", [True, False])
def test_the_document_review_survives_a_kill_at_every_durable_call(project, approved):
    folder, app = EXAMPLES / "document_review", project.app
    project.write(KILLING, module="killing")
    with runpy.run_path(str(folder / "services.py"))["running"]() as services:
        job = app.enqueue("review", {"document": "one two three"})
        project.worker(module="killing", env={"PYTHONPATH": str(folder), "SERVICES_URL": services.url})
        eventually(lambda: job.info().blocked_on == "signal:approved" or job.info().finished_at, 200)
        shown = job.info().progress["awaiting_approval"]
        services.overloaded.clear()  # a replay that asked the large model again would now get another text
        app.signal(job.id, "approved", approved)
        values = list(job.stream(timeout=200))
        if approved:
            assert job.result(0) == shown
        else:
            app.jobs.handle(job.info().undo_id).result(200)

    last = "publish" if approved else "refund"
    assert [note["point"] for note in project.notes("killed")] == [
        *("ran charge", "left charge", "ran large", "left primary", "streaming", "ran small", "left backup"),
        *("left approved", f"ran {last}", *["left publish"] * approved),
    ]
    assert [path for path, _ in services.effects] == ["/charge", f"/{last}"]
    assert services.effects[f"/{last}", f"review-{job.id}"].get("summary") == (shown if approved else None)
    # A request is repeated only where a kill came before its step, or its step's failure, was saved.
    asked = Counter(body.get("model", path) for path, body in services.requests)
    assert asked == {"/charge": 2, "large": 1 + 2 + 2, "small": 3, f"/{last}": 2}
    assert (values[-5], " ".join(values[-4:])) == ({"model": "small"}, shown)
