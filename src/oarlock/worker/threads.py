"""The threads that run sync tasks."""

from collections.abc import Callable
from queue import SimpleQueue

from oarlock.background import start_loop


class ThreadPool:
    """Grows on demand. Unlike a ThreadPoolExecutor's threads, a stuck one cannot block the process's exit."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._idle: list[None] = []

    def submit(self, call: Callable[[], object]) -> None:
        try:
            self._idle.pop()
        except IndexError:
            start_loop("job", self._serve)
        self._calls.put(call)

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
            del call
            self._idle.append(None)
        self._calls.put(None)
