"""A bounded set of connections, opened on demand and shared by threads."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

from oarlock.model.errors import DatabaseUnavailable
from oarlock.store.database.deadline import Deadline, Timeout


class Pooled(Protocol):
    def usable(self) -> bool:
        """Whether it can be reused, as far as that is known without a round trip."""

    def answers(self, deadline: Deadline) -> bool:
        """Whether it still reaches the database, if it has been idle for long enough to doubt that."""

    def close(self) -> None: ...


C = TypeVar("C", bound=Pooled)


class Pool(Generic[C]):
    """Connects in the thread that asks, so a wrong password is that caller's error and not a timeout."""

    def __init__(self, connect: Callable[[Deadline], C], size: int) -> None:
        self._connect = connect
        self._idle: list[C] = []
        self._size = self._free = size
        self._lock = threading.Lock()
        self._waiting: deque[queue.SimpleQueue[None]] = deque()

    def take(self, timeout: Timeout) -> C:
        deadline = Deadline.of(timeout)
        self._reserve(deadline)
        try:
            while connection := self._pop_idle():
                if connection.usable():
                    if connection.answers(deadline):
                        return connection
                    self.close_idle()  # the others have been idle longer, and each would time out too
                connection.close()
            return self._connect(deadline)
        except BaseException:
            self._release()
            raise

    def give_back(self, connection: C) -> None:
        if self._free < 0:
            connection.close()
        else:
            self._idle.append(connection)
        self._release()

    def discard(self, connection: C) -> None:
        connection.close()
        self._release()

    def close_idle(self) -> None:
        while connection := self._pop_idle():
            connection.close()

    @contextmanager
    def one_fewer(self) -> Iterator[None]:
        """Shrink the pool by one while a connection is held outside it. It never shrinks below two."""
        with self._lock:
            shrinks = self._size > 2
            self._size -= shrinks
            self._free -= shrinks
        self.close_idle()
        try:
            yield
        finally:
            if shrinks:
                with self._lock:
                    self._size += 1
                self._release()

    def _reserve(self, deadline: Deadline) -> None:
        """Reserve a connection. Waiters are served in order, so that a busy thread starves no other."""
        with self._lock:
            if self._free > 0:
                self._free -= 1
                return
            # The class is looked up now, as gevent may have patched it.
            turn: queue.SimpleQueue[None] = queue.SimpleQueue()
            self._waiting.append(turn)
        try:
            turn.get(timeout=deadline.left())
        except BaseException as error:
            with self._lock:
                granted = turn not in self._waiting
                if not granted:
                    self._waiting.remove(turn)
            if granted:
                self._release()
            if isinstance(error, queue.Empty):
                raise DatabaseUnavailable(
                    f"no connection became free within {deadline.seconds:g} s"
                ) from None
            raise

    def _release(self) -> None:
        with self._lock:
            if self._waiting and self._free >= 0:
                self._waiting.popleft().put(None)
            else:
                self._free += 1

    def _pop_idle(self) -> C | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None
