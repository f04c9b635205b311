import signal
import subprocess
from datetime import datetime, timedelta

import psycopg
import pytest

from oarlock import ConfigurationError, Limit, Retry
from oarlock.model import recurrence
from tests.importers.support import (
    await_a_blocked_session,
    contents,
    database,
    execute,
    invoke,
    node,
    node_command,
    node_options,
    report,
)
from tests.support.helpers import drain, eventually

pytestmark = pytest.mark.tools

START = """
import { PgBoss } from "pg-boss";

const connectionString = process.env.DATABASE_URL;
const boss = await new PgBoss({ connectionString, supervise: false, schedule: false }).start();
"""
FILL = """
const fail = async (name) => boss.fail(name, (await boss.fetch(name))[0].id, new Error("the bank said no"));
for (const policy of ["short", "singleton", "stately", "exclusive", "key_strict_fifo"]) {
  await boss.createQueue(policy, { policy, retryLimit: policy == "stately" ? 1 : 0, retryDelay: 3600 });
}
for (const name of ["dead", "echo", "step", "paused", "slot", "tick"]) {
  await boss.createQueue(name, { retryLimit: 0 });
}
await boss.createQueue("mail", { retryLimit: 4, retryDelay: 3600, retryBackoff: true, deadLetter: "dead" });

await boss.send("mail", { n: 1 });
await fail("mail");
await boss.send("mail", { n: 2 }, { retryLimit: 0 });
await fail("mail");
await boss.send("mail", { n: 3 }, {
  priority: 7, startAfter: new Date("2090-01-02T03:04:05.678Z"), expireInSeconds: 60, retentionSeconds: 120,
  deleteAfterSeconds: 0, group: { id: "acme" },
});
await boss.cancel("echo", await boss.send("echo", { cancelled: true }));
await boss.send("echo", { "user-id": 7, class: "a" });
await boss.send("echo", [1, 2]);
await boss.send("echo");
await boss.send("paused", {});
await boss.pauseQueue("paused");
await boss.sendThrottled("slot", {}, {}, 3600, "k");

await boss.send("stately", { n: 1 }, { singletonKey: "k" });
await fail("stately");
for (const name of ["short", "singleton", "stately", "exclusive"]) {
  await boss.send(name, { n: 2 }, { singletonKey: "k" });
}
for (const n of [1, 2, 3]) await boss.send("key_strict_fifo", { n }, { singletonKey: "k", priority: n });
await fail("key_strict_fifo");

const step = (ref, ...dependsOn) => ({ ref, name: "step", data: { ref }, dependsOn });
const finish = async (how, id) => {
  await boss.getDb().executeSql(
    "update pgboss.job set state = 'active', started_on = now() where id = $1", [id]);
  await boss[how]("step", id, { message: "it broke" });
};
const diamond = await boss.flow([
  step("a"), step("b", "a"), step("c", "a"), step("d", "b", "c"), step("e", "d"),
]);
await finish("complete", diamond.a);
await finish("fail", (await boss.flow([step("broken"), step("stuck", "broken")])).broken);
await boss.deleteJob("step", (await boss.flow([step("gone"), step("orphan", "gone")])).gone);
await boss.cancel("step", (await boss.flow([step("halted"), step("held", "halted")])).halted);

await boss.subscribe("user.created", "exclusive");
await boss.schedule("tick", "0 3 */2 * 1", { n: 1 }, { tz: "America/Chicago", missed: "once", priority: 4 });
await boss.schedule("tick", "30 5 * * * *", { n: 6 }, {
  key: "six", singletonKey: "k", singletonSeconds: 60,
});
await boss.schedule("tick", "*/20 5 * * * *", null, {
  key: "seconds", precision: "second", retryLimit: 7,
});
await boss.schedule("tick", "FREQ=MONTHLY;BYDAY=-1FR;BYHOUR=17", {}, { key: "rule", tz: "Europe/Paris" });
const previews = {};
for (const { key, cron, timezone } of await boss.getSchedules()) {
  const from = new Date("2031-03-01T00:00:00Z");
  previews[key] = boss.previewSchedule(cron, { tz: timezone, from, count: 12 });
}
await boss.stop();
console.log(JSON.stringify(previews));
"""
COUNTS = {
    "queues": 12,
    "waiting jobs": 21,
    "cancelled jobs": 1,
    "failed jobs": 4,
    "workflows": 3,
    "schedules": 4,
    "subscriptions": 1,
}


