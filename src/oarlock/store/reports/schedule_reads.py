"""Reading schedules by the page."""

from oarlock.store.database.operation import Op
from oarlock.store.jobs.selection import Selection
from oarlock.store.reports.pagination import Window, page
from oarlock.store.schedules.schedules import Stored


def schedules(tenant: str | None, window: Window) -> Op[tuple[list[Stored], int | None]]:
    found, total = yield from page("{schedule}", "{@schedule_columns}", Selection({"tenant": tenant}), window)
    return list(map(Stored.of, found)), total
