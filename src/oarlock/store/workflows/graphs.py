"""Starting and advancing declared workflows. Any worker or server can, as it needs no task's code.

`advance` locks the workflow's job and decides from the tables alone. So a step is launched once, however many
hints announce an ending and whichever process handles them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from oarlock.model import graphs as graph
from oarlock.model.claims import Failure
from oarlock.model.graphs import Conclusion, Graph, Run, StepState
from oarlock.model.trace_meta import trace_of, with_trace
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, column, dialect, query, rows
from oarlock.store.jobs import cascade, controls, finalize, results
from oarlock.store.jobs.finalize import Ending, Locked

START_BATCH = 200
# The `blocked_on` of a workflow's job from its start to its end.
STEPS = "steps"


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
        elif len(ready) == START_BATCH:
            yield from hints.leave(("lane", lane))
    return again


def follow_endings(parents: set[str]) -> Op[set[str]]:
    running = yield from column("running_workflows", ids=[int(parent) for parent in parents])
    return set(map(str, (yield from advance(running))))


def enforce_deadlines(subjects: set[str]) -> Op[set[str]]:
    due, again = yield from finalize.lock_at_claims(subjects)
    late = [job for job in due if job.blocked_on == STEPS]
    graphs = yield from _graphs(late)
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
        workflows = [job for job in locked.values() if job.is_workflow]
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
            yield from _keep_finished_steps([job for job in ready if job.claim])
            yield query("reset_steps", ids=retried)
    if not ready:
        return []
    begun = yield query("begin_workflows", ids=[job.id for job in ready])
    yield from hints.leave_timed({("deadline", f"{i} {claim}"): limit for i, claim, limit in begun if limit})
    return [job._replace(claim=job.claim + 1) for job in ready]


def _keep_finished_steps(jobs: list[Locked]) -> Op[None]:
    """Record the steps that completed after the workflow stopped, so that a retry does not repeat them."""
    yield query("reopen_steps", ids=[job.id for job in jobs])
    done = [step for step in (yield from _running_steps(jobs)) if step.all_ended]
    runs = yield from _runs(jobs)
    yield from _record_step_outcomes(done, runs)
    yield from _save(jobs, runs)


def _advance_once(begun: list[Locked], running: list[Locked]) -> Op[set[int]]:
    """Record ended steps and launch the next. Returns the inner and outer workflows that can now advance."""
    steps = yield from _running_steps(running)
    ended = [step for step in steps if step.all_ended or (step.halts and step.unsuccessful_job)]
    # Unless a whole step has ended, the graph is not loaded. So a fan-out's job costs the same at any width.
    moved = {step.workflow_id for step in ended}
    if not (jobs := begun + [job for job in running if job.id in moved]):
        return set()
    runs = yield from _runs(jobs)
    yield from _record_step_outcomes(ended, runs)
    concluded = [_ending(job, conclusion) for job in jobs if (conclusion := runs[job.id].advance())]
    inner = yield from _save(jobs, runs)
    yield from _conclude(concluded)
    return inner | {ending.job.parent_id for ending in concluded if ending.job.parent_id}


def _running_steps(jobs: Collection[Locked]) -> Op[list[_RunningStep]]:
    found = (yield from rows("running_steps", ids=[job.id for job in jobs])) if jobs else []
    return [_RunningStep(*row) for row in found]


def _graphs(jobs: Collection[Locked]) -> Op[dict[int, Graph]]:
    found = (yield from rows("arguments_of", ids=[job.id for job in jobs])) if jobs else []
    return {job_id: graph.load_graph(stored) for job_id, stored in found}


def _runs(jobs: Collection[Locked]) -> Op[dict[int, Run]]:
    graphs = yield from _graphs(jobs)
    step_states: defaultdict[int, dict[str, StepState]] = defaultdict(dict)
    for workflow_id, name, *step in (yield query("step_states", ids=list(graphs))):
        step_states[workflow_id][name] = StepState(*step)
    return {workflow_id: Run(each, step_states[workflow_id]) for workflow_id, each in graphs.items()}


def _record_step_outcomes(steps: list[_RunningStep], runs: dict[int, Run]) -> Op[None]:
    deciding_jobs = [step.unsuccessful_job or step.first_job for step in steps]
    ended = (yield from results.endings_of(deciding_jobs)) if steps else {}
    for step, job_id in zip(steps, deciding_jobs, strict=True):
        run, ending = runs[step.workflow_id], ended.get(job_id)
        if ending is None:
            run.fail(step.name, f"job {job_id} was deleted")
        elif ending.state == "cancelled":
            run.fail(step.name, f"job {job_id} was cancelled ({ending.reason})")
        elif ending.state == "failed":
            run.fail(step.name, ending.error or ending.reason)
        elif run.nodes[step.name].fan_out:
            yield from _fan_in(step, run)
        else:
            run.complete(step.name, ending.result)


def _fan_in(step: _RunningStep, run: Run) -> Op[None]:
    where = {"id": step.workflow_id, "first": step.first_job, "last": step.last_job}
    [(size,)] = yield query("size_of_results", **where)
    if size > graph.MAX_CONTEXT_BYTES:
        run.fail(step.name, graph.TOO_LARGE)
    elif len(results := (yield from column("results_of_step", **where))) < step.jobs:
        run.fail(step.name, f"{step.jobs - len(results)} of its jobs were deleted")
    else:
        run.complete(step.name, graph.gathered(results))


def _save(jobs: list[Locked], runs: dict[int, Run]) -> Op[set[int]]:
    """Enqueue the steps to be launched and record every change. Gives the inner workflows enqueued."""
    children = []
    for job in jobs:
        for launch in runs[job.id].launches:
            spec = with_trace(graph.as_child(launch.spec, job.id, job.tenant), trace_of(job.meta))
            children += [(spec, args) for args in launch.arguments]
    placed = iter((yield from (yield from dialect()).put(children)) if children else ())
    steps, inner = [], set()
    for job in jobs:
        run = runs[job.id]
        launched: dict[str, tuple[object, ...]] = {}
        for node, _, arguments, context in run.launches:
            ids = [next(placed)[0] for _ in arguments]
            launched[node.name] = (ids[0], ids[-1], len(ids), node.on_failure == "halt", context)
            inner |= {ids[0]} if node.workflow else set()
        no_jobs = (None, None, 0, False, None)
        steps += [
            (job.id, name, *run.step_states[name], *launched.get(name, no_jobs)) for name in run.changed
        ]
    if steps:
        yield query("save_steps", steps=steps)
    return inner


def _ending(job: Locked, conclusion: Conclusion) -> Ending:
    state, reason, result, error = conclusion
    return Ending(job, state, reason, result, Failure("StepFailed", error) if error else None)


def _conclude(concluded: list[Ending]) -> Op[None]:
    yield from finalize.end(concluded)
    stopped = [ending.job.id for ending in concluded if ending.state == "failed"]
    if stopped and not (yield from cascade.cancel_descendants(stopped)):
        yield from hints.leave(*(("cancel_children", str(job_id)) for job_id in stopped))