@pytest.fixture(scope="module")
def filled(server_url):
    with database(server_url) as url:
        yield url, node(START + FILL, url)


@pytest.fixture
def boss_url(server_url, filled):
    with database(server_url, copy_of=filled[0]) as url:
        yield url


def importing(source, target, *flags):
    return ["import", "pg-boss", "--from", source, "--database", target, *flags]


def jobs_of(app, task):
    return app.jobs.list(task=task)[::-1]


def test_jobs_keep_their_attempts_times_and_policies(filled, app, url):
    source, before = filled[0], contents(filled[0], "pgboss")
    assert report(*importing(source, url, "--dry-run"))["counts"] == COUNTS
    assert report(*importing(source, url))["counts"] == COUNTS

    retrying, failed, later = jobs_of(app, "mail")
    assert (retrying.state, retrying.attempts, retrying.last_error) == ("scheduled", 1, "the bank said no")
    assert retrying.errors[0].traceback.startswith("Error: the bank said no\n")
    assert retrying.retry.attempts == 5
    assert all(7200 <= retrying.retry._delay_after(2) <= 14400 for _ in range(100))
    stored = (
        "select created_on, start_after, keep_until from pgboss.job where name = 'mail' order by created_on"
    )
    assert [(job.created_at, job.run_at, job.expires_at) for job in (retrying, later)] == execute(
        source, stored
    )[::2]
    assert (failed.state, failed.attempts, failed.args) == ("failed", 1, {"n": 2})
    assert (later.priority, later.timeout, later.group) == (7, 60, "acme")
    assert later.expires_at - later.run_at == timedelta(seconds=120)
    assert [(job.task, job.args) for job in app.jobs.list(queue="dead")] == [("dead", {"n": 2})]

    queues = {queue.name: queue for queue in app.queues.list()}
    assert [name for name in queues if queues[name].paused] == ["paused"]
    assert queues["mail"].defaults["dead_letter"] == "dead"
    assert queues["stately"].defaults["retry"] == Retry(2, 3600, "fixed", max_delay=3600, jitter=0)
    alone = [Limit("singleton:k", concurrency=1)], [Limit("stately:k", concurrency=1)]
    tasks = ("short", "singleton", "stately", "exclusive", "slot")
    assert [(job.key, job.limits) for task in tasks for job in jobs_of(app, task)] == [
        ("short:k", []),
        (None, alone[0]),
        (None, alone[1]),
        ("stately:k", alone[1]),
        ("exclusive:k", []),
        ("slot:k", []),
    ]
    assert [[job.created for job in app.publish("user.created")] for _ in range(2)] == [[True], [False]]

    # What has been changed since is not changed back.
    app.queues.resume("paused")
    app.schedules.delete("tick")
    count = app.jobs.count()
    assert report(*importing(source, url))["counts"] == {"already imported": sum(COUNTS.values()) - 3}
    assert (app.jobs.count(), app.schedules.count(), app.queues.resume("paused")) == (count, 3, False)
    assert contents(source, "pgboss") == before


