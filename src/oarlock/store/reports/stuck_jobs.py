"""Jobs that will not start or end without help: `oarlock doctor`'s check of waits, and one job's cycle."""

from oarlock.model.findings import Finding, fine, problem
from oarlock.model.limits import SEPARATOR
from oarlock.store.database.operation import Op, column, query
from oarlock.store.workflows import wait_graph
from oarlock.store.workflows.wait_graph import Cycle

MAX_EXAMINED = 200_000
MAX_REPORTED = 10
# So that a page about a job that gathers a million stays quick.
MAX_READ_FOR_ONE = 2000
_CHECK = "waits"


def cycle_behind(job_id: int) -> Op[Cycle | None]:
    """A cycle of waits that the job is in, or that keeps it waiting."""
    return next(iter((yield from wait_graph.cycles_behind([job_id], MAX_READ_FOR_ONE))), None)


def examine() -> Op[list[Finding]]:
    # Every cycle has a job that gathers or waits for a key.
    blocked = yield from column("blocked_by_jobs", count=MAX_EXAMINED)
    cycles = yield from wait_graph.cycles_behind(sorted(blocked))
    found = _first_few(
        [f"these jobs wait for each other: {wait_graph.describe(cycle)}" for cycle in cycles],
        "cycles",
        "Start a worker, which breaks the cycle, or cancel one of its jobs.",
    )
    held = []
    for line, head, behind in (yield query("lines_held_by_failures")):
        tenant, _, name = line.rpartition(SEPARATOR)
        where = f"the ordered limit {name!r}" + (f" of tenant {tenant!r}" if tenant else "")
        held.append(f"job {head} has failed, and holds up {behind:,} more in {where}")
    found += _first_few(held, "ordered limits", "Retry, replay or delete the failed job.")
    return found or [fine(_CHECK, "no jobs wait for each other, or for one that has failed")]


def _first_few(messages: list[str], what: str, remedy: str) -> list[Finding]:
    more = [f"and {len(messages) - MAX_REPORTED:,} more {what}"] if len(messages) > MAX_REPORTED else []
    return [problem(_CHECK, message, remedy) for message in messages[:MAX_REPORTED] + more]
