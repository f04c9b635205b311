"""A temporary schema and worker for a demo, both removed afterwards."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType

from oarlock.app import App
from oarlock.model.errors import OarlockError
from oarlock.store.database import migrations


class DemoEnvironment:
    def __init__(self, module: ModuleType, folder: Path) -> None:
        self.app: App = module.app
        self._module = module
        self._folder = folder
        self._log = folder / "worker.log"
        self._worker: subprocess.Popen[bytes] | None = None

    def start_worker(self, *options: str) -> None:
        database = self.app._database
        command = [sys.executable, "-m", "oarlock", "worker", f"{self._module.__name__}:app", "--grace=0"]
        command += [*options, "--log-level=warning"]
        # The URL goes in the environment, because any local user can read a command line's password.
        place = {"OARLOCK_DATABASE_URL": database.url, "OARLOCK_SCHEMA": database.settings.schema}
        with self._log.open("w") as log:
            self._worker = subprocess.Popen(
                command, cwd=self._folder, env=os.environ | place, stdout=log, stderr=log
            )

    def check_worker(self) -> None:
        if self._worker and self._worker.poll() is not None:
            last_line = self._log.read_text().strip().rpartition("\n")[2]
            raise OarlockError(f"the demo's worker exited: {last_line}")

    def stop_worker(self) -> None:
        if self._worker:
            self._worker.terminate()
            self._worker.wait()


@contextmanager
def demo_environment(module: ModuleType, url: str | None) -> Iterator[DemoEnvironment]:
    """The demo has a schema of its own, so it can share a database with real queues."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # so that these clear up as Ctrl-C does
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="oarlock-demo-")))
        environment = DemoEnvironment(module, folder)
        app = environment.app
        app._point_at(url or f"sqlite:///{folder}/demo.db", f"oarlock_demo_{secrets.token_hex(4)}")
        stack.callback(app.close)
        app.migrate()
        stack.callback(migrations.remove, app._database)
        stack.callback(environment.stop_worker)
        yield environment
