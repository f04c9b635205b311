"""The parameters that every list takes, and the filters of bulk changes."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any

import msgspec
from litestar.params import FromQuery, QueryParameter

from oarlock.model import checks
from oarlock.model.errors import InvalidJob
from oarlock.server.api.ids import parse_id, to_uuid
from oarlock.store.reports.pagination import Window

MAX_PAGE = 100


def clamp(value: int | None, default: int, least: int, most: int) -> int:
    return max(least, min(default if value is None else value, most))


class Page(msgspec.Struct, kw_only=True):
    limit: int
    offset: int
    has_more: bool
    next_cursor: str | None
    total: int | None


@dataclass(frozen=True)
class Paging:
    window: Window

    def page(self, ids: list[int], total: int | None) -> dict[str, Any]:
        """The fields of a `Page`. `ids` has one more than `window.limit` if another page follows."""
        limit = self.window.limit
        more = len(ids) > limit
        cursor = to_uuid(ids[limit - 1]) if more else None
        return {
            "limit": limit,
            "offset": self.window.offset,
            "has_more": more,
            "next_cursor": cursor,
            "total": total,
        }


async def read_paging(
    limit: Annotated[int, QueryParameter(description=f"Clamped to 1..{MAX_PAGE}.")] = 50,
    offset: FromQuery[int] = 0,
    cursor: Annotated[str | None, QueryParameter(description="A page's next_cursor.")] = None,
    order_by: Annotated[str | None, QueryParameter(description="`created_at ASC`, or newest first.")] = None,
    include_total: FromQuery[bool] = False,
    created_after: FromQuery[datetime | None] = None,
    created_before: FromQuery[datetime | None] = None,
) -> Paging:
    after = parse_id(cursor) if cursor else None
    if cursor and after is None:
        raise InvalidJob("cursor must be the next_cursor of an earlier page")
    return Paging(
        Window(
            limit=clamp(limit, 50, 1, MAX_PAGE),
            offset=0 if cursor else clamp(offset, 0, 0, checks.MAX_INTEGER),
            past=after,
            oldest_first=order_by == "created_at ASC",
            with_total=include_total,
            since=_bound("created_after", created_after),
            until=_bound("created_before", created_before),
        )
    )


class Bulk(msgspec.Struct, forbid_unknown_fields=True):
    queue: str | None = None
    task_name: str | None = None
    created_after: datetime | None = None
    created_before: datetime | None = None
    limit: int | None = None

    def window(self, most: int) -> Window:
        return Window(
            limit=clamp(self.limit, 100, 1, most),
            oldest_first=True,
            since=_bound("created_after", self.created_after),
            until=_bound("created_before", self.created_before),
        )


def _bound(name: str, moment: datetime | None) -> float | None:
    if moment is None:
        return None
    if moment.utcoffset() is None:
        raise InvalidJob(f"{name} must have a time zone, as in 2030-01-31T09:00:00Z")
    return moment.timestamp()
