"""Published declarations. Each worker renews its own versions, and drops those that they have replaced."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from oarlock.model import codec
from oarlock.model.declarations.versions import Declaration, Published
from oarlock.model.records import moment
from oarlock.store.database.operation import Op, column, for_each, query

RENEWAL = 15.0
# A version that no worker has renewed for this long is dropped by the workers of another version.
LAPSE = 60.0
# A task that no worker has at all is kept for longer, as its workers may only be scaled down.
ABANDONED = 30 * 86400.0


def publish(own: Sequence[Published]) -> Op[None]:
    ages = {(task, version): age for task, version, age in (yield query("declaration_ages"))}
    due = [each for each in own if ages.pop((each.task, each.version), RENEWAL) >= RENEWAL]
    due.sort(key=lambda each: each.task)  # or two starting workers could deadlock
    yield from for_each(
        "publish_declaration", [msgspec.structs.asdict(each) | {"lapse": LAPSE} for each in due]
    )
    tasks = {each.task for each in own}
    lapsed = [
        {"task": task, "version": version, "lapse": LAPSE}
        for (task, version), age in ages.items()
        if age > (LAPSE if task in tasks else ABANDONED)
    ]
    yield from for_each("drop_lapsed_declaration", lapsed)


def by_task() -> Op[dict[str, list[Published]]]:
    """Each task's versions, newest first."""
    found = defaultdict(list)
    for *row, _ in (yield query("published_declarations")):
        found[row[0]].append(Published(*row))
    return dict(found)


def describe() -> Op[list[Declaration]]:
    return [
        Declaration(task, version, codec.peek(options), codec.peek(schema), moment(published_at))
        for task, version, options, schema, *_, published_at in (yield query("published_declarations"))
    ]


def withdraw(task: str | None) -> Op[int]:
    return len(set((yield from column("withdraw_declarations", task=task))))
