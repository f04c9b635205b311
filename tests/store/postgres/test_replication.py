"""What the doctor says of replication slots and standbys, against a real standby."""

import psycopg
import pytest

from oarlock import App
from oarlock.store.postgres import health
from tests.support.cluster import Cluster
from tests.support.helpers import eventually


@pytest.fixture
def primary():
    with Cluster({"fsync": "off", "autovacuum": "off"}) as cluster:
        yield cluster


@pytest.mark.slow
def test_a_standby_and_then_its_slot_are_named(primary, monkeypatch):
    app = App(primary.url())
    app.migrate()

    def problems(check):
        found = app._database.run(app._database.examine(3600))
        return [(f.message, f.remedy) for f in found if f.check == check and not f.ok]

    def pass_transactions():
        for _ in range(60):
            admin.execute("select pg_current_xact_id()")

    feedback = {"hot_standby_feedback": "on", "wal_receiver_status_interval": 1, "fsync": "off"}
    standby = Cluster(feedback | {"cluster_name": "replica"})
    copy = ["--no-sync", "--checkpoint=fast", "--write-recovery-conf", f"--pgdata={standby.data_dir}"]
    standby._run("pg_basebackup", *primary._client_options(), *copy)
    monkeypatch.setattr(health, "OLD_IN_TRANSACTIONS", 50)
    with standby, psycopg.connect(primary.url(), autocommit=True) as admin:
        report = psycopg.connect(standby.url())
        report.execute("set transaction isolation level repeatable read")
        report.execute("select 1")
        eventually(
            lambda: (
                admin.execute("select backend_xmin from pg_stat_replication").fetchone()
                not in (None, (None,))
            )
        )
        assert problems("vacuum horizon") == []
        pass_transactions()
        [(message, remedy)] = problems("vacuum horizon")
        assert "(replica) holds a snapshot" in message
        assert "hot_standby_feedback" in remedy

        # Once the standby uses a slot, its snapshot is the slot's.
        admin.execute("select pg_create_physical_replication_slot('spare')")
        with psycopg.connect(standby.url(), autocommit=True) as replica:
            replica.execute("alter system set primary_slot_name = 'spare'")
            replica.execute("select pg_reload_conf()")
        eventually(lambda: [m[:24] for m, _ in problems("vacuum horizon")] == ["replication slot 'spare'"])
        monkeypatch.setattr(health, "OLD_IN_TRANSACTIONS", 10**6)
        assert problems("vacuum horizon") == []

        report.close()
        standby.stop("immediate")
        [(message, remedy)] = eventually(lambda: problems("vacuum horizon"))
        assert message.startswith("replication slot 'spare' holds a snapshot")
        assert "pg_drop_replication_slot" in remedy

        assert problems("write-ahead log") == []
        monkeypatch.setattr(health, "MAX_RETAINED_WAL", 2**20)
        admin.execute("select pg_logical_emit_message(true, 'filler', repeat('x', 3000000))")
        assert problems("write-ahead log")[0][0] == "replication slot 'spare' retains 3 MiB"
        admin.execute("select pg_drop_replication_slot('spare')")
        assert problems("write-ahead log") == problems("vacuum horizon") == []
    app.close()
