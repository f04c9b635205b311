"""The types that operations and dialects share. `operation` has the helpers that build on them."""

from collections.abc import Generator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

T = TypeVar("T")
Rows = list[Any]
# Wake-ups. "work": jobs can be claimed. "ended": a job has ended. "cancel": a running job is to be cancelled.
Topic = Literal["work", "ended", "cancel"]


class Query(NamedTuple):
    """`statement` is a name from a .sql file, or SQL text. It runs once per item of a `parameters` list."""

    statement: str
    parameters: Mapping[str, Any] | list[dict[str, Any]]


Op = Generator[Query, Rows, T]
