"""What a run is to do. Its processes read the plan from the run's folder."""

import os
from pathlib import Path
from typing import Literal

import msgspec

# Short, so that a fault of a few seconds outlasts it.
LEASE = 2
# Those that are never killed. One more is, and has this number and, on PostgreSQL, this role.
PRODUCERS = 2
VICTIM, VICTIM_ROLE = PRODUCERS, "victim"
ENCRYPTION_KEY = "the chaos run's own encryption key"
TENANTS = ("acme", "bolt")
WORKER_TOKEN = "chaos-worker"
FOLDER_VARIABLE = "CHAOS_FOLDER"

# Files whose presence in the folder tells the processes something.
ALL_STRUCK = "all-struck"
DIE_IN_ENQUEUE = "die-in-enqueue"
DISK_FULL = "disk-full"
OUT_OF_TIME = "out-of-time"
WRITE_REFUSED = "write-refused"


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """At least this many jobs and exactly this many faults, over `seconds` if the machine keeps up."""

    database: Literal["postgres", "sqlite"]
    jobs: int
    faults: int
    # How often each producer uses every feature.
    rounds: int
    seconds: float
    # If set, no more jobs are enqueued or faults struck after this many seconds.
    stop_after: float | None = None
    seed: int = 1
    # Whether each worker and producer has a network namespace, whose link is struck too.
    network: bool = False
    sabotage: str | None = None
    # Once the faults are over, jobs are stuck if none ends for this long.
    patience: float = 45.0

    @property
    def time_limit(self) -> float:
        return (self.stop_after or 6 * self.seconds) + 400


class Setting(msgspec.Struct, frozen=True):
    plan: Plan
    server_host: str
    server_ports: list[int]

    def save(self, folder: Path) -> None:
        (folder / "setting.json").write_bytes(msgspec.json.encode(self))


def run_folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])


def publish(folder: Path, what: str, count: int, source: int = 0) -> None:
    """Tell the other processes how far this one has come."""
    draft = folder / f"{what}-{source}.draft"
    draft.write_text(str(count))
    draft.replace(draft.with_suffix(".count"))


def published(folder: Path, what: str) -> int:
    return sum(int(path.read_text()) for path in folder.glob(f"{what}-*.count"))


def load_setting() -> Setting:
    return msgspec.json.decode((run_folder() / "setting.json").read_bytes(), type=Setting)
