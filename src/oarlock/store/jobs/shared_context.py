"""The `_context` of a workflow's step, where its arguments do not carry one.

The jobs of a wide fan-out share a copy that their step stores. In a long workflow no copy is made: a step
reads the graph's context, and the results that had been saved by the revision `context_at`.
"""

import msgspec

from oarlock.model import codec
from oarlock.store.database.operation import Op, cipher_of, column, query


class _Graph(msgspec.Struct):
    context: dict[str, msgspec.Raw] = {}


def read(parent_id: int | None, meta: str | None) -> Op[str]:
    """The `_context` of a job whose arguments have none."""
    marks = codec.peek(meta) or {}
    if not marks.get("shared_context"):
        return "{}"
    workflow_id = parent_id or marks.get("workflow_id")  # a dead letter's copy has no parent
    cipher = yield from cipher_of(meta, for_display=True)
    if "context_at" not in marks:
        found = yield from column("shared_context", id=workflow_id, name=marks["workflow_step"])
        return str(cipher.decrypt_value(found[0])) if found and found[0] and cipher.has_key else "{}"
    for stored in (yield from column("graph_of", id=workflow_id)) if cipher.has_key else ():
        results = yield query("results_at", id=workflow_id, revision=marks["context_at"])
        context = msgspec.json.decode(cipher.decrypt_args(stored), type=_Graph).context
        return codec.encode(
            context | {name: msgspec.Raw(cipher.decrypt_value(result)) for name, result in results}
        )
    return "{}"


class SharedContexts:
    """The jobs of a wide fan-out share one copy of their `_context`. A remote worker is sent it with each."""

    def __init__(self) -> None:
        self._read: dict[tuple[int | None, str], str] = {}

    def add_to_stored(self, args: str, parent_id: int | None, meta: str | None) -> Op[str]:
        """`add_to`, for arguments that may be encrypted."""
        if not (meta and '"shared_context"' in meta):
            return args
        cipher = yield from cipher_of(meta)
        return cipher.encrypt_args((yield from self.add_to(cipher.decrypt_args(args), parent_id, meta)))

    def add_to(self, args: str, parent_id: int | None, meta: str | None) -> Op[str]:
        if meta is None:
            return args
        if (parent_id, meta) not in self._read:
            self._read[parent_id, meta] = yield from read(parent_id, meta)
        context = self._read[parent_id, meta]
        return args if context == "{}" else f'{{"_context":{context}{"," * (args != "{}")}{args[1:]}'
