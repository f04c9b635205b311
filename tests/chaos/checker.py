"""The promises, as checks on the evidence. Each yields one verdict for every case it examines."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tests.chaos.evidence import Evidence, Stored
from tests.chaos.log import Began, Followed, Misanswered, Paused, Saw, Stepped, Streamed, Ticked, Undid, Wrote

# None for a case that is in order, and else what is wrong with it.
Verdicts = Iterator[str | None]

FINAL = ("completed", "failed", "cancelled")
# Offers of these kinds may be answered with another offer's job, or lose theirs to a later one.
KEYED = ("keyed", "replacing")
# Why each job that is meant to fail does, by its offer's kind and its part.
FAILURES = {
    ("doomed", ""): "exhausted",
    ("poison", ""): "crashed",
    ("failing in line", ""): "exhausted",
    ("failing booking", ""): "permanent",
    ("failing set", ""): "member_failed",
    ("failing set", "bad"): "exhausted",
}
# Their own jobs run no task.
CONTAINERS = ("graph", "set", "failing set")
MEMBERS = ("opener", "flaky", "late")
# The other jobs that an offer leads to, and those that each must wait for.
PARTS = {
    "graph": {
        "first": (),
        "far": ("first",),
        "fan-0": ("first",),
        "fan-1": ("first",),
        "last": ("far", "fan-0", "fan-1"),
    },
    "saga": {"near": (), "far": ()},
    "payment": {"receipt": ()},
    "doomed": {"copy": ()},
    "failing booking": {"undo": ()},
    "set": {**dict.fromkeys(MEMBERS, ()), "end": MEMBERS, "success": MEMBERS},
    "failing set": {**dict.fromkeys(MEMBERS, ()), "bad": (), "end": MEMBERS},
}


def lost(evidence: Evidence) -> Verdicts:
    """An acknowledged job is there, and one that completed did run."""
    for offer in evidence.offers:
        for tag, job_id in zip(offer.tags, offer.ids, strict=False):
            job = evidence.jobs.get(job_id)
            if job is None:
                pruned = offer.kind == "fleeting" and job_id in evidence.runs
                yield None if pruned else f"{offer.kind} job {job_id} was acknowledged, and is gone"
            elif job.tag != tag and offer.kind not in KEYED:
                yield f"{job} was acknowledged with the tag {tag}, and has {job.tag}"
            elif job.state == "completed" and offer.kind not in CONTAINERS:
                ran = any(
                    run.claim == job.result and run.tag == job.tag for run in evidence.runs.get(job_id, ())
                )
                yield None if ran else f"{job} has a result that no run gave"
            else:
                yield None


def endings(evidence: Evidence) -> Verdicts:
    """A job fails or is cancelled only if it was meant to, and always if it was."""
    for job in evidence.jobs.values():
        if job.state in FINAL:
            yield None if _ended_rightly(job, evidence) else f"{job} should not have ended so"


def _ended_rightly(job: Stored, evidence: Evidence) -> bool:
    if job.tag is None:
        return job.state == "completed"
    kind = evidence.offer_of(job.tag).kind
    if reason := FAILURES.get((kind, job.part)):
        return (job.state, job.reason) == ("failed", reason)
    cancelled = evidence.cancellations.get(job.tag, False)
    if job.state == "cancelled":
        return cancelled is not False or (kind in KEYED and job.reason == "superseded")
    return job.state == "completed" and not (cancelled and not job.part)


def rolled_back(evidence: Evidence) -> Verdicts:
    """A job exists, or ever ran, if and only if its transaction committed."""
    ran = {run.tag for run in evidence.of_type(Began)}
    for offer in evidence.offers:
        if offer.kind in KEYED or (offer.fate == "acknowledged" and offer.kind != "ordering"):
            continue
        existing = [tag for tag in offer.tags if tag in ran or tag in evidence.tagged]
        if offer.fate == "rolled back" and existing:
            yield f"the jobs tagged {existing} were rolled back, and exist or ran"
        elif 0 < len(existing) < offer.count:
            yield f"only {len(existing)} of the {offer.count} jobs from tag {offer.first_tag} exist"
        elif offer.kind == "ordering" and existing != [tag for tag in offer.tags if tag in evidence.orders]:
            yield f"the jobs from tag {offer.first_tag} did not commit with their orders"
        else:
            yield None


def stale(evidence: Evidence) -> Verdicts:
    """Once a later claim has begun, nothing from an earlier one is accepted. No claim runs twice."""
    for job_id, runs in evidence.runs.items():
        if len(runs) > 1:
            claims, job = [run.claim for run in runs], evidence.jobs.get(job_id)
            if len(set(claims)) < len(claims):
                yield f"job {job_id} ran twice under one claim"
            elif job and job.result is not None and job.result < max(claims):
                yield f"{job} has the result of claim {job.result}, though claim {max(claims)} had it"
            else:
                yield None
    writes = [(write.job, write.claim, write.asked_at, "write") for write in evidence.of_type(Wrote)]
    writes += [(*attempt, at, "failure") for attempt, at in evidence.errors.items()]
    for job_id, claim, at, what in writes:
        later = [run.claim for run in evidence.runs[job_id] if run.claim > claim and run.at < at]
        yield f"job {job_id} took a {what} from claim {claim} after claim {later[0]} began" if later else None


def limits(evidence: Evidence) -> Verdicts:
    """No more live claims, or saved steps, run at once than a limit, a key or a line allows."""
    spans = defaultdict(list)
    for guard, runs in evidence.guarded.items():
        for run in runs:
            if until := evidence.live_until.get((run.job, run.claim)):
                spans[guard].append((run.at, until, guard.cost_of(run.tag), f"job {run.job}"))
    for step in evidence.of_type(Stepped):
        spans[step.guard].append((step.began, step.ended, 1, f"a step of tag {step.tag}"))
    for guard, found in spans.items():
        if most := 1 if guard.ordered else guard.concurrency:
            running: list[tuple[float, int, str]] = []
            for began, until, cost, name in sorted(found):
                running = [each for each in running if each[0] > began] + [(until, cost, name)]
                _, costs, names = zip(*running, strict=True)
                yield f"{', '.join(names)} ran at once under {guard}" if sum(costs) > most else None


def rates(evidence: Evidence) -> Verdicts:
    """No second holds more starts than its rate. A start lies between its claim and its record."""
    for guard, runs in evidence.guarded.items():
        if guard.rate:
            for first in runs:
                within = [r for r in runs if first.claimed_at <= r.claimed_at and r.at < first.claimed_at + 1]
                jobs, cost = [r.job for r in within], sum(guard.cost_of(r.tag) for r in within)
                yield f"jobs {jobs} started within a second under {guard}" if cost > guard.rate else None


def pauses(evidence: Evidence) -> Verdicts:
    """No job is claimed and started while a pause holds it."""
    for pause in evidence.of_type(Paused):
        for run in evidence.guarded.get(pause.guard, ()):
            held = pause.since < run.claimed_at and run.at < pause.until
            yield f"job {run.job} started while {pause.guard.name} was paused" if held else None


def order(evidence: Evidence) -> Verdicts:
    """In a line, no job is claimed while an acknowledged one with a lower id has yet to finish."""
    lines = defaultdict(list)
    for offer in evidence.offers:
        for guard in offer.guards:
            if guard.ordered:
                for job in filter(None, map(evidence.jobs.get, offer.ids)):
                    lines[guard].append(
                        (job.id, offer.answered_at, evidence.finished_at(job) or float("inf"))
                    )
    for guard, line in lines.items():
        for run in evidence.guarded.get(guard, ()):
            passed = [
                i for i, known, done in line if i < run.job and known < run.claimed_at and done > run.at
            ]
            yield f"job {run.job} passed {passed} in {guard.name}" if passed else None


def keys(evidence: Evidence) -> Verdicts:
    """An enqueue that replaces is followed by a run of its key that begins later, and completes."""
    for offer in evidence.offers:
        if offer.kind == "replacing" and offer.ids:
            followed = any(
                run.at > offer.asked_at
                and run.job in evidence.jobs
                and evidence.jobs[run.job].result == run.claim
                for run in evidence.guarded.get(offer.guards[0], ())
            )
            yield (
                None
                if followed
                else f"no run of {offer.guards[0].name} followed job {offer.ids[0]}'s enqueue"
            )


def effects(evidence: Evidence) -> Verdicts:
    """What commits with a completion or a step happens once."""
    for tag, kind, main, _ in _families(evidence):
        if kind in ("payment", "saga"):
            # A saga that was stopped may have got past its step.
            allowed = (1,) if main.state == "completed" else (0,) if kind == "payment" else (0, 1)
            count = evidence.effects[tag]
            yield None if count in allowed else f"{kind} {main} had its effect {count} times"


def duplicates(evidence: Evidence) -> Verdicts:
    """An enqueue, repeated or not, makes one job. So does each step, child, dead letter and callback."""
    for tag, jobs in evidence.tagged.items():
        repeated = len(jobs) > 1 and len({job.part for job in jobs}) < len(jobs)
        yield f"the tag {tag} has too many jobs: {[(job.id, job.part) for job in jobs]}" if repeated else None


def workflows(evidence: Evidence) -> Verdicts:
    """Every part runs, after those it depends on. Every replay and later step sees the same results."""
    results = {}
    for tag, kind, main, parts in _families(evidence):
        results |= {(tag, part): job.result for part, job in parts.items()} | {(tag, "signal"): tag}
        whole = main.state == ("failed" if (kind, "") in FAILURES else "completed")
        if whole and parts.keys() != PARTS[kind].keys():
            yield f"{kind} {main} has the parts {sorted(parts)}"
        for part, job in parts.items():
            for before in PARTS[kind].get(part, ()):
                done = evidence.finished_at(parts[before]) if before in parts else None
                early = any(done is None or run.at < done for run in evidence.runs.get(job.id, ()))
                yield (
                    f"{job}, the step {part} of {main}, began before {before} had finished" if early else None
                )
    for saw in evidence.of_type(Saw):
        result = results.setdefault((saw.tag, saw.part), saw.result)
        yield None if saw.result == result else f"{saw.part} of tag {saw.tag} gave {saw.result} and {result}"


def _families(evidence: Evidence) -> Iterator[tuple[int, str, Stored, dict[str, Stored]]]:
    for offer in evidence.offers:
        if offer.kind in PARTS:
            for tag in offer.tags:
                parts = {job.part: job for job in evidence.tagged.get(tag, ())}
                if main := parts.pop("", None):
                    yield tag, offer.kind, main, parts


def undos(evidence: Evidence) -> Verdicts:
    """The saved steps of a job that failed or was cancelled are undone, the latest first, and no others."""
    saved, undone = defaultdict(set), defaultdict(list)
    for each in evidence.of_type(Stepped):
        saved[each.tag].add(each.step)
    for each in sorted(evidence.of_type(Undid), key=lambda each: each.at):
        undone[each.tag].append(each.step)
    for tag in saved.keys() | undone.keys():
        steps = list(dict.fromkeys(undone[tag]))  # an undo may run again, as any step may
        for job in evidence.tagged.get(tag, ()):
            if not job.part and job.state in FINAL:
                # A step may have been saved without its worker's hearing so.
                in_order = steps == list(range(len(steps), 0, -1)) and saved[tag] <= set(steps)
                right = not steps if job.state == "completed" else in_order
                yield None if right else f"{job} saved the steps {sorted(saved[tag])}, and undid {steps}"


def streams(evidence: Evidence) -> Verdicts:
    """A stream has every accepted value once, in order and with no gap, and its reader got just those."""
    accepted = defaultdict(set)
    for each in evidence.of_type(Streamed):
        accepted[each.job].add(each.value)
    for job_id in accepted.keys() | evidence.streams.keys():
        entries = evidence.streams.get(job_id, [])
        values = sorted({value for _, value in entries} | accepted[job_id])
        whole = entries == list(enumerate(values, start=1))
        yield None if whole else f"job {job_id} wrote {values}, and its stream has {entries}"
    for each in evidence.of_type(Followed):
        values = [value for _, value in evidence.streams.get(each.job, [])]
        yield None if each.values == values else f"job {each.job} streamed {values}, read as {each.values}"


def secrets(evidence: Evidence) -> Verdicts:
    """A job that was to be encrypted is stored so."""
    for offer in evidence.offers:
        if offer.kind == "encrypted":
            for job in (job for tag in offer.tags for job in evidence.tagged.get(tag, ())):
                yield None if job.encrypted else f"{job} was stored in the clear"


def schedules(evidence: Evidence) -> Verdicts:
    """Each occurrence was run as one job, and nothing else was."""
    filed = Counter(
        (name, at) for name, at, _ in {(t.schedule, t.due_at, t.job) for t in evidence.of_type(Ticked)}
    )
    for name, occurrences in evidence.occurrences.items():
        for at in occurrences:
            count = filed.pop((name, at), 0)
            yield None if count == 1 else f"the schedule {name} had {count} jobs for {at}"
    for name, at in filed:
        yield f"the schedule {name} ran for {at}, when it was not due"


def stuck(evidence: Evidence) -> Verdicts:
    """Every job has ended, and none needed maintenance to make up for a lost wake-up."""
    yield from evidence.rescues
    for job in evidence.jobs.values():
        yield None if job.state in FINAL else f"{job} never ended"


def processes(evidence: Evidence) -> Verdicts:
    """No process died unless it was struck, no server gave an error but 503, and the run came to its end."""
    yield from [*evidence.deaths, *(each.text for each in evidence.of_type(Misanswered))] or [None]


CHECKS: list[Callable[[Evidence], Verdicts]] = [
    *(lost, endings, rolled_back, stale, limits, rates, pauses, order, keys),
    *(effects, duplicates, workflows, undos, streams, secrets, schedules, stuck, processes),
]


class Finding(NamedTuple):
    cases: int
    violations: list[str]


def check(evidence: Evidence) -> dict[str, Finding]:
    findings = {}
    for each in CHECKS:
        verdicts = list(each(evidence))
        findings[each.__name__] = Finding(len(verdicts), list(filter(None, verdicts)))
    return findings
