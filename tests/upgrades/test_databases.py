"""Today's Oarlock, on the databases that each released schema version left behind."""

import asyncio
import time
from collections import Counter

import pytest

from oarlock.store.database import migrations
from tests.support.helpers import advance_clock, aeventually, drain, sql
from tests.upgrades import saved, shop

every_version = pytest.mark.parametrize(
    "version", sorted({path.stem.split("-")[1] for path in saved.FOLDER.glob("*.sql")})
)


async def work_until(app, condition):
    async with app.worker():
        await aeventually(condition)


def test_todays_version_has_a_saved_database(app):
    assert saved.path_for(app).exists(), "Run: python -m tests.upgrades"


@every_version
def test_migrating_gives_the_schema_of_a_new_database(app, url, version):
    saved.load(url, version)
    app.migrate()
    migrated = saved.schema_of(url)
    migrations.remove(app._database)
    assert app.migrate()
    assert migrated == saved.schema_of(url), "A released migration was edited. Add a new one instead."


@pytest.mark.slow
@every_version
def test_what_was_left_half_done_is_finished(app, url, version):
    saved.load(url, version)
    [(stopped_at,)] = sql(app, "select max(created_at) from {job}")
    advance_clock(app, stopped_at - time.time() + 2 * shop.HOUR)
    done = shop.declare(app, mended=True)
    before = {job.args.get("name") or job.task: job for job in app.jobs.list() if job.queue != "dead"}
    [workflow] = app.workflows.list()

    def now(name):
        return app.job(before[name].id)

    assert len({job.state for job in before.values()}) == 7
    assert (before["completed"].result, before["failed"].errors[0].message) == ("COMPLETED", "broken")
    waits = [before[name].blocked_on for name in ("line 2", "daily 2", "successor", "onboard")]
    assert waits == ["limit:line", "limit:daily", "key", "children"]

    # Keys are still held, and ids are not used again.
    repeats = [
        app.enqueue("do", {"name": "again"}, idempotency_key="once", tenant="acme"),
        app.enqueue("do", {"name": "again"}, key="throttled", throttle=1),
        app.enqueue(
            "do", {"name": "debounced", "items": [2]}, key="debounced", on_conflict="replace", append="items"
        ),
    ]
    assert [job.id for job in repeats] == [
        before[name].id for name in ("completed", "throttled", "debounced")
    ]
    [published] = app.publish("joined", {"name": "published"})
    assert published.id > max(job.id for job in before.values())
    assert (published.info().priority, published.info().retry.attempts) == (7, 3)

    assert app.signal(before["onboard"].id, "late", 2)
    asyncio.run(work_until(app, lambda: "scheduled" in done and now("expiring").state == "failed"))
    drain(app)
    assert Counter(done) == Counter(
        [
            *("retrying", "delayed", "debounced [1, 2]", "packed", "child", "after the nap", "running"),
            *("successor", "limited", "by SQL", "ready", "published", "scheduled"),
        ]
    )
    # The dead worker's job kept its place in the limit until it was put back. Either may go first then.
    assert now("running").errors[0].at <= now("limited").started_at
    assert (now("running").crashes, now("retrying").attempts, now("overtaken").reason) == (1, 2, "superseded")
    assert now("onboard").result == ["ACCOUNT", "CHILD", 1, 2]
    assert app.jobs.handle(workflow.id).result(0) == {"paid": "PAID", "packed": "PACKED", "total": "PAID"}

    # What waits for an operator still does.
    done.clear()
    assert app.queues.resume("paused")
    assert app.limits.reset("daily")
    assert app.jobs.retry(ids=[before["line 1"].id, before["cancelled"].id]) == 2
    assert app.jobs.redrive(queue="dead") == 1
    drain(app)
    assert sorted(done) == ["cancelled", "daily 2", "failed", "line 1", "line 2", "paused"]
    assert done.index("line 1") < done.index("line 2")
    assert now("expiring").reason == "expired"
    assert app.jobs.count(state=["scheduled", "ready", "blocked", "running"]) == 0
