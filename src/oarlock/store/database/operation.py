"""Operations: generators that yield queries and receive rows, so one body serves every connection."""

from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, cast

if TYPE_CHECKING:
    from oarlock.store.database.dialect import Dialect

T = TypeVar("T")
Rows = list[Any]

# Jobs can be claimed; a job has ended; a running job is to be cancelled.
Topic = Literal["work", "ended", "cancel"]


class Query(NamedTuple):
    """A statement's name, or its text if it is built at run time. A list of parameters runs it for each."""

    statement: str
    parameters: Mapping[str, Any] | list[dict[str, Any]]


Op = Generator[Query, Rows, T]

DIALECT = Query("dialect", {})
# Names no statement: its parameters go to the dialect's `on_news` once Oarlock's own transaction commits.
NEWS = "news"


def query(statement: str, /, **parameters: Any) -> Query:
    return Query(statement, parameters)


def for_each(statement: str, parameters: Sequence[dict[str, Any]]) -> Op[None]:
    if parameters:
        yield Query(statement, list(parameters))


def rows(statement: str, /, **parameters: Any) -> Op[Rows]:
    """The operation of running one statement."""
    return (yield Query(statement, parameters))


def column(statement: str, /, **parameters: Any) -> Op[list[Any]]:
    return [row[0] for row in (yield Query(statement, parameters))]


def now() -> Op[float]:
    return float((yield query("now"))[0][0])


def dialect() -> Op["Dialect"]:
    return cast("Dialect", (yield DIALECT))


def ring(topic: Topic) -> Op[None]:
    """Wake the processes that wait on this topic, once the transaction commits."""
    yield from (yield from dialect()).ring(topic)
