"""A throwaway primary with a synchronous standby, each also reachable through a proxy."""

import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import psycopg

from tests.chaos.network import LOOPBACK
from tests.chaos.plan import VICTIM_ROLE
from tests.support.cluster import SUPERUSER, Cluster
from tests.support.helpers import eventually
from tests.support.proxy import Proxy

SETTINGS = {
    # Only processes are killed. The kernel survives, so a commit needs no fsync to last.
    "fsync": "off",
    "max_connections": 200,
    # Keeps recovery from a crash short, and the standby able to catch up afterwards.
    "max_wal_size": "256MB",
    "wal_keep_size": "512MB",
    "wal_retrieve_retry_interval": "100ms",
    # As docs/guarantees.md advises, for the application's transactions whose machine has vanished.
    "idle_in_transaction_session_timeout": "30s",
}


class Pair:
    def __init__(self, host: str) -> None:
        """`host` is the address at which the fleet reaches the servers."""
        self._host = host

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            settings = SETTINGS | {"listen_addresses": ",".join({LOOPBACK, self._host})}
            self.primary = stack.enter_context(Cluster(settings))
            with (self.primary.data_dir / "pg_hba.conf").open("a") as rules:
                rules.write(f"host all all {self._host}/24 trust\n")
            _ask(self.primary, "select pg_reload_conf()")
            _ask(self.primary, f"create role {VICTIM_ROLE} login superuser")
            self.standby = Cluster(settings)
            stack.callback(self.standby.destroy)
            nodes = (self.primary, self.standby)
            self._proxies = {node: stack.enter_context(Proxy(node.port, self._host)) for node in nodes}
            self.direct_url = _url(self._host, [node.port for node in nodes])
            self.proxied_url = _url(self._host, [proxy.port for proxy in self._proxies.values()])
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def proxy(self) -> Proxy:
        """The one in front of the primary."""
        return self._proxies[self.primary]

    def build_standby(self) -> None:
        shutil.rmtree(self.standby.data_dir, ignore_errors=True)
        self.standby._run(
            "pg_basebackup",
            *("--host=127.0.0.1", f"--port={self.primary.port}", f"--username={SUPERUSER}"),
            *(f"--pgdata={self.standby.data_dir}", "--write-recovery-conf", "--checkpoint=fast"),
            *("--no-sync", "--no-manifest"),
        )
        self.standby.start()
        _wait_for_standbys(self.primary, "*")
        self.await_synchrony()

    def await_synchrony(self) -> None:
        """Returns once the standby has all that the primary has ever shown to anyone."""
        [(written,)] = _ask(self.primary, "select pg_current_wal_lsn()")
        caught_up = f"select from pg_stat_replication where sync_state = 'sync' and flush_lsn >= '{written}'"
        # Asking the standby raises if it has gone, as it does when the run is interrupted.
        eventually(lambda: _ask(self.standby, "select") and _ask(self.primary, caught_up), timeout=120)

    @contextmanager
    def commits_held(self) -> Iterator[None]:
        """Commits wait for the standby, written on the primary but neither visible nor answered."""
        [(pid,)] = _ask(self.standby, "select pid from pg_stat_wal_receiver")
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def is_committing(self, role: str) -> bool:
        """Commits that notify take turns on one lock, so only the first gets as far as the standby."""
        waits = "wait_event in ('SyncRep', 'object')"
        return bool(_ask(self.primary, f"select from pg_stat_activity where usename = '{role}' and {waits}"))

    def promote_standby(self) -> None:
        """Call once the primary has stopped. The new one commits alone until it has a standby."""
        _wait_for_standbys(self.standby, "")
        assert _ask(self.standby, "select pg_promote(wait_seconds => 120)") == [(True,)]
        self.primary, self.standby = self.standby, self.primary


def _url(host: str, ports: list[int]) -> str:
    return f"postgresql://{SUPERUSER}@{','.join(f'{host}:{port}' for port in ports)}/postgres"


def _ask(node: Cluster, statement: str) -> list[Any]:
    with psycopg.connect(node.url(), autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.rownumber is not None else []


def _wait_for_standbys(node: Cluster, names: str) -> None:
    _ask(node, f"alter system set synchronous_standby_names = '{names}'")
    _ask(node, "select pg_reload_conf()")
