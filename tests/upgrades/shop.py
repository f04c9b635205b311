"""An application that was stopped in the middle of everything. The saved databases are its."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import oarlock
from oarlock import Fail, Limit, Retry, Workflow
from oarlock.model.claims import Scope
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.jobs import leases
from tests.store.jobs.sql_producer import enqueue_by_sql
from tests.support.helpers import drain, sql

HOUR = 3600


def declare(app, *, mended):
    """Gives the list in which the tasks note what they do."""
    done = []

    @app.task(name="do")
    def do(name: str, items: list[int] | None = None, breaks: str | None = None):
        if breaks and not mended:
            raise (Fail if breaks == "for good" else ValueError)("broken")
        done.append(name if items is None else f"{name} {items}")
        return name.upper()

    @app.task(name="sum_up")
    def sum_up():
        return oarlock.current().context["paid"]

    @app.task(name="onboard")
    def onboard():
        job = oarlock.current()
        account = job.step("create", do, "account")
        child = job.spawn("import", do.using(delay=HOUR).bind("child"))
        [imported] = job.gather([child])
        return [account, imported, job.wait_for("early"), job.wait_for("late")]

    @app.task(name="nap")
    def nap():
        job = oarlock.current()
        job.step("before", do, "before the nap")
        job.sleep("nap", HOUR)
        return do("after the nap")

    return done


def fill(app):
    declare(app, mended=False)

    def enqueue(name, items=None, breaks=None, **options):
        return app.enqueue("do", {"name": name, "items": items, "breaks": breaks}, **options)

    app.queues.configure("default", retry=Retry(attempts=3, delay=HOUR, backoff="fixed"))
    app.queues.pause("paused")
    app.limits.set("daily", rate=1, per=24 * HOUR)
    app.subscriptions.add("joined", "do", priority=7)
    soon = datetime.now(ZoneInfo("Asia/Tokyo")) + timedelta(hours=1)
    app.schedules.create(
        "daily", f"{soon:%M %H} * * *", app.bind("do", {"name": "scheduled"}), tz="Asia/Tokyo"
    )

    enqueue("completed", idempotency_key="once", tenant="acme")
    enqueue("throttled", key="throttled", throttle=1000 * 24 * HOUR)
    enqueue("cancelled").cancel()
    enqueue("failed", breaks="for good", dead_letter="dead")
    enqueue("retrying", breaks="for now")
    enqueue("delayed", delay=HOUR)
    enqueue("expiring", queue="paused", expires=HOUR)
    enqueue("paused", queue="paused")
    enqueue("debounced", [1], key="debounced", debounce=HOUR, append="items")
    line = [Limit("line", ordered=True)]
    enqueue("line 1", breaks="for good", limits=line)
    enqueue("line 2", limits=line, priority=5, group="g", labels=["x"])
    for n in (1, 2):
        enqueue(f"daily {n}", limits=[Limit("daily", rate=100)])

    flow = Workflow("order")
    paid = flow.add("paid", app.bind("do", {"name": "paid"}))
    packed = flow.add("packed", app.bind("do", {"name": "packed"}, delay=HOUR), after=[paid])
    flow.add("total", app.bind("sum_up"), after=[packed])
    app.start(flow)
    app.signal(app.enqueue("onboard").id, "early", 1)
    app.enqueue("nap")
    drain(app)

    # A worker dies with two jobs, and no other lives to see what is enqueued after that.
    one = [Limit("one", concurrency=1)]
    enqueue("running", queue="last", limits=one)
    enqueue("overtaken", queue="last", key="overtaken")
    lease = app._database.run(leases.open_lease("worker", 0.5, leases.About("gone", 1, None, ["do"], 2)))
    claimer = Claimer(app._database, Scope(frozenset(["last"])))
    assert len(claimer.claim(lease, 2) + claimer.claim(lease, 2)) == 2
    enqueue("successor", key="overtaken", on_conflict="replace")
    enqueue("limited", limits=one)
    enqueue_by_sql(app, {"task": "do", "args": {"name": "by SQL"}, "group": "g"})
    enqueue("ready")

    sql(app, "update {job_error} set traceback = 'Traceback'")  # whose paths are this machine's
