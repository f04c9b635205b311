"""The text at `/metrics`. It is read from the database, so it covers all processes together."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

import msgspec
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from oarlock.model.errors import DatabaseUnavailable
from oarlock.model.records import QueueInfo
from oarlock.store.database.database import BACKGROUND_TIMEOUT, Database
from oarlock.store.database.operation import rows
from oarlock.store.reports import depths, rollups, worker_reads
from oarlock.store.reports.queue_stats import QueueStats
from oarlock.store.reports.rollups import MAX_TOTALLED_QUEUES, OTHER_QUEUES
from oarlock.telemetry.meter import BOUNDS, bucket

_HISTOGRAMS = {
    "delay": ("oarlock_job_start_delay_seconds", "From when a job was due until it was claimed."),
    "duration": ("oarlock_job_duration_seconds", "How long attempts ran."),
}


class _Scrape(NamedTuple):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


class Exporter:
    media_type = "text/plain; version=0.0.4"

    def __init__(self, database: Database) -> None:
        self._database = database
        self._stats = QueueStats(database, depths.THOROUGH)
        self._rendering = threading.Lock()

    def render(self) -> bytes:
        """Blocks. An outage gives `oarlock_database_up 0`, so that it does not look like a dead exporter."""
        try:
            with self._rendering:  # so that any number of scrapers take one connection
                metrics = list(self._read())
        except DatabaseUnavailable:
            metrics = []
        up = GaugeMetricFamily("oarlock_database_up", "Whether the database answered.", bool(metrics))
        return generate_latest(_Scrape([up, *metrics]))

    def _read(self) -> Iterator[Metric]:
        totals = self._database.run(rollups.totals(), timeout=BACKGROUND_TIMEOUT)
        # A queue that has emptied must show zeros, and not vanish.
        queues = _bounded(self._stats.queues(also=totals.keys() - {OTHER_QUEUES}))
        yield from _gauges(queues)
        if len(totals) < MAX_TOTALLED_QUEUES:  # so that a queue's first outcome is seen as an increase
            totals = {queue.name: {} for queue in queues} | totals
        yield from _counters(totals)
        alive = sum(
            worker.alive for worker in self._database.run(worker_reads.workers(), timeout=BACKGROUND_TIMEOUT)
        )
        yield GaugeMetricFamily("oarlock_workers", "Live worker processes.", alive)
        for seconds, transactions in self._database.run(rows("horizon_age"), timeout=BACKGROUND_TIMEOUT):
            name, about = "oarlock_vacuum_horizon_age", "The age of what holds vacuum back the furthest."
            yield GaugeMetricFamily(f"{name}_seconds", about, seconds)
            yield GaugeMetricFamily(f"{name}_transactions", about, transactions)


def _bounded(queues: list[QueueInfo]) -> list[QueueInfo]:
    """The deepest queues, and the rest merged as OTHER_QUEUES with the worst value of each gauge."""
    ranked = sorted(queues, key=lambda q: (q.name == OTHER_QUEUES, -q.ready, -q.failed, q.name))
    named, rest = ranked[:MAX_TOTALLED_QUEUES], ranked[MAX_TOTALLED_QUEUES:]
    if not rest:
        return queues
    others = msgspec.structs.replace(
        rest[0],
        name=OTHER_QUEUES,
        **{str(state): sum(getattr(queue, state) for queue in rest) for state in depths.STATES},
        capped=[state for queue in rest for state in queue.capped],
        paused=all(queue.paused for queue in rest),
        oldest_ready_age=max(queue.oldest_ready_age or 0.0 for queue in rest),
        workers=min((queue.workers for queue in rest if queue.ready), default=rest[0].workers),
        unserved_tasks=sorted({task for queue in rest for task in queue.unserved_tasks}),
    )
    return [*named, others]


def _gauges(queues: list[QueueInfo]) -> Iterator[Metric]:
    by_state = ["queue", "state"]
    jobs = GaugeMetricFamily("oarlock_jobs", "Unfinished and failed jobs.", labels=by_state)
    capped = GaugeMetricFamily("oarlock_jobs_capped", "Whether there may be more than that.", labels=by_state)
    for queue in queues:
        for state in depths.STATES:
            jobs.add_metric([queue.name, state], getattr(queue, state))
            capped.add_metric([queue.name, state], state in queue.capped)
    yield from (jobs, capped)

    def gauge(name: str, about: str, values: list[float]) -> Metric:
        family = GaugeMetricFamily(name, about, labels=["queue"])
        for queue, value in zip(queues, values, strict=True):
            family.add_metric([queue.name], value)
        return family

    yield gauge(
        "oarlock_oldest_ready_job_age_seconds",
        "How long the oldest ready job has been due.",
        [queue.oldest_ready_age or 0.0 for queue in queues],
    )
    yield gauge("oarlock_queue_workers", "Live worker processes that serve it.", [q.workers for q in queues])
    yield gauge("oarlock_queue_paused", "Whether it is paused for everyone.", [q.paused for q in queues])
    yield gauge(
        "oarlock_queue_unserved_tasks",
        "Tasks that have ready jobs, and that none of its live workers knows.",
        [len(queue.unserved_tasks) for queue in queues],
    )


def _counters(totals: Mapping[str, Mapping[str, float]]) -> Iterator[Metric]:
    measures = {queue: Counter(totals[queue]) for queue in sorted(totals)}
    outcomes = CounterMetricFamily(
        "oarlock_job_outcomes",
        "Jobs that ended, and attempts that were retried.",
        labels=["queue", "outcome"],
    )
    for queue, values in measures.items():
        for outcome in rollups.OUTCOMES:
            outcomes.add_metric([queue, outcome], values[outcome])
    yield outcomes
    for histogram, (name, about) in _HISTOGRAMS.items():
        family = HistogramMetricFamily(name, about, labels=["queue"])
        for queue, values in measures.items():
            counts = accumulate(values[bucket(histogram, bound)] for bound in BOUNDS)
            buckets = list(zip(map(floatToGoString, BOUNDS), counts, strict=True))
            family.add_metric([queue], buckets, values[f"{histogram}_sum"])
        yield family
