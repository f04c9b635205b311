"""A producer: rounds that use every feature, topped up with plain jobs to keep the planned pace."""

import math
import os
import time

from tests.chaos.application import oarlock_table, transaction
from tests.chaos.features import Features
from tests.chaos.offering import insist
from tests.chaos.plan import (
    ALL_STRUCK,
    OUT_OF_TIME,
    PRODUCERS,
    VICTIM,
    Plan,
    load_setting,
    publish,
    published,
    run_folder,
)
from tests.chaos.tasks import app

PAUSE = 0.25
# Once the planned rounds are over, more follow at this interval for as long as the faults last.
EXTRA_ROUND_SECONDS = 2.0
MAX_BULK = 5000
# Producers hold back at these backlogs, so that jobs run among the faults and not after them.
BULK_BACKLOG = 30_000
OTHER_BACKLOG = 900
# Jobs are enqueued no further than this many faults ahead of their share.
FAULTS_AHEAD = 5


def main(number: str) -> None:
    plan = load_setting().plan
    features = Features(int(number), plan.seed)
    insist(app.migrate)
    if int(number) == VICTIM:
        _produce_until_killed(features)
    else:
        _produce(features, int(number), plan)


def _produce(features: Features, number: int, plan: Plan) -> None:
    insist(features.create_schedule)
    offers, share = features.offers, plan.jobs / PRODUCERS
    began = last_round = time.monotonic()
    while offers.jobs < share or features.rounds < plan.rounds or not _all_struck():
        if (run_folder() / OUT_OF_TIME).exists():
            break
        features.follow_up()
        faults = published(run_folder(), "faults") + FAULTS_AHEAD
        due = min(1.0, (time.monotonic() - began) / plan.seconds, faults / max(plan.faults, 1))
        bulk, others = insist(_backlogs)
        extra = due == 1 and time.monotonic() > last_round + EXTRA_ROUND_SECONDS
        if others < OTHER_BACKLOG and (features.rounds < due * plan.rounds or extra):
            features.use_all()
            last_round = time.monotonic()
        if bulk < BULK_BACKLOG and (count := min(math.ceil(due * share) - offers.jobs, MAX_BULK)) > 0:
            features.enqueue_plain(count)
        publish(run_folder(), "jobs", offers.jobs, number)
        time.sleep(PAUSE)
    features.follow_up()
    features.await_readers(plan.patience)


def _produce_until_killed(features: Features) -> None:
    while not _all_struck():
        if insist(_backlogs)[1] < OTHER_BACKLOG / 2:
            features.use_one_that_is_self_contained()
        features.enqueue_plain(20)
        time.sleep(2 * PAUSE)


def _all_struck() -> bool:
    return (run_folder() / ALL_STRUCK).exists()


def _backlogs() -> tuple[int, int]:
    table = oarlock_table(os.environ["OARLOCK_DATABASE_URL"], "job")
    with transaction() as tx:
        counts = dict(tx.execute(f"select queue = 'bulk', count(*) from {table} group by 1").fetchall())
    return counts.get(True, 0), counts.get(False, 0)
