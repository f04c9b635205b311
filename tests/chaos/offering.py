"""Making calls that may get no answer, and logging what became of each."""

import os
import random
import signal
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import psycopg

from oarlock import DatabaseUnavailable
from tests.chaos.client import NoAnswer
from tests.chaos.log import Fate, Guard, Offered, note
from tests.chaos.plan import DIE_IN_ENQUEUE, VICTIM, publish, published, run_folder

T = TypeVar("T")

# Anything else that reaches a producer ends it, and fails the run.
OUTAGE = (
    DatabaseUnavailable,
    NoAnswer,
    psycopg.OperationalError,
    psycopg.errors.IdleInTransactionSessionTimeout,
    sqlite3.OperationalError,
)
OUTAGE_PAUSE = 0.1
TAGS_EACH = 10**9
# A producer that is killed takes this many tags with it.
TAGS_A_LIFE = 10**6


class RolledBack(Exception):
    pass


def insist(call: Callable[[], T]) -> T:
    while True:
        try:
            return call()
        except OUTAGE:
            time.sleep(OUTAGE_PAUSE)


class Offers:
    def __init__(self, producer: int) -> None:
        self._is_victim = producer == VICTIM
        lives = published(run_folder(), f"lives{producer}")
        publish(run_folder(), f"lives{producer}", lives + 1)
        self.next_tag = producer * TAGS_EACH + lives * TAGS_A_LIFE
        # How many different jobs have been acknowledged, at the least.
        self.jobs = 0

    def make(
        self, kind: str, count: int, send: Callable[[range], list[int]], guards: Sequence[Guard] = ()
    ) -> Offered:
        """`send` enqueues a job for each tag, and gives their ids."""
        tags = range(self.next_tag, self.next_tag + count)
        self.next_tag += count
        ids: list[int] = []
        fate: Fate = "acknowledged"
        asked_at = time.time()
        note(Offered(kind, tags.start, count, "unknown", [], list(guards), asked_at, asked_at))
        if self._is_victim and (run_folder() / DIE_IN_ENQUEUE).exists():
            threading.Timer(random.uniform(0, 0.01), os.kill, [os.getpid(), signal.SIGKILL]).start()
        try:
            ids = send(tags)
        except RolledBack:
            fate = "rolled back"
        except OUTAGE:
            fate = "unknown"
        offered = Offered(kind, tags.start, count, fate, ids, list(guards), asked_at, time.time())
        if fate == "unknown":
            time.sleep(OUTAGE_PAUSE)
        else:
            note(offered)
        if kind not in ("keyed", "replacing"):
            self.jobs += len(ids)
        return offered
