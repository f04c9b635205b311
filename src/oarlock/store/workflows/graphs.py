"""Starting and advancing declared workflows. Any worker or server can, as it needs no task's code.

`advance` locks the workflow's job and decides from the tables alone. So a step is launched once, however many
hints announce an ending and whichever process handles them.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from oarlock.model import graph_runs, job_meta
from oarlock.model import graphs as graph
from oarlock.model.claims import Failure
from oarlock.model.errors import InvalidJob
from oarlock.model.graph_runs import Conclusion, Run
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, column, dialect, query, rows
from oarlock.store.jobs import cascade, controls, dead_letters, finalize, results
from oarlock.store.jobs.finalize import Ending, Locked
from oarlock.store.workflows import runs

START_BATCH = 200
# The `blocked_on` of a workflow's job from its start to its end.
STEPS = "steps"
# How long a workflow is left for a process that has its encryption key.
KEY_WAIT = 1.0


class _RunningStep(NamedTuple):
    workflow_id: int
    name: str
    first_job: int
    last_job: int
    jobs: int
    all_ended: bool
    unsuccessful_job: int | None
    halts: bool


def start_ready(lanes: Iterable[str]) -> Op[set[str]]:
    """Start the ready workflows in these lanes, which have no markers. Gives the lanes to try again."""
    again = set()
    for lane in lanes:
        ready = yield from column("ready_workflows", lane=lane, count=START_BATCH)
        if (yield from advance(ready)):
            again.add(lane)
        elif len(ready) == START_BATCH and ready != (
            yield from column("ready_workflows", lane=lane, count=START_BATCH)
        ):
            yield from hints.leave(("lane", lane))
    return again


def follow_endings(parents: set[str]) -> Op[set[str]]:
    running = yield from column("running_workflows", ids=[int(parent) for parent in parents])
    return set(map(str, (yield from advance(running))))


def enforce_deadlines(subjects: set[str]) -> Op[set[str]]:
    due, again = yield from finalize.lock_at_claims(subjects)
    late = [job for job in due if job.blocked_on == STEPS]
    late = yield from _readable(late, lambda job: ("deadline", f"{job.id} {job.claim}"))
    graphs = {}
    for job in late:
        graphs[job.id] = yield from runs.load_graph(job)
    # A workflow with no timeout of its own may have taken one from its queue's defaults.
    spans = {i: f" after {g.timeout:.10g}s" if g.timeout else "" for i, g in graphs.items()}
    failures = {i: Failure("TimedOut", f"workflow timed out{span}") for i, span in spans.items()}
    yield from _conclude([Ending(job, "failed", "timed_out", failure=failures[job.id]) for job in late])
    return again


def advance(ids: Iterable[int]) -> Op[set[int]]:
    """Advance workflows, and their inner and outer ones. Returns the ids that were locked, to try again."""
    given = pending = set(ids)
    busy = set()
    while pending:
        locked = yield from finalize.lock(pending)
        if skipped := list((pending & given) - locked.keys()):
            busy |= set((yield from column("current_claims", ids=skipped)))
        workflows = yield from _readable([job for job in locked.values() if job.is_workflow], _next_hint)
        ready = [job for job in workflows if job.state == "ready"]
        begun = yield from _begin(ready)
        busy |= {job.id for job in ready} - {job.id for job in begun}
        pending = yield from _advance_once(begun, [job for job in workflows if job.blocked_on == STEPS])
    return busy


def _begin(ready: list[Locked]) -> Op[list[Locked]]:
    if retried := [job.id for job in ready if job.claim]:
        leftovers = yield from column("live_children", ids=retried)
        if leftovers and (yield from controls.cancel(leftovers, cascade.REASON)).busy:
            ready = [job for job in ready if not job.claim]
        else:
            for job in ready:
                yield from _reset_steps(job) if job.claim else ()
    if not ready:
        return []
    begun = yield query("begin_workflows", ids=[job.id for job in ready])
    yield from hints.leave_timed({("deadline", f"{i} {claim}"): limit for i, claim, limit in begun if limit})
    return [job._replace(claim=job.claim + 1) for job in ready]


def _readable(jobs: list[Locked], hint_for: Callable[[Locked], hints.Hint]) -> Op[list[Locked]]:
    """The workflows that this process can decrypt. Each of the others gets a hint, for another to act on."""
    keyring = (yield from dialect()).keyring
    unreadable = [job for job in jobs if not keyring.cipher(job.meta).has_key]
    yield from hints.leave(*map(hint_for, unreadable), delay=KEY_WAIT)
    return [job for job in jobs if job not in unreadable]


def _next_hint(job: Locked) -> hints.Hint:
    return ("child_ended", str(job.id)) if job.blocked_on == STEPS else ("lane", job.lane or "")


def mark_rerun(workflow_id: int, step: str) -> Op[None]:
    """Have a workflow that has just been retried run this step again, with all that depend on it."""
    job = (yield from finalize.lock([workflow_id]))[workflow_id]
    if step not in (node.name for node in (yield from runs.load_graph(job)).steps):
        raise InvalidJob(f"workflow {workflow_id} has no step named {step!r}")
    yield query("set_meta", id=job.id, meta=job_meta.changed(job.meta, rerun_from=step))


def _reset_steps(job: Locked) -> Op[None]:
    """For a retry: keep the steps that completed, even after the workflow stopped, unless undone."""
    yield query("reopen_steps", ids=[job.id])
    runs.forget(job)
    workflow = yield from runs.load(job)
    done = [step for step in (yield from _running_steps([job])) if step.all_ended]
    yield from _record_step_outcomes(done, {job.id: workflow.run})
    yield from runs.save([workflow])
    run, notes = workflow.run, job_meta.read(job.meta)
    kept = {name for name, step in run.step_states.items() if step.state in ("completed", "unmet")}
    stale = run.nodes.keys() - kept | {notes.get("rerun_from", "")}
    if "undo_job" in notes:
        stale |= {name for name, node in run.nodes.items() if has_undo(node)}
    # Undos follow each other only for their order, and one that has completed must not run again.
    dropped = stale if "undo_of" in notes else run.graph.with_dependents(stale)
    yield query("drop_steps", id=job.id, names=list(dropped))
    yield from dead_letters.hand_over_steps(job.id)
    yield query("set_meta", id=job.id, meta=job_meta.changed(job.meta, rerun_from=None, undo_job=None))


def has_undo(node: graph.Node) -> bool:
    return bool(node.undo or (node.workflow and any(each.undo for each in node.workflow.all_nodes())))


def _advance_once(begun: list[Locked], running: list[Locked]) -> Op[set[int]]:
    """Record ended steps and launch the next. Returns the inner and outer workflows that can now advance."""
    steps = yield from _running_steps(running)
    ended = [step for step in steps if step.all_ended or (step.halts and step.unsuccessful_job)]
    # Unless a whole step has ended, the graph is not loaded. So a fan-out's job costs the same at any width.
    moved = {step.workflow_id for step in ended}
    workflows = []
    for job in begun + [job for job in running if job.id in moved]:
        workflows.append((yield from runs.load(job)))
    if not workflows:
        return set()
    yield from _record_step_outcomes(ended, {each.job.id: each.run for each in workflows})
    concluded, halted = [], []
    for job, run, *_ in workflows:
        if conclusion := run.advance():
            concluded.append(_ending(job, conclusion))
        elif run.is_halted:
            halted.append((job.id, [name for name, node in run.nodes.items() if not node.always]))
    inner = yield from runs.save(workflows)
    for workflow_id, names in halted:  # it goes on until its `always` steps have run
        jobs = yield from column("live_jobs_of_steps", id=workflow_id, names=names)
        if jobs and (yield from controls.cancel(jobs, cascade.REASON)).busy:
            yield from hints.leave(("child_ended", str(workflow_id)), delay=KEY_WAIT)
    yield from _conclude(concluded)
    return inner | {ending.job.parent_id for ending in concluded if ending.job.parent_id}


def _running_steps(jobs: Collection[Locked]) -> Op[list[_RunningStep]]:
    found = (yield from rows("running_steps", ids=[job.id for job in jobs])) if jobs else []
    return [_RunningStep(*row) for row in found]


def _record_step_outcomes(steps: list[_RunningStep], by_workflow: dict[int, Run]) -> Op[None]:
    deciding_jobs = [step.unsuccessful_job or step.first_job for step in steps]
    ended = (yield from results.endings_of(deciding_jobs)) if steps else {}
    for step, job_id in zip(steps, deciding_jobs, strict=True):
        run, ending, error = by_workflow[step.workflow_id], ended.get(job_id), None
        if ending is None:
            error = f"job {job_id} was deleted"
        elif ending.state == "cancelled":
            error = f"job {job_id} was cancelled ({ending.reason})"
        elif ending.state == "failed":
            error = ending.error or ending.reason
        if ending and ending.reason == cascade.REASON and run.is_halted:
            run.cancel(step.name)
        elif run.nodes[step.name].fan_out:
            yield from _fan_in(step, run, error)
        elif ending is None or error:
            run.fail(step.name, str(error))
        else:
            run.complete(step.name, ending.result)


def _fan_in(step: _RunningStep, run: Run, error: str | None) -> Op[None]:
    """If some jobs did not complete, the step fails, but keeps the results with a null for each of those."""
    where = {"id": step.workflow_id, "first": step.first_job, "last": step.last_job}
    [(size,)] = yield query("size_of_results", **where)
    if size > 2 * graph.MAX_CONTEXT_BYTES:  # which leaves room for encryption. `Run` checks the exact size
        return run.fail(step.name, error or graph_runs.TOO_LARGE)
    found, keyring = (yield query("results_of_step", **where)), (yield from dialect()).keyring
    result = graph_runs.gathered(keyring.cipher(meta).decrypt_value(each) or "null" for each, meta in found)
    if len(found) < step.jobs:
        return run.fail(step.name, error or f"{step.jobs - len(found)} of its jobs were deleted")
    return run.fail(step.name, error, result) if error else run.complete(step.name, result)


def _ending(job: Locked, conclusion: Conclusion) -> Ending:
    state, reason, result, error = conclusion
    return Ending(job, state, reason, result, Failure("StepFailed", error) if error else None)


def _conclude(concluded: list[Ending]) -> Op[None]:
    yield from finalize.end(concluded)
    for ending in concluded:
        runs.forget(ending.job)
    stopped = [ending.job.id for ending in concluded if ending.state == "failed"]
    if stopped and not (yield from cascade.cancel_descendants(stopped)):
        yield from hints.leave(*(("cancel_children", str(job_id)) for job_id in stopped))
