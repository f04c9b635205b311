"""Real workers and the command line."""

import signal
from datetime import datetime

import psycopg
import pytest

from oarlock.background import start_thread
from oarlock.worker.maintenance_loop import MaintenanceLoop
from tests.store.schedules.support import filed
from tests.support.helpers import advance_clock, eventually

EVERY_SECOND = """
    @app.task(name="tick")
    def tick():
        run = oarlock.current().schedule
        note("tick", due=run.due_at.timestamp(), catch_up=run.catch_up)

    app.schedule("often", "* * * * * *", tick, catch_up=3600)
"""


@pytest.mark.slow
def test_workers_that_come_and_go_file_one_job_a_tick(project):
    project.write(EVERY_SECOND)
    workers = [project.worker(ready=False) for _ in range(3)]
    for worker in workers:
        worker.await_log("is ready")

    def next_tick():
        seen = len(filed(project.app))
        eventually(lambda: len(filed(project.app)) > seen)

    for ending in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        next_tick()
        workers.pop(0).signal_group(ending)
        workers.append(project.worker(ready=False))
        if project.url.startswith("postgres"):
            with psycopg.connect(project.url, autocommit=True, application_name="test") as connection:
                connection.execute(
                    "select pg_terminate_backend(pid) from pg_stat_activity "
                    "where datname = current_database() and application_name = 'oarlock'"
                )
            project.app.close()
    next_tick()
    next_tick()
    due = sorted(due for due, _ in filed(project.app))
    assert len(due) >= 5
    assert due == [due[0] + n for n in range(len(due))]


@pytest.mark.slow
@pytest.mark.parametrize("skew", [-600, 600])
def test_the_database_clock_decides(project, skew):
    project.write(EVERY_SECOND)
    project.app.migrate()
    advance_clock(project.app, skew)
    project.worker()
    created = project.app.schedules.get("often").created_at.timestamp()
    notes = project.await_notes("tick", 2)
    assert [due for due, _ in filed(project.app)][:2] == [int(created) + 1, int(created) + 2]
    for note in notes:
        assert -0.1 < note["at"] + skew - note["due"] < 30


@pytest.mark.slow
def test_a_draining_worker_runs_what_is_due_and_exits(project):
    project.write("""
        @app.task(name="slow")
        def slow():
            time.sleep(1.5)  # the schedule is due again before this ends
            note("done")
    """)
    project.app.schedules.create("often", 1, project.app.bind("slow"))
    advance_clock(project.app, 60)
    assert project.worker("--drain", ready=False).wait() == 0
    assert len(project.notes("done")) == project.app.jobs.count() == 1


async def test_an_in_process_worker_has_stored_its_schedules_once_it_is_entered(app):
    @app.task
    async def nightly() -> None: ...

    app.schedule("nightly", "0 3 * * *", nightly, tz="America/Chicago")
    async with app.worker():
        [schedule] = await app.schedules.alist()
    assert (schedule.name, schedule.tz, schedule.declared) == ("nightly", "America/Chicago", True)


def test_upkeep_fires_with_only_a_database(app):
    app.schedules.create("often", 1, app.bind("tick"))
    maintenance_loop = MaintenanceLoop(app._database)
    thread = start_thread("upkeep", maintenance_loop.run)
    try:
        assert eventually(lambda: app.jobs.list(task="tick"))[0].state == "ready"
    finally:
        maintenance_loop.stop()
        thread.join()


@pytest.mark.slow
def test_preview_needs_no_database(make_project):
    project = make_project("no-such-scheme://x")
    command = ["schedules", "preview", "30 2 * * *", "--tz", "America/New_York", "--count", 2]
    expected = ["2031-03-09T03:00:00-04:00", "2031-03-10T02:30:00-04:00"]
    assert project.cli_json(*command, "--after", "2031-03-09T00:00:00Z") == expected
    lines = project.cli(*command, "--after", "2031-03-08T03:00").stdout.splitlines()
    assert lines[0] == "At 02:30 every day (America/New_York)"
    assert [line.split()[1] for line in lines[1:]] == expected
    refused = project.cli("schedules", "preview", "0 0 31 2 *", check=False)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "never fires" in refused.stderr


@pytest.mark.slow
def test_the_command_line(make_project, sqlite_url):
    project = make_project(sqlite_url)

    def schedules(*arguments):
        return project.cli_json("schedules", *arguments, "--tenant", "acme")

    created = schedules("create", "n", "@daily", "report", '{"n": 1}', "--catch-up", "2h", "--queue", "q")
    assert (created["catch_up"], created["queue"], created["args"]) == (7200, "q", {"n": 1})
    updated = schedules("update", "n", "--rule", "0 9 * * *", "--tz", "Asia/Tokyo")
    assert (datetime.fromisoformat(updated["next_at"]).hour, updated["args"]) == (0, {"n": 1})
    assert schedules("pause", "n")["state"] == "paused"
    assert "At 09:00 every day" in project.cli("schedules", "show", "n", "--tenant", "acme").stdout
    assert schedules("resume", "n")["state"] == "active"
    assert project.app.job(schedules("trigger", "n")["id"]).tenant == "acme"
    assert "Asia/Tokyo" in project.cli("schedules", "list").stdout
    assert "no schedule 'n'" in project.cli("schedules", "delete", "n", check=False).stderr
    schedules("delete", "n")
    assert schedules("list") == []
