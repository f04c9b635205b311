"""Oarlock's store, driven one call at a time as its workers drive it, on a clock that stands still."""

from contextlib import closing

from oarlock import Retry
from oarlock.model.claims import Scope
from oarlock.store.fetching import maintenance
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.jobs import leases
from oarlock.store.workflows import deadlocks
from oarlock.worker.completer import Completer
from tests.state_machine.reference import RETRY
from tests.support.helpers import sql

EPOCH = 2_000_000_000.0
LEASE_PERIOD = 15
QUEUES = ("default", "other", "dead")
# Tables whose rows belong to no job.
_FIXTURES = {"migration", "test_clock", "queue", "placed", "tally"}


def run_script(app, script):
    database = app._database
    with closing(database.connect(30)) as connection:
        connection.execute(database.begin, {})
        connection.run_script(database.dialect.expand(script) + "\ncommit;")


class Engine:
    def __init__(self, app):
        self.app = app
        self.run = app._database.run
        for queue in QUEUES:
            app.queues.configure(queue, retry=Retry(**RETRY))
        if app._database.remote:
            clock = """create or replace function {now} returns double precision language sql stable
                as 'select now from {test_clock}';"""
            tables = "select tablename from pg_tables where schemaname = '{schema}'"
        else:
            clock = "drop view {clock};\ncreate view {clock} as select now from {test_clock};"
            tables = "select substr(name, 9) from sqlite_master where type = 'table' and name like 'oarlock%'"
        run_script(app, "create table {test_clock} as select cast(0 as double precision) as now;\n" + clock)
        self._tables = sorted({name for (name,) in sql(app, tables)} - _FIXTURES)

    def reset(self):
        run_script(self.app, "\n".join(f"delete from {{{table}}};" for table in self._tables))
        self.set_clock(EPOCH)
        self._bystander = Claimer(self.app._database, Scope(queues=frozenset()))

    def tables_in_use(self):
        probes = [f"select '{table}' where exists (select 1 from {{{table}}})" for table in self._tables]
        return {name for (name,) in sql(self.app, " union all ".join(probes))}

    def rows(self, table):
        return sql(self.app, f"select * from {{{table}}} limit 10")

    def set_clock(self, now):
        sql(self.app, "update {test_clock} set now = :now", now=now)

    def jobs(self):
        return {job.id: job for job in self.app.jobs.list(limit=10_000)}

    def catch_up(self):
        self.run(deadlocks.break_stalled_lines())
        for _ in range(20):
            self._bystander.scanner.scan()
            if not sql(self.app, "select 1 from {hint} where at <= {now} limit 1"):
                return
        raise AssertionError(f"hints keep coming: {sql(self.app, 'select kind, subject from {hint}')}")

    def jobs_in_lines(self):
        return {job_id for (job_id,) in sql(self.app, "select job_id from {line}")}

    def expire(self):
        self.run(maintenance.expire(0.0))

    def prune(self):
        while sql(self.app, "any_prunable", since=0.0):
            self.run(maintenance.prune(0.0))

    def open_lease(self, remote):
        about = leases.About("host", 1, None, [], 1)
        return self.run(leases.open_lease("remote" if remote else "worker", LEASE_PERIOD, about))

    def reap(self, now):
        reaper = leases.Reaper(interval=now)
        reaper.saw_writable(EPOCH)
        reaper.saw_writable(now)
        self.run(reaper.reap())

    def save(self, lease, outcomes):
        """Gives the outcomes' verdicts, by the way that a worker's take."""
        verdicts = {}
        completer = Completer(
            self.app._database,
            lease,
            lambda *saved: verdicts.update(zip(map(id, saved[0]), saved[1], strict=True)),
            deploy_window=0,
        )
        completer._save(outcomes)
        return [verdicts[id(outcome)].state for outcome in outcomes]
