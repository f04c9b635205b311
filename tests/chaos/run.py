"""One run, from an empty database to its figures."""

import math
import random
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec

from oarlock import App
from tests.chaos import checker, faults, sabotage
from tests.chaos.application import TABLES, connect, oarlock_table
from tests.chaos.evidence import Evidence, collect
from tests.chaos.fleet import Fleet, address_of
from tests.chaos.log import Began
from tests.chaos.network import Network
from tests.chaos.offering import OUTAGE, T
from tests.chaos.plan import ALL_STRUCK, ENCRYPTION_KEY, OUT_OF_TIME, PRODUCERS, Plan, publish, published
from tests.chaos.replication import Pair

TICK = 0.05
# The kinds of offer whose jobs neither fail nor suspend on purpose.
RUN_ONCE = ("plain", "ordering", "fleeting", "limited", "rated", "delayed", "posted")


class Figures(msgspec.Struct, kw_only=True):
    plan: Plan
    # Those that ran, or were left in the database.
    jobs: int
    runs: int
    # Runs after the first, among the jobs that were meant to run once.
    reruns: int
    # Calls to enqueue, by what became of them.
    enqueues: dict[str, int]
    faults: dict[str, int]
    # By check.
    cases: dict[str, int]
    violations: dict[str, list[str]]
    seconds: float


class Overdue(Exception):
    pass


def run(plan: Plan, folder: Path, say: Callable[[str], object] = lambda _: None) -> Figures:
    """`folder` must be empty, and is left holding the logs."""
    began = time.monotonic()
    source = sabotage.source_for(plan.sabotage, folder)
    with ExitStack() as stack:
        network = stack.enter_context(Network()) if plan.network else None
        if plan.database == "postgres":
            pair = stack.enter_context(Pair(address_of(network and network.hub)))
            urls = [pair.proxied_url, pair.direct_url]
        else:
            urls = [f"sqlite:///{folder}/jobs.db"] * 2
        _create_tables(urls[1])
        app = stack.enter_context(closing(App(urls[1], migrate=False, encryption_keys=[ENCRYPTION_KEY])))
        with Fleet(plan, urls, source, folder, network) as fleet:

            def kinds_of_fault() -> list[list[faults.Fault]]:
                kinds = faults.process_faults(fleet, folder) + (
                    faults.network_faults(network) if network else []
                )
                if plan.database == "postgres":
                    return kinds + faults.postgres_faults(pair, fleet.victims[0], network)
                return kinds + faults.sqlite_faults(urls[1], folder)

            fleet.start_workers_and_servers()
            if plan.database == "postgres" and plan.faults:
                pair.build_standby()
            conductor = _Conductor(plan, fleet, app, urls[1], say)
            occurrences, deaths = conductor.conduct(folder, kinds_of_fault)
        say("checking")
        evidence = collect(app, urls[1], folder, occurrences, deaths)
    return _figures(plan, evidence, conductor.struck, began)


def _create_tables(url: str) -> None:
    with closing(connect(url)) as connection:
        for table in TABLES:
            connection.execute(f"create table {table} (tag bigint not null)")
        connection.commit()


