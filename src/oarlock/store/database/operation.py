"""Operations: generators that yield queries and receive rows, so one body serves every connection."""

from collections.abc import Sequence
from typing import Any, cast

from oarlock.model.secrets.encryption import Cipher
from oarlock.store.database.dialect import Dialect
from oarlock.store.database.query import Op as Op
from oarlock.store.database.query import Query as Query
from oarlock.store.database.query import Rows as Rows
from oarlock.store.database.query import T as T
from oarlock.store.database.query import Topic as Topic

# Not a statement: the runner answers it with the `Dialect`.
DIALECT = Query("dialect", {})
# Not a statement: the runner collects its parameters, and passes them to `Dialect.on_events` after Oarlock
# commits.
EVENTS = "events"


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


def dialect() -> Op[Dialect]:
    return cast(Dialect, (yield DIALECT))


def cipher_of(meta: str | None, *, for_display: bool = False) -> Op[Cipher]:
    return (yield from dialect()).keyring.cipher(meta, for_display=for_display)


def notify(topic: Topic) -> Op[None]:
    """Wake the processes that wait on this topic, once the transaction commits."""
    yield from (yield from dialect()).notify(topic)
