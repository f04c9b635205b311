"""The workload: a use of each feature, with what the checker must know of it."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from oarlock import Call, Limit, Retry, ScheduleExists, Workflow
from tests.chaos import tasks
from tests.chaos.application import add_row, transaction
from tests.chaos.client import Client, job_number
from tests.chaos.log import Cancelled, Followed, Guard, Offered, Paused, note
from tests.chaos.offering import OUTAGE, Offers, RolledBack, insist
from tests.chaos.plan import TENANTS
from tests.chaos.tasks import app, plain, work

# Limits and keys get new names this often. A wake-up that is lost then leaves a job stuck for
# good, where later traffic under the same name would have covered it up.
EPOCH_SECONDS = 4
POISON_ROUND = 20
PAUSE_SECONDS = 1.5
COSTS = (1, 4, 0, 2, 6)
LANES = 200
MANY_LANES_EVERY = 8
QUEUES = ("default", "red", "blue", "remote")
HTTP_CONFIG = {"max_retries": 1000, "retry_delay_secs": 0}


class Features:
    def __init__(self, number: int, seed: int) -> None:
        self.offers = Offers(number)
        self.rounds = 0
        self._number = number
        self._random = random.Random(f"{seed} producer {number}")
        self._clients = {tenant: Client(f"key-of-{tenant}") for tenant in TENANTS}
        self._tenant = TENANTS[0]
        self._next_round: list[Callable[[], object]] = []
        self._readers: list[threading.Thread] = []
        # These leave nothing for the producer to do later, so it may be killed at any point.
        self._self_contained = [
            self._rates,
            self._costs,
            self._lines,
            self._line_that_continues,
            self._keys,
            self._batches,
            self._transactions,
            self._job_sets,
            self._encrypted,
            self._timed_pause,
        ]
        self._followed_up = [
            self._many_lanes,
            self._limits,
            self._retries,
            self._payments,
            self._graph,
            self._saga,
            self._bookings,
            self._stream,
            self._over_http,
            self._pause,
        ]

    def use_all(self) -> None:
        self.rounds += 1
        features = self._self_contained + self._followed_up
        self._random.shuffle(features)
        for feature in features:
            self._tenant = self._random.choice(TENANTS)
            feature()

    def use_one_that_is_self_contained(self) -> None:
        self._tenant = random.choice(TENANTS)
        random.choice(self._self_contained)()  # unseeded, or each life would begin alike

    def enqueue_plain(self, count: int) -> None:
        self._enqueue("plain", count, plain.bind)

    def follow_up(self) -> None:
        while self._next_round:
            insist(self._next_round.pop())

    def await_readers(self, seconds: float) -> None:
        """A reader whose job is stuck never ends, which the checker reports as that."""
        give_up = time.monotonic() + seconds
        for reader in self._readers:
            reader.join(max(0, give_up - time.monotonic()))

    def create_schedule(self) -> None:
        with suppress(ScheduleExists):
            app.schedules.create(
                f"created-{self._number}",
                "* * * * * *",
                tasks.tick.bind(),
                tenant=TENANTS[self._number],
                catch_up=tasks.EVERY_MISSED,
            )

    def _enqueue(
        self, kind: str, count: int, bind: Callable[[int], Call[Any]], guards: Sequence[Guard] = ()
    ) -> Offered:
        return self.offers.make(kind, count, lambda tags: _ids(map(bind, tags)), guards)

    def _name(self, stem: str) -> str:
        return f"{stem}-{int(time.time() / EPOCH_SECONDS)}"

    def _limit(self, stem: str, *, shared: bool = False, **bounds: Any) -> tuple[Limit, Guard]:
        name = self._name(stem)
        limit = Limit(name, shared=shared, **bounds)
        return limit, Guard(name if shared else f"{self._tenant}/{name}", **bounds)

    def _scattered(self, **options: Any) -> Any:
        """The task `work`, in any queue, group and priority: one limit then spans many lanes and claimers."""
        choice = self._random.choice
        place = {"queue": choice(QUEUES), "group": choice("xyz"), "priority": choice((0, 0, 1))}
        return work.using(tenant=self._tenant, **place, **options)

    def _sometimes(self, chance: float) -> int:
        return int(self._random.random() < chance)

    def _many_lanes(self) -> None:
        """More lanes than a claim looks at. Each job has a key, a group, its limit and a shared one."""
        wide, wide_guard = self._limit("wide", rate=100, concurrency=10, shared=True)
        customer = self._name("customer")
        own_guard = Guard(f"{self._tenant}/{customer}", concurrency=1, spread=LANES)

        def bind(tag: int) -> Call[Any]:
            own = Limit(f"{customer}/{tag % LANES}", concurrency=1)
            options = {
                "key": f"order {tag}",
                "group": own.name,
                "labels": [f"user {tag}"],
                "priority": tag % 7,
            }
            return work.using(tenant=self._tenant, limits=[own, wide], **options).bind(tag, seconds=0.02)

        if self.rounds % MANY_LANES_EVERY == 1:
            self._enqueue("limited", 2 * LANES, bind, [wide_guard, own_guard])

    def _limits(self) -> None:
        pool, pool_guard = self._limit("pool", concurrency=3, shared=True)
        own, own_guard = self._limit("own", concurrency=1)
        for limits, guards in [
            ([pool], [pool_guard]),
            ([own], [own_guard]),
            ([own, pool], [own_guard, pool_guard]),
        ]:
            self._enqueue(
                "limited",
                4,
                lambda tag, limits=limits: self._scattered(limits=limits).bind(tag, seconds=0.05),
                guards,
            )
        stubborn = tasks.stubborn.using(tenant=self._tenant, limits=[pool])
        offered = self._enqueue("limited", 1, lambda tag: stubborn.bind(tag, 0.9), [pool_guard])
        self._cancel_sometimes(offered)

    def _rates(self) -> None:
        limit, guard = self._limit("rate", rate=5, shared=True)
        self._enqueue("rated", 4, lambda tag: self._scattered(limits=[limit]).bind(tag), [guard])

    def _costs(self) -> None:
        stem, bounds = self._random.choice([("memory", {"concurrency": 6}), ("tokens", {"rate": 12})])
        guard = Guard(self._name(stem), costs=COSTS, **bounds)

        def bind(tag: int) -> Call[int]:
            limit = Limit(guard.name, shared=True, cost=guard.cost_of(tag), **bounds)
            return self._scattered(limits=[limit]).bind(tag, seconds=0.05, failures=self._sometimes(0.1))

        self._enqueue("costly", len(COSTS), bind, [guard])

    def _lines(self) -> None:
        limit, guard = self._limit("line", ordered=True)

        def bind(tag: int) -> Call[int]:
            return self._scattered(limits=[limit]).bind(tag, seconds=0.01, failures=self._sometimes(0.2))

        def send(tags: range) -> list[int]:
            with transaction() as tx:
                ids = _ids(map(bind, tags), tx)
                time.sleep(0.02)  # so that the other producer's higher ids may commit first
            return ids

        self.offers.make("ordered", 4, send, [guard])

    def _line_that_continues(self) -> None:
        guard = Guard(self._name("loose-line"), ordered=True)
        limits = [Limit(guard.name, ordered=True, shared=True, on_failure="continue")]
        doomed = work.using(tenant=self._tenant, limits=limits, retry=Retry(attempts=2, delay=0.05))
        self._enqueue("failing in line", 1, lambda tag: doomed.bind(tag, failures=2), [guard])
        self._enqueue("ordered", 2, lambda tag: self._scattered(limits=limits).bind(tag), [guard])

    def _keys(self) -> None:
        key = self._name("key")
        guards = [Guard(f"{self._tenant}/{key}", concurrency=1)]
        for kind, options in self._random.sample(
            [
                ("keyed", {}),
                ("keyed", {"key_while": "waiting"}),
                ("replacing", {"on_conflict": "replace"}),
                ("replacing", {"on_conflict": "preserve_run_at"}),
                ("replacing", {"debounce": 0.1}),
            ],
            3,
        ):
            task, failures = self._scattered(key=key, **options), self._sometimes(0.3)
            self._enqueue(kind, 1, lambda tag, t=task, n=failures: t.bind(tag, "", 0.2, n), guards)

    def _batches(self) -> None:
        limit, guard = self._limit("batches", concurrency=6)
        self._enqueue("batched", 10, tasks.batched.using(tenant=self._tenant, limits=[limit]).bind, [guard])

    def _retries(self) -> None:
        self._enqueue("flaky", 2, lambda tag: self._scattered().bind(tag, failures=2))
        doomed = work.using(retry=Retry(attempts=2, delay=0.1), dead_letter="dead")
        self._enqueue("doomed", 1, lambda tag: doomed.bind(tag, failures=2))
        self._enqueue("hesitant", 1, tasks.hesitant.bind)
        self._enqueue("fleeting", 4, plain.using(retention=self._random.choice((0, 1))).bind)
        delayed = self._scattered(delay=self._random.uniform(0.1, 1.0))
        self._cancel_sometimes(self._enqueue("delayed", 1, lambda tag: delayed.bind(tag, seconds=0.5)), 1.0)
        if self._number == 0 and self.rounds == POISON_ROUND:
            self._enqueue("poison", 1, tasks.poison.bind)

    def _transactions(self) -> None:
        for commits in (True, False):

            def send(tags: range, commits: bool = commits) -> list[int]:
                with transaction() as tx:
                    for tag in tags:
                        add_row(tx, "orders", tag)
                    ids = _ids(map(plain.using(tenant=self._tenant).bind, tags), tx)
                    if not commits:
                        time.sleep(0.01)
                        tx.rollback()
                if not commits:
                    raise RolledBack
                return ids

            self.offers.make("ordering", 5, send)

    def _payments(self) -> None:
        def bind(tag: int) -> Call[int]:
            return tasks.pay.bind(tag, self._random.uniform(0, 0.8), self._sometimes(0.3))

        self._cancel_sometimes(self._enqueue("payment", 3, bind))

    def _graph(self) -> None:
        def start(tags: range) -> list[int]:
            [tag] = tags
            flow = Workflow("graph", metadata={"tag": tag})
            first = flow.add("first", work.bind(tag, "first", failures=self._sometimes(0.3)))
            far = flow.add("far", work.using(queue="remote").bind(tag, "far"), after=[first])
            fan = flow.map(
                "fan", work, over=["fan-0", "fan-1"], item="part", args={"tag": tag}, after=[first]
            )
            flow.add("last", work.using(group="x").bind(tag, "last"), after=[far, fan])
            return [app.start(flow, tenant=self._tenant).id]

        self._cancel_sometimes(self.offers.make("graph", 1, start))

    def _saga(self) -> None:
        def start(tags: range) -> list[int]:
            call = tasks.saga.using(tenant=self._tenant, idempotency_key=f"saga-{tags[0]}").bind(tags[0])
            return insist(lambda: _ids([call]))

        offered = self.offers.make("saga", 1, start)
        self._next_round.append(lambda: app.signal(offered.ids[0], "go", offered.first_tag))
        self._cancel_sometimes(offered)

    def _bookings(self) -> None:
        for kind in ("booking", "failing booking"):
            task, args = tasks.booking.using(tenant=self._tenant), (self._name("desk"), kind != "booking")
            offered = self._enqueue(kind, 1, lambda tag, task=task, args=args: task.bind(tag, *args))
            self._cancel_sometimes(offered, 0.5 if kind == "booking" else 0)

    def _job_sets(self) -> None:
        kind = self._random.choice(("set", "set", "failing set"))

        def send(tags: range) -> list[int]:
            [tag] = tags
            callbacks = {"on_end": work.bind(tag, "end"), "on_success": work.bind(tag, "success")}
            with transaction() as tx:
                set_id = app.job_sets.create(str(tag), **callbacks, tenant=self._tenant, tx=tx).id
                members = [
                    tasks.opener.using(job_set=set_id, tenant=self._tenant).bind(tag, "opener"),
                    self._scattered(job_set=set_id).bind(tag, "flaky", failures=1),
                ]
                if kind == "failing set":
                    members.append(
                        work.using(job_set=set_id, tenant=self._tenant, retry=Retry(attempts=1)).bind(
                            tag, "bad", failures=1
                        )
                    )
                _ids(members, tx)
            return [set_id]

        self.offers.make(kind, 1, send)

    def _stream(self) -> None:
        def follow(job_id: int) -> None:
            values: list[Any] = []
            insist(lambda: values.extend(app.jobs.handle(job_id).stream(after=len(values))))
            note(Followed(job_id, values))

        for job_id in self._enqueue("streaming", 1, tasks.talk.using(tenant=self._tenant).bind).ids:
            self._readers.append(threading.Thread(target=follow, args=(job_id,), daemon=True))
            self._readers[-1].start()

    def _encrypted(self) -> None:
        self._enqueue(
            "encrypted", 2, lambda tag: self._scattered(encrypt=True).bind(tag, failures=self._sometimes(0.3))
        )

    def _over_http(self) -> None:
        post = self._clients[self._tenant].post

        def job(task: str, queue: str, **payload: object) -> dict[str, object]:
            return {"task_name": task, "payload": payload, "config": HTTP_CONFIG | {"queue": queue}}

        def send_many(tags: range) -> list[int]:
            jobs = [job("work", self._random.choice(QUEUES), tag=tag) for tag in tags]
            return [job_number(uuid) for uuid in post("/jobs/batch", {"jobs": jobs})["job_ids"]]

        def send_twice(tags: range) -> list[int]:
            body, key = job("work", "remote", tag=tags[0], late=True), {"Idempotency-Key": str(tags[0])}
            post("/jobs", body, key)
            return [job_number(post("/jobs", body, key)["job_id"])]

        self.offers.make("posted", 6, send_many)
        self.offers.make("late", 1, send_twice)

    def _pause(self) -> None:
        if self._sometimes(0.1):
            queue, tenant = self._random.choice(("bulk", *QUEUES)), self._tenant
            insist(lambda: app.queues.pause(queue, tenant=tenant))
            self._next_round.append(lambda: app.queues.resume(queue, tenant=tenant))

    def _timed_pause(self) -> None:
        """Nothing resumes it. It has a tenant to itself, so that no other pause replaces it."""
        tenant, queue = f"guest-{self.offers.next_tag}", self._random.choice(QUEUES[:-1])
        pause, from_a_task = self._random.choice(
            [
                (partial(app.limits.pause, "endpoint", tenant=tenant), {"limit": "endpoint"}),
                (partial(app.queues.pause, queue, tenant), {"queue": True, "tenant": True}),
                (partial(app.tenants.pause, tenant), {"tenant": True}),
            ]
        )
        place = {"tenant": tenant, "queue": queue, "limits": [Limit("endpoint", concurrency=2)]}
        guard = Guard(tenant, concurrency=2)
        throttled = tasks.throttled.using(**place)
        self._enqueue("throttled", 2, lambda tag: throttled.bind(tag, from_a_task), [guard])
        if self._sometimes(0.7):  # or else the tasks' own pause is the one that must end
            until = time.time() + PAUSE_SECONDS
            insist(lambda: pause(duration=PAUSE_SECONDS))
            note(Paused(guard, time.time(), until))
        self._enqueue("limited", 2, work.using(**place).bind, [guard])

    def _cancel_sometimes(self, offered: Offered, chance: float = 0.2) -> None:
        def cancel() -> None:
            try:
                answer = app.jobs.handle(offered.ids[0]).cancel()
            except OUTAGE:
                answer = None
            note(Cancelled(offered.first_tag, answer))

        if offered.ids and self._sometimes(chance):
            self._next_round.append(cancel)


def _ids(calls: Any, tx: object = None) -> list[int]:
    return [job.id for job in app.enqueue_many(calls, tx=tx)]
