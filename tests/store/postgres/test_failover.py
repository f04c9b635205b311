"""A failover that leaves the old primary up, and connections to other servers."""

from contextlib import closing

import psycopg
import pytest

from oarlock import App, InvalidJob
from oarlock.store.postgres import database
from oarlock.store.reports import doctor
from tests.support.cluster import Cluster
from tests.support.helpers import drain, eventually

pytestmark = pytest.mark.slow
LISTENERS = "select count(*) from pg_stat_activity where query ^@ 'listen'"


def run(cluster, statement):
    with psycopg.connect(cluster.url(), autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.description and cursor.fetchone()[0]


@pytest.fixture
def pair():
    """A primary that has one job, and its standby."""
    with Cluster({"fsync": "off"}) as primary:
        with closing(App(primary.url())) as app:
            app.enqueue("t")
        standby = Cluster({"fsync": "off"})
        copy = ["--no-sync", "--checkpoint=fast", "--write-recovery-conf", f"--pgdata={standby.data_dir}"]
        standby._run("pg_basebackup", *primary._client_options(), *copy)
        with standby:
            yield primary, standby


def test_readers_and_listeners_leave_an_old_primary_that_has_become_read_only(pair, monkeypatch):
    old, new = pair
    monkeypatch.setattr(database, "PING_INTERVAL", 0.1)
    url = f"postgresql://postgres@127.0.0.1:{old.port},127.0.0.1:{new.port}/postgres"
    with closing(App(url)) as reader, reader._database.listener.subscribed("ended", lambda: None):
        job = reader.jobs.handle(1)
        assert job.info().state == "ready"
        eventually(lambda: run(old, LISTENERS))
        run(old, "alter system set default_transaction_read_only = on")
        run(old, "select pg_reload_conf()")
        assert run(new, "select pg_promote()")
        with closing(App(new.url())) as worker:
            worker.task(name="t")(lambda: "done")
            drain(worker)
        assert job.result(30) == "done"
        eventually(lambda: (run(old, LISTENERS), run(new, LISTENERS)) == (0, 1))


def test_a_reader_that_names_only_a_standby_keeps_its_connection(pair):
    with closing(App(pair[1].url())) as reader:
        assert reader.jobs.count() == 1
        [connection] = reader._database.pool._idle
        assert (reader.jobs.count(), reader._database.pool._idle) == (1, [connection])


def test_a_callers_connection_is_refused_on_a_copy_but_not_after_a_restart(pair):
    primary, copy = pair
    run(copy, "select pg_promote()")
    with closing(App(primary.url())) as app:
        with psycopg.connect(copy.url()) as tx, pytest.raises(InvalidJob, match="of another server"):
            app.enqueue("t", tx=tx)
        primary.restart()
        with psycopg.connect(host=primary.socket_dir, port=primary.port, user="postgres") as tx:
            app.enqueue("t", tx=tx)
        assert app.jobs.count() == 2


def test_the_doctor_examines_a_standby(pair):
    primary, standby = pair
    run(primary, "drop index oarlock.job_blocked")
    eventually(lambda: run(standby, "select to_regclass('oarlock.job_blocked') is null"))
    with closing(App(standby.url(), migrate=False)) as app:
        found = {finding.check: finding for finding in doctor.examine(app._database, 60)}
    assert found["schema"].message == "index job_blocked is missing"
    assert "not checked on a standby" in found["indexes"].message
    assert "1 unfinished jobs" in found["workers"].message
    assert {check for check, finding in found.items() if not finding.ok} == {
        "schema",
        "workers",
        "durability",
    }
