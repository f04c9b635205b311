"""The types that operations and dialects share. `operation` has the helpers that build on them."""

from collections.abc import Generator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

T = TypeVar("T")
Rows = list[Any]
# Jobs can be claimed; a job has ended; a running job is to be cancelled.
Topic = Literal["work", "ended", "cancel"]


class Query(NamedTuple):
    """A statement's name, or its text if it is built at run time. A list of parameters runs it for each."""

    statement: str
    parameters: Mapping[str, Any] | list[dict[str, Any]]


Op = Generator[Query, Rows, T]
