"""The `oarlock` command, run as users run it."""

import json
import sqlite3
from contextlib import closing
from importlib.metadata import version

import psycopg
import pytest

import oarlock
from tests.support.helpers import drain

sqlite_only = pytest.mark.parametrize("url", ["sqlite"], indirect=True)

TASKS = """
@app.task(name="divide", queue="maths")
def divide(a: int, b: int) -> float:
    return a / b
"""


@pytest.mark.slow
@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_jobs_are_enqueued_run_inspected_and_changed(project):
    project.write(TASKS)
    assert project.cli("enqueue", "divide", '{"a": 1, "b": 0}', "--attempts", 1).stdout == "1\n"
    project.worker()
    from_windows = '\ufeff{"a": 1,\r\n "b": 2}\r\n'
    done = project.cli("enqueue", "divide", "-", "--app", "tasks:app", "--wait", input=from_windows)
    assert json.loads(done.stdout) == 0.5
    project.app.enqueue_many([project.app.bind("[bold]later", delay=60)] * 2)

    assert "[bold]later" in project.cli("jobs", "list", "--state", "scheduled,failed").stdout
    assert [job["id"] for job in project.cli_json("jobs", "list", "--queue", "maths")] == [2]
    assert "ZeroDivisionError: division by zero" in project.cli("jobs", "show", 1).stdout
    [queue] = project.cli_json("queues")
    assert (queue["name"], queue["scheduled"], queue["failed"], queue["workers"]) == ("default", 2, 1, 1)
    assert "0 of 32" in project.cli("workers").stdout

    assert project.cli_json("jobs", "cancel", "--state", "scheduled", "--dry-run") == {"matched": 2}
    assert project.cli("jobs", "cancel", 3, 4).stdout == "2 jobs cancelled.\n"
    assert project.cli_json("jobs", "retry", "--task", "divide") == {"retried": 1}
    assert project.cli_json("jobs", "delete", "--state", "cancelled") == {"deleted": 2}
    assert project.app.jobs.count() == 2


@sqlite_only
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("worker missing:app", "No module named 'missing'"),
        ("worker broken:app", "broken.py, line"),
        ("worker tasks:divide", "is a Task"),
        ("worker empty", "declares no task"),
        ("worker tasks --concurrency 0", "concurrency must be"),
        ("worker tasks --database mysql://x", "mysql:// is not supported"),
        ("enqueue divide {a:1}", "must be a JSON object"),
        ('enqueue divide {"a":"x","b":1} --app tasks', "argument 'a'"),
        ("enqueue divide --run-at 2030-01-01", "time zone"),
        ("jobs show 7", "job 7 does not exist"),
        ("jobs show 99999999999999999999", "99999999999999999999"),
        ("jobs list --state done", "'done'"),
        ("jobs delete", "give job ids"),
    ],
)
def test_a_mistake_gets_one_clear_line(project, arguments, cause):
    project.write(TASKS)
    project.write("1 / 0", module="broken")
    project.write("", module="empty")
    done = project.cli(*arguments.split(), check=False)
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in line


@sqlite_only
@pytest.mark.parametrize(
    ("library", "arguments", "extra"),
    [
        ("psycopg", "migrate --database postgresql:///name", "postgres"),
        ("watchfiles", "worker t --reload", "reload"),
    ],
)
def test_a_missing_extra_is_named(project, library, arguments, extra):
    code = f"import sys; sys.modules['{library}'] = None; from oarlock.cli import main; main()"
    process = project.start(*arguments.split(), python=["-c", code])
    assert process.wait() == 1
    [line] = process.log.splitlines()
    assert f"'{extra}' extra" in line


@pytest.mark.slow
@sqlite_only
def test_a_worker_whose_startup_hook_fails_exits_with_the_reason(project):
    project.write(TASKS + "\napp.on_startup(lambda: 1 / 0)")
    done = project.cli("worker", "tasks", "--processes", 2, check=False)
    assert done.returncode == 1
    assert done.stderr.endswith("oarlock: the worker cannot run: ZeroDivisionError: division by zero\n")


@pytest.mark.slow
@sqlite_only
def test_the_app_may_be_named_by_its_file_wherever_that_is(project, make_project):
    project.write(TASKS)
    job = project.app.enqueue("divide", {"a": 6, "b": 3})
    make_project(project.url).cli("worker", project.folder / "tasks.py", "--drain")
    assert job.result(0) == 2


def tables(url):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            return set(connection.execute("select name from sqlite_master"))
    with psycopg.connect(url) as connection:
        return set(connection.execute("select nspname from pg_namespace"))


@pytest.mark.slow
def test_the_demo_loses_nothing_and_leaves_nothing(project, url, tmp_path):
    mine = project.app.enqueue("demo.measure")
    before = tables(url)
    (scratch := tmp_path / "scratch").mkdir()
    demo = project.start("demo", "--files", 300, "--database", url, env={"TMPDIR": str(scratch)})
    assert demo.wait(100) == 0
    counts = dict(line.rsplit(None, 1) for line in demo.log.splitlines()[-6:])
    assert [counts[name] for name in ("Completed", "Retried after an error", "Lost")] == ["300", "1", "0"]
    assert int(counts["Recovered from the killed process"]) >= 1
    assert (tables(url), mine.info().state) == (before, "ready")
    assert [*scratch.iterdir(), *project.folder.iterdir()] == [project.folder / "process0.log"]


@pytest.mark.slow
@sqlite_only
def test_an_interrupted_demo_clears_up_and_ignores_the_ambient_database(project, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    demo = project.start("demo", env={"TMPDIR": str(scratch)})
    demo.await_log("Started")
    demo.popen.terminate()
    assert demo.wait() != 0
    assert "Traceback" not in demo.log
    assert (list(scratch.iterdir()), (tmp_path / "jobs.db").exists()) == ([], False)


@pytest.mark.slow
def test_durations_may_have_units_and_the_version_is_printed(make_project, sqlite_url):
    project = make_project(sqlite_url)
    flags = ["--delay", "5m", "--timeout", "1.5h", "--expires", "1d2h", "--limit", "crm,rate=5,per=250ms"]
    job = project.app.job(int(project.cli("enqueue", "job", *flags).stdout))
    assert (round((job.run_at - job.created_at).total_seconds()), job.timeout, job.limits[0].per) == (
        300,
        5400,
        0.25,
    )
    assert "no length of time" in project.cli("enqueue", "job", "--delay", "soon", check=False).stderr
    assert project.cli("--version").stdout == f"oarlock {version('oarlock')}\n"


@pytest.mark.slow
def test_a_signal_reaches_a_waiting_job(project):
    approve = project.app.task(name="approve")(lambda: oarlock.current().wait_for("decision"))
    job = approve.enqueue()
    assert "must be JSON" in project.cli("jobs", "signal", job.id, "decision", "yes", check=False).stderr
    project.cli("jobs", "signal", job.id, "decision", '{"by": "ann"}')
    drain(project.app)
    assert job.result(0) == {"by": "ann"}
    assert "is completed" in project.cli("jobs", "signal", job.id, "decision", check=False).stderr
