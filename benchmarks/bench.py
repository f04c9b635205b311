"""What a scenario is given: databases, sizes, and a way to take turns between systems."""

import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from benchmarks import environments
from benchmarks.databases import Database, PostgresDatabase, RedisDatabase, SqliteDatabase
from benchmarks.processes import run_driver
from benchmarks.systems import System
from tests.support.cluster import Cluster

T = TypeVar("T")

# Commits stay durable. The WAL is roomy so that a checkpoint does not land in one system's trial by chance.
SERVER_SETTINGS = {
    "fsync": "on",
    "synchronous_commit": "on",
    "shared_buffers": "1GB",
    "max_wal_size": "8GB",
    "max_connections": 200,
}


class Bench(ExitStack):
    def __init__(
        self, *, rounds: int, scale: float, only: frozenset[str], show: Callable[[str, float | None], None]
    ) -> None:
        super().__init__()
        self.rounds = rounds
        self.scale = scale
        self.versions: dict[str, str] = {}
        self._only = only
        self._show = show
        self._templates: dict[tuple[str, str, str, int], Database] = {}

    def scaled(self, count: int) -> int:
        """A full-scale count, adjusted by `--scale`."""
        return max(2, round(count * self.scale))

    def chosen(self, *systems: System) -> list[System]:
        """Those of the systems that `--only` lets run."""
        return [system for system in systems if not self._only or system.name in self._only]

    def status(self, activity: str, fraction_done: float | None = None) -> None:
        self._show(activity, fraction_done)

    def compare(self, systems: Iterable[System], trial: Callable[[System], T]) -> dict[str, list[T]]:
        """Run one trial on each chosen system in every round, and return the outcomes by label."""
        return self.interleave({each.label: functools.partial(trial, each) for each in self.chosen(*systems)})

    def interleave(self, trials: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
        """Run every trial once a round. Each round starts one further on, so that none always goes first."""
        labels = list(trials)
        turns = [
            (number, labels[(number + offset) % len(labels)])
            for number in range(self.rounds)
            for offset in range(len(labels))
        ]
        outcomes: dict[str, list[T]] = {label: [] for label in labels}
        for done, (number, label) in enumerate(turns):
            self.status(f"round {number + 1} of {self.rounds}: {label}", done / len(turns))
            outcomes[label].append(trials[label]())
        return outcomes

    @contextmanager
    def database(self, system: System, jobs: int = 0) -> Iterator[Database]:
        """A fresh database with the system's schema and a vacuumed, analysed backlog of `jobs`."""
        database = self._template(system, jobs).copy()
        yield database
        # After an error the whole server is about to go, and after Ctrl-C it has gone already.
        database.drop()

    def _template(self, system: System, jobs: int) -> Database:
        """Backlogs take longer to enqueue than to drain, so each is built once and copied."""
        self.versions[system.name] = system.version()
        if system.runtime == "node":
            self.versions["node"] = environments.node_version()
        key = (system.name, system.engine, system.driver, jobs)
        if key not in self._templates:
            template = self._new_database(system.engine)
            run_driver(system, template, "install")
            if jobs:
                run_driver(system, template, "bulk", jobs=jobs, batch=5000)
            template.settle()
            self._templates[key] = template
        return self._templates[key]

    def _new_database(self, engine: str) -> Database:
        if engine == "sqlite":
            return SqliteDatabase(self._scratch)
        if engine == "redis":
            server = RedisDatabase(self._scratch, self)
            with server.connect() as client:
                self.versions["redis"] = client.info()["redis_version"]
            return server
        database = PostgresDatabase(self.cluster)
        with database.connect() as connection:
            self.versions["postgresql"] = connection.info.parameter_status("server_version")
        return database

    @functools.cached_property
    def cluster(self) -> Cluster:
        return self.enter_context(Cluster(SERVER_SETTINGS, environments.postgresql_bindir()))

    @functools.cached_property
    def _scratch(self) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="oarlock-bench-")))
