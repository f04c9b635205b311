"""What the documentation promises, as plain Python that shares no code with Oarlock.

It predicts everything but ids, the choice among runnable jobs, and which job gives way in a deadlock. It is
told those, and judges them.
"""

from collections import defaultdict
from dataclasses import dataclass, field

FINAL = ("completed", "failed", "cancelled")
WEEK = 7 * 86400
# Every queue of the test has this policy as its default.
RETRY = {"attempts": 2, "delay": 10, "backoff": "linear", "jitter": 0}
# A rate may hold a job back for this much more than its window.
RATE_MARGIN = 1.02


@dataclass(eq=False)
class Lease:
    remote: bool
    alive: bool = True


@dataclass(eq=False)
class Job:
    id: int
    created_at: float
    parent: int | None = None
    # Besides the final states, "waiting" or "running".
    state: str = "waiting"
    reason: str | None = None
    attempts: int = 0
    crashes: int = 0
    lone_crashes: int = 0
    # Stands for the one claim whose writes count.
    holder: object = None
    lease: Lease | None = None
    cancelling: bool = False
    has_suspended: bool = False
    awaits: int | None = None
    finished_at: float | None = None
    result: object = None
    progress: object = None
    replayed: bool = False
    is_successor: bool = False
    has_been_claimed: bool = False
    # It has left its ordered line, to break a deadlock, until its key is free.
    stands_aside: bool = False
    # A workflow's steps, and the job of each one that was launched, or "done".
    steps: dict | None = None
    launched: dict = field(default_factory=dict)

    def describe(self, request, now):
        self.request = request
        self.task, self.args = request["task"], request.get("args", {})
        self.queue, self.tenant = request.get("queue", "default"), request.get("tenant")
        self.priority, self.key = request.get("priority", 0), request.get("key")
        self.run_at = now + request.get("delay", request.get("debounce", 0))
        self.expires_at = now + request["expires"] if "expires" in request else None
        self.retention = max(request.get("retention", WEEK), request.get("throttle", 0))
        self.limits = {
            (None if limit.get("shared") else self.tenant, limit["name"]): limit
            for limit in request.get("limits", ())
        }
        self.attempts = self.crashes = self.lone_crashes = 0

    @property
    def live(self):
        return self.state not in FINAL

    @property
    def underway(self):
        return self.live and (self.state == "running" or self.has_suspended)


