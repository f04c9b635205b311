"""The `_context` argument that the jobs of a wide fan-out share. Their workflow step stores one copy."""

from oarlock.model import codec
from oarlock.store.database.operation import Op, column


def read(parent_id: int | None, meta: str | None) -> Op[str]:
    """The `_context` of a job whose arguments have none: those of a wide fan-out share one copy."""
    marks = codec.peek(meta) or {}
    if not marks.get("shared_context"):
        return "{}"
    workflow_id = parent_id or marks.get("workflow_id")  # a dead letter's copy has no parent
    found = yield from column("shared_context", id=workflow_id, name=marks["workflow_step"])
    return str(found[0]) if found and found[0] else "{}"


class SharedContexts:
    """The jobs of a wide fan-out share one copy of their `_context`. A remote worker is sent it with each."""

    def __init__(self) -> None:
        self._read: dict[tuple[int | None, str], str] = {}

    def add_to(self, args: str, parent_id: int | None, meta: str | None) -> Op[str]:
        if meta is None:
            return args
        if (parent_id, meta) not in self._read:
            self._read[parent_id, meta] = yield from read(parent_id, meta)
        context = self._read[parent_id, meta]
        return args if context == "{}" else f'{{"_context":{context},{args[1:]}'
