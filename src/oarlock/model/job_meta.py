"""A job's `meta` column: a JSON object of notes that few jobs have. New fields go after the old.

executor, secret, encrypt   its options of those names
encrypted                   the id of the key that its data is encrypted with
trace, schedule             the trace and the schedule's occurrence that it belongs to
workflow_step, job_set      its place in a workflow, and the set that it is a member or a callback of
metadata, fan_out_total     its step's `metadata`, and how many jobs its fan-out has
shared_context, context_at  that its `_context` is not among its arguments: see `shared_context`
workflow_id                 the workflow that has its `_context`, if that is not its parent
step_limits                 the step whose limits its `flow` includes for now, and its own `flow`
undo_job, undo_of           the job that undoes its steps, and the reverse
has_undo, rerun_from        that a workflow has steps to undo, and the step that its retry starts from
snoozes, unfit_since        how often it has snoozed, and since when workers have left it for another
erased                      that its tenant is being erased, so that its steps are not to be undone
ran_to_end                  that its task returned, although it was cancelled as it ran
imported, graphile          what an import from another queue recorded
replay_id, replayed_at      the job that took over this failed one's work, and when
replay_of                   the failed job that it replays
copy_id, dead_letter_of     its copy in a dead-letter queue, and the reverse
source_queue                for such a copy, the queue in which the original failed
"""

from typing import Any

from oarlock.model import codec

# What a job passes on to a copy of itself, or to the job that undoes it.
LASTING = ("secret", "trace", "encrypted")


def read(meta: str | None) -> dict[str, Any]:
    return dict(codec.peek(meta)) if meta else {}


def changed(meta: str | None, **fields: object) -> str | None:
    """None removes a field."""
    merged: dict[str, object] = {**codec.load_fields(meta or "{}"), **fields}
    kept = {name: value for name, value in merged.items() if value is not None}
    return codec.encode(kept) if kept else None


def pick(meta: str | None, *names: str) -> dict[str, Any]:
    return {name: value for name, value in read(meta).items() if name in names}