class Model:
    def __init__(self, now, identify):
        """`identify(origin)` gives the id of a job that Oarlock made of its own accord."""
        self.now = now
        self.jobs = {}
        self.paused = set()
        self.overrides = {}
        self._identify = identify
        self._idempotent = {}
        self._throttled = {}
        self._starts = defaultdict(list)
        self._stopped_parents = set()
        self._copies = {}

    def where(self, test):
        return sorted(filter(test, self.jobs.values()), key=lambda job: job.id)

    def _add(self, job_id, request, parent=None):
        job = self.jobs[job_id] = Job(job_id, self.now, parent)
        job.describe(request, self.now)
        return job

    def _holders(self, tenant, key):
        """The key's job that goes first, and the one that a new enqueue would meet."""
        if not key:
            return None, None
        holders = self.where(lambda job: job.live and (job.tenant, job.key) == (tenant, key))
        holders = [job for job in holders if job.state == "running" or not job.cancelling]
        holders.sort(key=lambda job: job.is_successor)
        assert len(holders) <= 2
        if len(holders) == 2:
            return tuple(holders)
        return (holders[0], None) if holders and holders[0].underway else (None, next(iter(holders), None))

    def enqueue(self, request, new_id):
        """Gives the job's id, and whether it is new."""
        tenant, known = request.get("tenant"), set(self.jobs)
        repeat = (tenant, request.get("idempotency_key"))
        throttled, until = self._throttled.get((tenant, request.get("key")), (None, 0))
        if repeat[1] and self._idempotent.get(repeat) in known:
            return self._idempotent[repeat], False
        if "throttle" in request and throttled in known and self.now < until:
            job_id = throttled
        else:
            job_id = self._apply_key(request, new_id).id
        self._idempotent[repeat] = job_id
        return job_id, job_id not in known

    def _apply_key(self, request, new_id):
        tenant, key = request.get("tenant"), request.get("key")
        underway, job = self._holders(tenant, key)
        holder = job or (request.get("key_while") != "waiting" and underway)
        if holder and "debounce" not in request and request.get("on_conflict", "skip") == "skip":
            return holder
        if job:
            self._replace(job, request)
        else:
            assert new_id not in self.jobs, f"job {new_id} should not have answered for {request}"
            job = self._add(new_id, request)
            job.is_successor = bool(underway)
        if "throttle" in request:
            self._throttled[tenant, key] = (job.id, self.now + request["throttle"])
        return job

    def _replace(self, job, request):
        run_at, args, has_failed = job.run_at, job.args, job.attempts > 0
        job.describe(request, self.now)
        job.stands_aside = False  # unless the engine says so again
        if request.get("on_conflict") == "preserve_run_at" and not has_failed:
            job.run_at = run_at
        if "max_wait" in request:
            job.run_at = min(job.run_at, job.created_at + request["max_wait"])
        if name := request.get("append"):
            job.args = job.args | {name: args.get(name, []) + job.args[name]}

    def start_workflow(self, job_id, steps):
        job = self._add(job_id, {"task": "oarlock.workflow", "queue": "oarlock.workflows"})
        job.steps, job.has_suspended, job.attempts = steps, True, 1
        self._advance(job)

    def _advance(self, workflow):
        for name, job_id in workflow.launched.items():
            if job_id != "done":
                state = self.jobs[job_id].state if job_id in self.jobs else "failed"
                if state in ("failed", "cancelled"):
                    self._stopped_parents.add(workflow.id)
                    return self._end(workflow, "failed")
                if state == "completed":
                    workflow.launched[name] = "done"
        done = {name for name, job_id in workflow.launched.items() if job_id == "done"}
        for name, (after, request) in workflow.steps.items():
            if name not in workflow.launched and done.issuperset(after):
                job = self._add(self._identify((workflow.id, name)), request, workflow.id)
                workflow.launched[name] = job.id
        return self._end(workflow, "completed") if len(done) == len(workflow.steps) else None

    def spawn(self, parent, request, new_id):
        self._add(new_id, {"tenant": parent.tenant} | request, parent.id)

    def waits_for(self, job):
        """What keeps a waiting job from being ready, limits aside."""
        if job.steps:
            return "steps"
        if job.awaits:
            return "children"
        if self._holders(job.tenant, job.key)[0] not in (None, job):
            return "key"
        return "time" if job.run_at > self.now else None

    def obstacle(self, job, rate_margin=1.0, users=None):
        """Why a job may not start now, if it may not."""
        if job.state != "waiting":
            return job.state
        if self.paused & {(job.queue, None), (job.queue, job.tenant)}:
            return "a pause"
        users = users or self._users_of_limits()
        full = (name for name in job.limits if not self._admits(name, job, rate_margin, users[name]))
        return self.waits_for(job) or next(full, None)

    def _users_of_limits(self):
        users = defaultdict(list)
        for job in self.where(lambda job: job.limits and job.state not in ("completed", "cancelled")):
            for name, limit in job.limits.items():
                if not (limit.get("ordered") and job.stands_aside):
                    users[name].append(job)
        return users

    def _admits(self, name, job, rate_margin, users):
        limit = job.limits[name] | self.overrides.get(name, {})
        if limit.get("ordered") and next(other for other in users if not other.replayed) is not job:
            return False
        most = 1 if limit.get("ordered") else limit.get("concurrency", float("inf"))
        if sum(other.state == "running" for other in users) >= most:
            return False
        window = limit.get("per", 0) * rate_margin
        return sum(at + window > self.now for at, _ in self._starts[name]) < limit.get("rate", float("inf"))

    def runnable(self):
        users = self._users_of_limits()
        return self.where(lambda job: not self.obstacle(job, RATE_MARGIN, users))

    def start(self, job, holder, lease):
        assert not self.obstacle(job), f"job {job.id} was claimed in spite of: {self.obstacle(job)}"
        job.state, job.holder, job.lease, job.is_successor = "running", holder, lease, False
        job.attempts += 1
        job.has_been_claimed = True
        for name in job.limits:
            self._starts[name].append((self.now, holder))

    def held_by(self, holder):
        return next(iter(self.where(lambda job: job.holder is holder)), None)

    def finish(self, job, how, value=None):
        """`value` is the result, the seconds of a snooze, or the id of the child to wait for."""
        if how not in ("complete", "error", "fail"):
            job.attempts -= 1
        if how in ("hand back", "expire"):
            for name in job.limits:
                self._starts[name] = [start for start in self._starts[name] if start[1] is not job.holder]
        job.crashes += how in ("crash", "crash alone")
        job.lone_crashes += how == "crash alone"
        if job.cancelling:
            self._end(job, "cancelled")
        elif how == "complete":
            job.result = value
            self._end(job, "completed")
        elif how in ("fail", "expire"):
            self._end(job, "failed", "permanent" if how == "fail" else "expired")
        elif how == "error" and job.attempts >= job.request.get("retry", RETRY)["attempts"]:
            self._end(job, "failed", "exhausted")
        elif job.lone_crashes >= 3 or job.crashes >= 20:
            self._end(job, "failed", "crashed")
        else:
            self._wait_again(job, how, value)

    def _wait_again(self, job, how, value):
        if how == "error":
            job.run_at = self.now + job.request.get("retry", RETRY)["delay"] * job.attempts
        elif how == "snooze":
            job.run_at = self.now + value
        elif how == "gather":
            job.awaits, job.has_suspended, job.expires_at = value, True, None
        successor = self._holders(job.tenant, job.key)[1]
        if (
            successor
            and not (job.has_suspended or how in ("release", "hand back"))
            and self._pass_items(job, successor)
        ):
            self._end(job, "cancelled", "superseded")
        else:
            job.state, job.holder, job.lease = "waiting", None, None

    def _pass_items(self, job, successor):
        """No appended item may vanish: a job that cannot pass them on is not superseded."""
        if not (successor.request.get("append") or job.request.get("append")):
            return True
        if job.task == successor.task:
            successor.args = successor.args | {"items": job.args["items"] + successor.args["items"]}
        return job.task == successor.task

    def _end(self, job, state, reason=None):
        job.state, job.reason, job.finished_at = state, reason, self.now
        job.holder = job.lease = job.awaits = job.expires_at = None
        job.cancelling = job.has_suspended = False
        job.stands_aside &= state == "failed"
        if state == "cancelled":
            self._stopped_parents.add(job.id)
        if state == "failed" and (queue := job.request.get("dead_letter")):
            copy = {name: getattr(job, name) for name in ("task", "args", "tenant", "priority")}
            self._copies[job.id] = self._identify((job.id, "copy"))
            self._add(self._copies[job.id], copy | {"queue": queue, "labels": ["copy"]})
        if state != "failed" and job.retention == 0 and not job.parent:
            del self.jobs[job.id]

    def cancel(self, job):
        if job.state == "running" and not (job.lease.remote and job.lease.alive):
            job.cancelling = True
        else:
            self._end(job, "cancelled")

    def mark_cancelled(self, which):
        for job in self.where(lambda job: job.live and which.items() <= vars(job).items()):
            job.cancelling, job.expires_at = True, None

    def delete(self, job):
        if job.live:
            self._end(job, "cancelled")
        self.jobs.pop(job.id, None)

    def retry(self, jobs):
        """Gives how many will run again."""
        for job in sorted(jobs, key=lambda job: -job.id):
            underway, waiting = self._holders(job.tenant, job.key)
            if waiting:
                continue
            self._withdraw_copy(job)
            job.is_successor = bool(underway)
            job.state, job.reason, job.run_at, job.progress = "waiting", None, self.now, None
            job.attempts = job.crashes = job.lone_crashes = 0
            job.stands_aside = False
            job.request = {name: value for name, value in job.request.items() if name != "append"}
        return sum(job.live for job in jobs)

    def replay(self, job):
        dropped = ("key", "delay", "debounce", "expires")
        request = {name: value for name, value in job.request.items() if name not in dropped}
        self._add(self._identify((job.id, "replay")), request | {"args": job.args, "priority": job.priority})
        job.replayed = True
        self._withdraw_copy(job)

    def _withdraw_copy(self, job):
        copy = self.jobs.get(self._copies.pop(job.id, None))
        if copy and copy.state == "waiting":
            self._end(copy, "cancelled", "superseded")

    def catch_up(self):
        """Do what follows from earlier changes, as any worker soon would."""
        for job in self.where(lambda job: job.state == "running" and not job.lease.alive):
            self.finish(job, "error" if job.lease.remote else "crash")
        for job in self.where(lambda job: job.cancelling):
            self.cancel(job)
        self._cancel_orphans()
        for job in self.where(lambda job: job.live and job.steps):
            self._advance(job)
        self._cancel_orphans()
        for job in self.where(lambda job: job.awaits):
            if job.awaits not in self.jobs or not self.jobs[job.awaits].live:
                job.awaits, job.run_at = None, self.now
        for job in self.where(lambda job: job.stands_aside and job.live):
            job.stands_aside = self.waits_for(job) == "key"

    def waited_for_by(self, job):
        """The jobs that must end before this one can."""
        if job.state != "waiting":
            return []
        lines = [name for name, limit in job.limits.items() if limit.get("ordered")]
        ahead = [next((o for o in self._users_of_limits()[name] if not o.replayed), job) for name in lines]
        return [
            *(head for head in ahead if head.id < job.id),
            *self.where(lambda other: other.id == job.awaits or (job.steps and other.parent == job.id)),
            *(holder for holder in self._holders(job.tenant, job.key)[:1] if holder not in (None, job)),
        ]

    def is_deadlocked(self, job):
        reached, new = set(), {job}
        while new:
            new = {other for each in new for other in self.waited_for_by(each)} - reached
            reached |= new
        return job in reached

    def fail_as_deadlocked(self, job):
        assert self.is_deadlocked(job), f"job {job.id} was failed, but its wait could have ended"
        self._end(job, "failed", "deadlock")

    def stand_aside(self, job):
        assert self.is_deadlocked(job), f"job {job.id} lost its place in line for nothing"
        assert any(o.has_been_claimed and job in self.waited_for_by(o) for o in self.jobs.values())
        job.stands_aside = True

    def _cancel_orphans(self):
        while self._stopped_parents:
            parent = self._stopped_parents.pop()
            if parent not in self.jobs or not self.jobs[parent].live:
                for child in self.where(lambda job, parent=parent: job.parent == parent and job.live):
                    self.cancel(child)

    def has_expired(self, job):
        return job.expires_at is not None and job.expires_at <= self.now

    def expire(self):
        for job in self.where(lambda job: job.state == "waiting" and self.has_expired(job)):
            self._end(job, "failed", "expired")

    def prune(self):
        def is_due(job):
            kept = job.live or job.state == "failed" or job.parent in self.jobs
            return not kept and job.finished_at + job.retention <= self.now

        while due := self.where(is_due):
            del self.jobs[due[0].id]
