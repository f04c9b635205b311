"""What an operator sets on a queue for its new jobs: the defaults."""

from collections.abc import Mapping
from typing import Any, cast

from oarlock.model.errors import InvalidJob
from oarlock.model.records import QueueDefaults
from oarlock.model.retry import load_retry
from oarlock.store.database.operation import Op, query

# In the order of the table's columns.
DEFAULTS = ("priority", "expires", "timeout", "retention", "retry", "dead_letter")


def configure(queue: str, changes: Mapping[str, Any]) -> Op[QueueDefaults]:
    """Store checked values. None clears one, and those left out stay as they are."""
    if changes.get("dead_letter") == queue:
        raise InvalidJob("a queue cannot be its own dead_letter")
    [row] = yield query("lock_queue", name=queue)
    values = dict(zip(DEFAULTS, row, strict=True)) | dict(changes)
    is_empty = all(value is None for value in values.values())
    yield query("drop_queue" if is_empty else "save_queue", name=queue, **values)
    return _given(values)


def defaults() -> Op[dict[str, QueueDefaults]]:
    found = yield query("configured_queues")
    return {name: _given(dict(zip(DEFAULTS, row, strict=True))) for name, *row in found}


def _given(stored: dict[str, Any]) -> QueueDefaults:
    values = {option: value for option, value in stored.items() if value is not None}
    if "retry" in values:
        values["retry"] = load_retry(values["retry"])
    return cast(QueueDefaults, values)
