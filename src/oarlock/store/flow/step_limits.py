"""The limits of a durable task's step.

The job suspends, and takes the step's limits into its `flow`. It is then claimed under them like any job, and
gives them up when the step has run. Meanwhile its `meta` names the step and keeps its own flow.
"""

from collections.abc import Iterable

from oarlock.model import job_meta
from oarlock.model.limits import Bound, with_limits
from oarlock.store.flow import lanes


def own_flow(flow: str | None, meta: str | None) -> str | None:
    held = job_meta.read(meta).get("step_limits") if meta and '"step_limits"' in meta else None
    return held["flow"] if held else flow


def columns(
    queue: str,
    task: str,
    tenant: str,
    flow: str | None,
    meta: str | None,
    step: tuple[str, Iterable[Bound]] | None,
) -> dict[str, str | None]:
    """A job's `flow`, `lane` and `meta` under the limits of `step`, or under its own alone."""
    own = own_flow(flow, meta)
    flow = with_limits(own, step[1]) if step else own
    return {
        "flow": flow,
        "lane": flow and lanes.lane_of(queue, task, tenant, flow),
        "meta": job_meta.changed(meta, step_limits=step and {"step": step[0], "flow": own}),
    }
