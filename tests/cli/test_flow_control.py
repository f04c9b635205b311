"""Flow control from the command line."""

import getpass
import json

import pytest
from typer.testing import CliRunner

from oarlock import Fail, InvalidJob, Limit, OarlockError, Retry
from oarlock.cli import cli
from oarlock.store.access import audit
from tests.support.helpers import drain


@pytest.fixture
def run(url):
    def run(command, *more, input=None):
        arguments = [*command.split(), *map(str, more), "--database", url]
        done = CliRunner().invoke(cli, arguments, input=input, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout) if "--json" in arguments else done.stdout

    return run


def test_enqueue_takes_the_flow_options(app, run):
    flags = "--key k --debounce 60 --append ns --group g --weight 2 --labels a,b --json"
    limits = "--limit a,b,concurrency=2,shared --limit r,rate=5,per=0.5"
    first, second = (run(f"enqueue t {flags} {limits}", json.dumps({"ns": [n]})) for n in (1, 2))
    assert second == {"id": first["id"], "created": False}
    job = app.job(first["id"])
    assert (job.state, job.args, job.group, job.labels) == ("scheduled", {"ns": [1, 2]}, "g", ["a", "b"])
    assert job.limits == [Limit("a,b", concurrency=2, shared=True), Limit("r", rate=5, per=0.5)]
    assert run("jobs update --key k --delay 0 --priority 3 --args", '{"ns": []}') == "1 job updated.\n"
    assert [(job.state, job.priority, job.args) for job in app.jobs.list()] == [("ready", 3, {"ns": []})]
    for bad in ("l", "l,concurrency=0", "l,rate=-1,ordered"):
        with pytest.raises(InvalidJob):
            run("enqueue t --limit", bad)


def test_json_lines_are_enqueued_all_or_none(app, run, tmp_path):
    lines = ['{"args": {"s": "ø\u2028"}}', "", '{"task": "u", "queue": "own", "retry": {"attempts": 2}}']
    file = tmp_path / "jobs.jsonl"
    file.write_text("\r\n".join(lines), encoding="utf-8-sig")
    first, second = (app.job(int(i)) for i in run("enqueue t --queue q --lines", file).split())
    assert (first.task, first.queue, first.args) == ("t", "q", {"s": "ø\u2028"})
    assert (second.task, second.queue, second.retry) == ("u", "own", Retry(2))
    for bad in (
        "{",
        '{"kye": 1}',
        '{"limits": [{"name": "l", "rat": 1}]}',
        '{"run_at": "soon"}',
        '{"self": 1}',
    ):
        with pytest.raises(InvalidJob, match="line 2"):
            run("enqueue t --lines -", input="{}\n" + bad)
    with pytest.raises(InvalidJob, match="UTF-8"):
        run("enqueue t --lines -", input="{}".encode("utf-16"))
    assert app.jobs.count() == 2


@pytest.mark.slow
def test_queues_and_limits(app, run):
    app.queues.configure("q", retry=Retry(delay=9), timeout=5)
    stored = run("queues configure q --attempts 2 --priority 1 --clear timeout --json")
    assert stored == {"priority": 1, "retry": vars(Retry(2, delay=9))}
    run("queues pause q --tenant acme")
    assert "paused for acme" in run("queues list")
    assert "was not paused" in run("queues resume q")
    run("limits set api --rate 5 --per 60 --tenant acme")
    assert "5 per 60 s, overridden" in run("limits list")
    run("limits reset api --tenant acme")
    with pytest.raises(OarlockError, match="not overridden"):
        run("limits reset api")


def test_events(app, run):
    run("subscriptions add e t --queue q")
    assert run("subscriptions list --json") == [{"event": "e", "task": "t", "options": {"queue": "q"}}]
    assert app.job(int(run("publish e", '{"n": 1}'))).args == {"n": 1}
    run("subscriptions remove e t")
    assert run("publish e --json") == []


@pytest.mark.slow
def test_dead_letters(app, run):
    @app.task(dead_letter="dead")
    def fail():
        raise Fail

    first, _, _ = fail.enqueue(), fail.enqueue(), app.enqueue("gone")
    drain(app, queues=["default"])
    assert run("jobs replay", first.id) == "1 job replayed.\n"
    with pytest.raises(OarlockError, match="as its replay"):
        run("jobs replay", first.id)
    assert run("jobs redrive --queue dead --dry-run") == "1 job would be redriven.\n"
    assert run("jobs redrive --queue dead --to other --json") == {"redriven": 1}
    assert run("jobs fail-unknown --task gone") == "1 job failed.\n"
    assert [job["reason"] for job in run("jobs list --state failed --not-replayed --json")] == [
        "unknown_task"
    ]


@pytest.mark.slow
def test_retry_names_the_jobs_that_it_leaves_and_records_who_asked(project):
    app = project.app
    kept, retried = (app.enqueue("gone", key=key) for key in "ab")
    app.jobs.fail_unknown(task="gone")
    newer = app.enqueue("gone", key="a")
    done = project.cli("jobs", "retry", "--state", "failed")
    assert done.stdout == "1 job retried.\n"
    assert (
        done.stderr == f"Not retried: job {kept.id}, because job {newer.id} is waiting with the same key.\n"
    )
    assert "is waiting with the same key" in project.cli("jobs", "retry", kept.id, check=False).stderr
    [entry] = app._database.run(audit.of_job(retried.id, 10))
    assert (entry.action, entry.actor.name) == ("retried", f"{getpass.getuser()} (command line)")
