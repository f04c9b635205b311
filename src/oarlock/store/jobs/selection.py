"""`JobFilter` as a SQL condition, for operations that must see every match: list, count, cancel, retry."""

from collections.abc import Collection, Mapping
from typing import Any, get_args

from oarlock.model import checks
from oarlock.model.checks import MAX_ID
from oarlock.model.errors import InvalidJob
from oarlock.model.records import FINAL_STATES, JobFilter, State
from oarlock.store.database.operation import Op, query


class Selection:
    """A filter as SQL over the view of all jobs. Only fixed text goes in; values are parameters."""

    def __init__(self, filters: Mapping[str, Any]) -> None:
        self.conditions = ["true"]
        self.parameters: dict[str, Any] = {}
        for field, value in filters.items():
            checks.choice("a filter", field, JobFilter.__annotations__)
            if value is not None:
                self.add(field, value)

    def add(self, field: str, value: Any) -> None:
        match field:
            case "ids":
                condition = "id in bigint[:ids]"
                value = [checks.integer("a job id", each, -MAX_ID, MAX_ID) for each in value]
            case "state":
                condition, value = _state_condition([value] if isinstance(value, str) else value), None
            case "label":
                condition, value = "{@has_label}", checks.name(field, value)
            case "replayed":
                condition = "{@is_replayed}" if checks.boolean(field, value) else "not {@is_replayed}"
            case "created_after":
                condition, value = "created_at >= :created_after", checks.timestamp(field, value)
            case "created_before":
                condition, value = "created_at < :created_before", checks.timestamp(field, value)
            case "finished_before":
                condition, value = "finished_at < :finished_before", checks.timestamp(field, value)
            case "parent_id":
                condition, value = "parent_id = :parent_id", checks.integer(field, value, 1, MAX_ID)
            case "schedule":
                condition, value = "meta like :schedule", filed_by(checks.integer(field, value, 1, MAX_ID))
            case "tenant":  # spelled out for the partial index; "" selects jobs with no tenant
                condition = "tenant = :tenant and tenant <> ''" if value else "tenant = ''"
                value = value and checks.name(field, value)
            case _:
                condition, value = f"{field} = :{field}", checks.key(field, value)
        self.conditions.append(condition)
        self.parameters[field] = value

    def among(self, ids: Collection[int]) -> Op[list[int]]:
        """Those of the jobs that match now."""
        return [row[0] for row in (yield from self.select("id", "and id in bigint[:among]", among=list(ids)))]

    def select(self, columns: str, tail: str = "", **more: Any) -> Op[list[Any]]:
        sql = f"select {columns} from {{any_job}} listed where {' and '.join(self.conditions)} {tail}"
        return (yield query(sql, **self.parameters, **more))


def filed_by(schedule_id: int) -> str:
    """A LIKE pattern for the `meta` of a schedule's jobs."""
    return f'%"schedule":{{"id":{schedule_id},%'


def _state_condition(states: Collection[str]) -> str:
    wanted = sorted({checks.choice("state", state, get_args(State)) for state in states})
    if not wanted:
        raise InvalidJob("state names no state")
    # The stored state lets the database skip a table or use a partial index.
    stored = sorted({*wanted, *(["ready"] if "blocked" in wanted else [])})
    condition = f"state in ({str(wanted)[1:-1]}) and stored_state in ({str(stored)[1:-1]})"
    if "completed" not in wanted:
        condition += " and stored_state <> 'completed'"
    if not set(wanted) & set(FINAL_STATES):
        condition += " and finished_at is null"
    elif set(wanted) <= set(FINAL_STATES):
        condition += " and finished_at is not null"
    return condition
