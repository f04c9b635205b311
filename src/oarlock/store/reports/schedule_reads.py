"""Listing and counting schedules."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypedDict

from oarlock.model import checks
from oarlock.model.checks import MAX_ID
from oarlock.store.database.operation import Op, dialect
from oarlock.store.jobs.selection import Selection
from oarlock.store.reports import pagination
from oarlock.store.reports.pagination import Window
from oarlock.store.schedules.schedules import Stored


class ScheduleFilter(TypedDict, total=False):
    """`before` and `after` are ids. An empty `tenant` selects the schedules that have none."""

    tenant: str | None
    before: int | None
    after: int | None
    created_after: datetime | None
    created_before: datetime | None


def read(filters: Mapping[str, Any], window: Window) -> Op[list[Stored]]:
    found = yield from pagination.rows("{schedule}", "{@schedule_columns}", _selecting(filters), window)
    return (yield from _shown(found))


def page(filters: Mapping[str, Any], window: Window) -> Op[tuple[list[Stored], int | None]]:
    """For the HTTP API: see `pagination.page`."""
    found, total = yield from pagination.page(
        "{schedule}", "{@schedule_columns}", _selecting(filters), window
    )
    return (yield from _shown(found)), total


def count(filters: Mapping[str, Any]) -> Op[int]:
    return (yield from pagination.count("{schedule}", _selecting(filters), Window(0)))


def _shown(found: list[Any]) -> Op[list[Stored]]:
    keyring = (yield from dialect()).keyring
    return [Stored.of(row).decrypted(keyring) for row in found]


def _selecting(filters: Mapping[str, Any]) -> Selection:
    """`tenant` and `created_at` are columns of jobs too, so `Selection` has their conditions."""
    selection = Selection({})
    for field, value in filters.items():
        checks.choice("a filter", field, ScheduleFilter.__annotations__)
        if value is not None and field in ("before", "after"):
            selection.conditions.append("id < :before" if field == "before" else "id > :after")
            selection.parameters[field] = checks.integer(field, value, 0, MAX_ID)
        elif value is not None:
            selection.add(field, value)
    return selection