class _Conductor:
    def __init__(self, plan: Plan, fleet: Fleet, app: App, url: str, say: Callable[[str], object]) -> None:
        self._plan = plan
        self._fleet = fleet
        self.struck: Counter[str] = Counter()
        self._app = app
        self._url = url
        self._say = say
        self._deadline = time.monotonic() + plan.time_limit
        self._stop_at = time.monotonic() + (plan.stop_after or math.inf)

    def conduct(
        self, folder: Path, kinds_of_fault: Callable[[], list[list[faults.Fault]]]
    ) -> tuple[dict[str, range], list[str]]:
        """Gives the occurrences of the schedules, and whatever cut the run short."""
        try:
            self._until(self._fleet.has_started, "the fleet to start")
            self._fleet.start_producers()
            with faults.Storm(kinds_of_fault(), self._plan.seed) as storm:
                self.struck = storm.struck
                self._strike(storm, folder)
            (folder / ALL_STRUCK).touch()
            self._until(
                lambda: self._fleet.producers_are_done() or time.monotonic() > self._stop_at, "the producers"
            )
            (folder / OUT_OF_TIME).touch()
            self._until(self._fleet.producers_are_done, "the producers to finish")
            self._say("draining")
            occurrences = self._stop_schedules()
            self._drain()
        except Overdue as error:
            return {}, self._fleet.deaths() or [str(error)]
        return occurrences, self._fleet.deaths()

    def _until(self, condition: Callable[[], object], what: str) -> None:
        while not condition():
            self._wait(TICK, what)

    def _wait(self, seconds: float, what: str) -> None:
        if self._fleet.deaths() or time.monotonic() > self._deadline:
            raise Overdue(f"the run's time ran out while it waited for {what}")
        time.sleep(seconds)

    def _insist(self, call: Callable[[], T]) -> T:
        while True:
            try:
                return call()
            except OUTAGE:
                self._wait(TICK, "the database")

    def _strike(self, storm: faults.Storm, folder: Path) -> None:
        """Faults and jobs keep step with each other, so that they mix alike on a slow machine."""
        plan, wanted = self._plan, self._plan.faults
        gaps = random.Random(f"{plan.seed} gaps")
        while (dealt := storm.count_dealt()) < wanted or storm.struck.total() < dealt:
            jobs = published(folder, "jobs")
            if time.monotonic() > self._stop_at:
                wanted = 0
            if dealt < wanted and dealt / plan.faults <= jobs / plan.jobs and (kind := storm.strike()):
                publish(folder, "faults", dealt + 1)
                self._say(f"fault {dealt + 1}, after {jobs:,} jobs: {kind}")
                self._wait(gaps.uniform(0, 1.5) * plan.seconds / plan.faults, "the faults")
            else:
                self._wait(TICK, "the faults")

    def _stop_schedules(self) -> dict[str, range]:
        schedules, calm = self._app.schedules, int(time.time())
        give_up = time.monotonic() + self._plan.patience

        def caught_up() -> bool:
            found = self._insist(schedules.list)
            fired = [each for each in found if each.last_due_at and each.last_due_at.timestamp() >= calm]
            return len(fired) > PRODUCERS or time.monotonic() > give_up

        self._until(caught_up, "the schedules to catch up")
        occurrences = {}
        for each in self._insist(schedules.list):
            paused = self._insist(lambda each=each: schedules.pause(each.id))
            last = max(calm, int(paused.last_due_at.timestamp()) if paused.last_due_at else 0)
            occurrences[each.name] = range(int(each.created_at.timestamp()) + 1, last + 1)
        return occurrences

    def _drain(self) -> None:
        fewest, give_up = float("inf"), 0.0
        while unfinished := self._insist(self._count_unfinished):
            if unfinished < fewest:
                fewest, give_up = unfinished, time.monotonic() + self._plan.patience
            elif time.monotonic() > give_up:
                return
            self._wait(5 * TICK, f"{unfinished} jobs to end")

    def _count_unfinished(self) -> int:
        with closing(connect(self._url)) as connection:
            return connection.execute(f"select count(*) from {oarlock_table(self._url, 'job')}").fetchone()[0]


def _figures(plan: Plan, evidence: Evidence, struck: Counter[str], began: float) -> Figures:
    findings = checker.check(evidence)
    repeated = [runs for runs in evidence.runs.values() if len(runs) > 1]
    return Figures(
        plan=plan,
        jobs=len(evidence.jobs.keys() | evidence.runs.keys()),
        runs=len(evidence.of_type(Began)),
        reruns=sum(len(runs) - 1 for runs in repeated if evidence.offer_of(runs[0].tag).kind in RUN_ONCE),
        enqueues=dict(Counter(offer.fate for offer in evidence.offers)),
        faults=dict(struck),
        cases={name: finding.cases for name, finding in findings.items()},
        violations={name: finding.violations for name, finding in findings.items() if finding.violations},
        seconds=round(time.monotonic() - began, 1),
    )
