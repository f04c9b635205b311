"""The systems under test. How each is configured is in its driver."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Literal, Self

from benchmarks import environments

ROOT = environments.HOME.parent


@dataclass(frozen=True)
class System:
    name: str
    """Names its file in `peers/`, its driver, and the system itself in `--only`."""

    unfinished: str
    """A query that returns a row as long as any job is unfinished, or a Lua script that counts them."""

    engine: Literal["postgresql", "sqlite", "redis"] = "postgresql"
    runtime: Literal["python", "node"] = "python"
    qualifier: str = ""
    options: Mapping[str, object] = field(default_factory=dict)

    driver: str = ""
    """The module to run, where it is not the usual one in `drivers/`."""

    @property
    def label(self) -> str:
        return f"{self.name}, {self.qualifier}" if self.qualifier else self.name

    def variant(self, qualifier: str, **options: object) -> Self:
        """The same system under another label, with options for its driver."""
        return replace(self, qualifier=qualifier, options={**self.options, **options})

    def version(self) -> str:
        if self.name == "oarlock":
            return metadata.version("oarlock")
        pin = environments.requirements(self.name).read_text().split()[0]
        return re.split("==|@", pin)[-1]

    def launcher(self) -> tuple[list[str], Path]:
        """The command that starts its driver, and where to run it. Installs the system if need be."""
        if self.runtime == "node":
            script = environments.HOME / "drivers" / f"{self.driver or self.name}.mjs"
            return [str(environments.node()), str(script)], environments.node_project_with(self.name)
        python = sys.executable if self.name == "oarlock" else str(environments.python_with(self.name))
        return [python, "-m", f"benchmarks.drivers.{self.driver or self.name}"], ROOT


# Each query looks at the newest jobs first where it can, so that it need not wade through dead rows.
OARLOCK = System("oarlock", "select 1 from oarlock.job order by id desc limit 1")
OARLOCK_SQLITE = System("oarlock", "select 1 from oarlock_job limit 1", engine="sqlite")
GRAPHILE_WORKER = System(
    "graphile-worker", "select 1 from graphile_worker._private_jobs order by id desc limit 1", runtime="node"
)
PG_BOSS = System(
    "pg-boss",
    "select 1 from pgboss.job where name = 'job' and state in ('created', 'retry', 'active') limit 1",
    runtime="node",
)
PGQUEUER = System("pgqueuer", "select 1 from pgqueuer order by id desc limit 1")
PROCRASTINATE = System(
    "procrastinate", "select 1 from procrastinate_jobs where status in ('todo', 'doing') limit 1"
)
HUEY = System("huey", "select 1 from task limit 1", engine="sqlite")
BULLMQ = System(
    "bullmq",
    "return redis.call('llen', 'bull:job:wait') + redis.call('llen', 'bull:job:active')",
    "redis",
    "node",
)
CELERY = System("celery", "return redis.call('llen', 'celery') + redis.call('hlen', 'unacked')", "redis")
DRAMATIQ = System("dramatiq", "return redis.call('hlen', 'dramatiq:default.msgs')", "redis")
# Asked only once the last job has started, when every job has been delivered.
TASKIQ = System("taskiq", "return redis.call('xpending', 'taskiq', 'taskiq')[1]", "redis")

POSTGRESQL_PEERS = (GRAPHILE_WORKER, PG_BOSS, PGQUEUER, PROCRASTINATE)
REDIS_PEERS = (BULLMQ, CELERY, DRAMATIQ, TASKIQ)
