"""Drives an operation on a connection, sync or async."""

from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar, cast

from oarlock.store.database.dialect import Dialect
from oarlock.store.database.operation import DIALECT, EVENTS, Op, Rows, T
from oarlock.store.database.statements import Statement, Style

R = TypeVar("R")

BEGIN = Statement("begin", writes=False)
COMMIT = Statement("commit", writes=False)
ROLLBACK = Statement("rollback", writes=False)


class TransactionPlan(NamedTuple):
    """The statement to run before an operation's first write, and whether to commit after its last."""

    begin: Statement | None = None
    commit: bool = False


class Step(NamedTuple):
    statement: Statement
    parameters: Any


Steps = Generator[Step, Rows, T]


def steps(op: Op[T], dialect: Dialect, plan: TransactionPlan) -> Steps[T]:
    """The operation's queries as statements, with the transaction's own around them."""
    begun = False
    answer: Any = None
    events: list[Any] = []
    try:
        while True:
            try:
                query = op.send(answer)
            except StopIteration as done:
                result = cast(T, done.value)
                break
            if query is DIALECT:
                answer = dialect
                continue
            if query.statement is EVENTS:
                events.append(query.parameters)
                continue
            statement = dialect.statement(query.statement)
            parameters = dialect.encoding.fit(query.parameters) if dialect.encoding else query.parameters
            if statement.writes and plan.begin and not begun:
                begun = True  # set before the yield, so that a cancellation just after BEGIN still rolls back
                yield Step(plan.begin, {})
            answer = yield Step(statement, parameters)
        if begun and plan.commit:
            yield Step(COMMIT, {})
    except GeneratorExit:
        raise
    except BaseException:
        if begun and plan.commit:
            with suppress(Exception):  # the first error is the one to report
                yield Step(ROLLBACK, {})
        raise
    if events and plan.commit:
        dialect.on_events(events)
    return result


def drive(work: Generator[R, Any, T], execute: Callable[[R], Any]) -> T:
    """Answer each request that `work` yields, and raise in it whatever answering raises."""
    try:
        step = next(work)
        while True:
            try:
                rows = execute(step)
            except BaseException as error:
                step = work.throw(error)
            else:
                step = work.send(rows)
    except StopIteration as done:
        return cast(T, done.value)


async def adrive(work: Generator[R, Any, T], execute: Callable[[R], Awaitable[Any]]) -> T:
    try:
        step = next(work)
        while True:
            try:
                rows = await execute(step)
            except BaseException as error:
                step = work.throw(error)
            else:
                step = work.send(rows)
    except StopIteration as done:
        return cast(T, done.value)


def calls(statement: Statement, parameters: Any, style: Style) -> list[tuple[str, Any]]:
    """The (text, values) of each execution: one, or one for each item if `parameters` is a list."""
    each = parameters if isinstance(parameters, list) else [parameters]
    return [(statement.text[style], statement.values(one, style)) for one in each]
