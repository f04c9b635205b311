"""A clock that stands still, and firing without a worker."""

from datetime import UTC, datetime

from oarlock.worker.scheduler import Scheduler

HOUR = 3600
START = datetime(2031, 1, 1, tzinfo=UTC).timestamp()


def set_clock(app, moment):
    """Stop the database's clock at this time."""
    database = app._database
    if database.remote:
        head = "create or replace function {now} returns double precision language sql stable"
        script = f"{head} as 'select {moment}';\n"
    else:
        script = f"drop view {{clock}};\ncreate view {{clock}} as select {float(moment)} as now;\n"
    connection = database.pool.take(30)
    connection.execute(database.begin, {})
    connection.run_script(database.dialect.expand(script))
    connection.execute(
        database.dialect.statement("commit work" if database.remote else "commit transaction"), {}
    )
    database.pool.give_back(connection)


def fire(app):
    """What a process that has just started would file."""
    Scheduler(app._database, once=True).prepare()


def filed(app, name=None):
    """The due time and catch-up flag of each job, in the order filed."""
    runs = [job.meta["schedule"] for job in reversed(app.jobs.list(limit=10_000))]
    return [(run["due_at"], run["catch_up"]) for run in runs if name in (None, run["name"])]