def test_jobs_run_in_the_order_that_pg_boss_would_have_kept(filled, app, url):
    report(*importing(filled[0], url))
    steps, line = [], []
    app.task(name="echo")(lambda **payload: payload)
    app.task(name="step")(lambda ref: steps.append(ref))
    app.task(name="key_strict_fifo")(lambda n: line.append(n))
    drain(app)
    assert [job.result for job in jobs_of(app, "echo")] == [
        {"user-id": 7, "class": "a"},
        {"payload": [1, 2]},
        {},
    ]
    assert (sorted(steps[:2]), steps[2:], line) == (["b", "c"], ["d", "e"], [])
    failures = {job.args["ref"]: job.last_error for job in app.jobs.list(task="step", state="failed")}
    assert failures == {"broken": "it broke", "orphan": "a job that it depends on was deleted"}

    assert app.jobs.retry(task="oarlock.workflow", state="failed") == 2
    assert app.jobs.retry(task="key_strict_fifo", state="failed") == 1
    drain(app)
    assert (sorted(steps[4:]), line) == (["broken", "halted", "held", "stuck"], [1, 2, 3])
    assert steps.index("broken") < steps.index("stuck")


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_schedules_fire_when_pg_boss_would_have(boss_url, filled, app, url):
    execute(boss_url, "update pgboss.schedule set created_on = now() - interval '40 days'")
    report(*importing(boss_url, url))
    for key, preview in filled[1].items():
        schedule = app.schedules.get(f"tick:{key}" if key else "tick")
        rule, at = (
            recurrence.parse(schedule.rule, schedule.tz),
            datetime.fromisoformat("2031-03-01T00:00Z").timestamp(),
        )
        expected = [datetime.fromisoformat(each).timestamp() for each in preview]
        # Without second precision, pg-boss sends one job in the minute.
        assert [at := rule.after(at) for _ in preview] == [each - 30 * (key == "six") for each in expected]
    drain(app)
    assert [(job.args, job.priority) for job in jobs_of(app, "tick") if job.meta["schedule"]["catch_up"]] == [
        ({"n": 1}, 4)
    ]
    six, seconds = (app.schedules.trigger(f"tick:{key}").info() for key in ("six", "seconds"))
    assert (six.key, six.args, six.retry.attempts, seconds.retry.attempts) == (
        "tick:k",
        {"n": 6},
        1,
        8,
    )


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_live_worker_is_refused_and_a_dead_one_s_job_is_brought(boss_url, app, url):
    script = START + """await boss.work("slot", () => new Promise(() => {}));"""
    worker = subprocess.Popen(node_command(script), **node_options(boss_url))
    try:
        eventually(lambda: execute(boss_url, "select 1 from pgboss.job where state = 'active'"))
        with pytest.raises(ConfigurationError, match=f"connections.*active jobs: 1; process {worker.pid}"):
            invoke(*importing(boss_url, url))
    finally:
        worker.kill()
        worker.wait()
    assert report(*importing(boss_url, url, "--force"))["counts"] == COUNTS
    assert [(job.state, job.attempts) for job in jobs_of(app, "slot")] == [("ready", 0)]


def test_every_job_of_a_flow_that_is_left_behind_is_counted(boss_url, sqlite_url):
    execute(boss_url, "update pgboss.job set retry_limit = -5 where data ->> 'ref' = 'e'")
    done = report(*importing(boss_url, sqlite_url), status=1)
    assert (done["counts"]["left behind"], done["counts"]["waiting jobs"]) == (4, COUNTS["waiting jobs"] - 4)


def test_an_import_that_is_killed_among_its_flows_can_be_repeated(filled, postgres_url, make_project):
    project, arguments = make_project(postgres_url), importing(filled[0], postgres_url)
    project.app.migrate()
    with psycopg.connect(postgres_url) as obstacle:
        obstacle.execute("lock table oarlock.workflow_step in share mode")
        process = project.start(*arguments)
        await_a_blocked_session(postgres_url)
        process.signal(signal.SIGKILL)
        process.wait()
    assert (project.app.jobs.count(), project.app.jobs.count(task="step")) == (17, 0)
    counts = report(*arguments)["counts"]
    assert (counts["already imported"], counts["workflows"], counts["waiting jobs"]) == (12 + 17, 3, 6)
    assert sorted(job.args["ref"] for job in jobs_of(project.app, "step")) == [
        "b",
        "broken",
        "c",
        "halted",
        "orphan",
    ]
