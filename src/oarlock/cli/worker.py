"""`oarlock worker`."""

import logging
import os
import re
import shlex
import sys
from typing import Annotated, Literal

import typer

from oarlock.app import App
from oarlock.cli.common import DatabaseOption, comma_list, duration_option
from oarlock.model.errors import ConfigurationError, DatabaseLocked, DatabaseUnavailable
from oarlock.telemetry.logs import LogFormat, configure_logging
from oarlock.worker.loading import load_app
from oarlock.worker.settings import (
    DEFAULT_CONCURRENCY,
    DEFAULT_DEPLOY_WINDOW,
    DEFAULT_GRACE,
    DEFAULT_LEASE,
    WorkerSettings,
)

log = logging.getLogger("oarlock")

FIRST_CONTACT_TIMEOUT = 10.0

LogFormatOption = Annotated[LogFormat, typer.Option(help="Readable lines, or one JSON object a line.")]
LogLevelOption = Annotated[Literal["debug", "info", "warning", "error"], typer.Option(case_sensitive=False)]


def _parse_size(text: str) -> int:
    if not (size := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*(?:([kmg])i?b?)?", text.strip().lower())):
        raise typer.BadParameter(f"{text!r:.40} is no size: write it like 512MB or 2GB")
    return int(float(size[1]) * {"k": 2**10, "m": 2**20, "g": 2**30}[size[2] or "m"])


def worker(
    target: Annotated[
        str,
        typer.Argument(
            metavar="MODULE:APP", help="Where the App is. A folder, such as ./tasks, runs the programs in it."
        ),
    ],
    database: DatabaseOption = None,
    queues: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[=N],...", help="Serve only these queues; =N gives one N slots of its own."
        ),
    ] = None,
    labels: Annotated[
        list[str] | None, typer.Option(help="Take only jobs that have all these labels.")
    ] = None,
    exclude_labels: Annotated[
        list[str] | None, typer.Option(help="Take no job with any of these labels.")
    ] = None,
    concurrency: Annotated[int, typer.Option(help="Jobs at once in each process.")] = DEFAULT_CONCURRENCY,
    processes: Annotated[int, typer.Option(min=1, max=1024, help="Worker processes.")] = 1,
    lease: Annotated[float, duration_option("Time until a dead machine's jobs pass on.")] = DEFAULT_LEASE,
    grace: Annotated[float, duration_option("The time that jobs get at shutdown.")] = DEFAULT_GRACE,
    drain: Annotated[bool, typer.Option("--drain", help="Exit once nothing is ready or running.")] = False,
    crontab: Annotated[
        str | None, typer.Option(metavar="FILE", help="Declare the schedules in a graphile-worker crontab.")
    ] = None,
    health_port: Annotated[
        int | None, typer.Option(help="Serve /health, /ready and /metrics on this port.")
    ] = None,
    health_host: Annotated[str, typer.Option(help="The address of the health port.")] = "0.0.0.0",
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when a Python file or the crontab changes.")
    ] = False,
    log_format: LogFormatOption = "text",
    log_level: LogLevelOption = "info",
    max_jobs_per_process: Annotated[
        int | None, typer.Option(min=1, help="Replace a process once it has taken this many jobs.")
    ] = None,
    max_memory: Annotated[
        int | None,
        typer.Option(
            parser=_parse_size, metavar="SIZE", help="Replace a process that uses more, such as 512MB."
        ),
    ] = None,
    deploy_window: Annotated[
        float, duration_option("How long to leave a job for a newer worker, if its arguments do not fit.")
    ] = DEFAULT_DEPLOY_WINDOW,
) -> None:
    """Run jobs."""
    from oarlock.worker.health import HealthServer
    from oarlock.worker.processes import exiting
    from oarlock.worker.supervisor import Supervisor

    settings = WorkerSettings.checked(
        {
            "queues": dict(map(_queue_and_concurrency, comma_list(queues))) if queues else None,
            "labels": comma_list(labels),
            "exclude_labels": comma_list(exclude_labels),
            "concurrency": concurrency,
            "lease": lease,
            "grace": grace,
            "deploy_window": deploy_window,
            "drain": drain,
            "crontab": crontab,
            "max_jobs_per_process": max_jobs_per_process,
            "max_memory": max_memory,
        }
    )
    if reload:
        return _run_reloading(grace, crontab)
    # Before the import, which may be slow: some hosts kill a container that opens no port.
    health = None if health_port is None else HealthServer(health_host, health_port)
    app = load_app(target)
    if not app.tasks:
        raise ConfigurationError(f"{target} declares no task: import the modules that hold your tasks there")
    if database:
        app._point_at(database)
    configure_logging(log_format, log_level)
    if settings.crontab is not None:
        _check_crontab(app, settings.crontab)
    supervisor = Supervisor(app, target, settings, processes)
    if health:
        health.watch(app._database, lambda: supervisor.ready)
    try:
        app._database.ensure_schema(FIRST_CONTACT_TIMEOUT)
    except DatabaseUnavailable as error:
        # Start anyway if SQLite is only locked, or if a health port will report that the worker is not ready.
        if not health and not isinstance(error, DatabaseLocked):
            raise
    app.close()
    served = "every queue" if settings.queues is None else ", ".join(settings.queues)
    log.info("Serving %s of %s, with %d tasks", served, app._database.label, len(set(app.tasks.values())))
    supervisor.run()
    log.info("Stopped")
    exiting.bound_exit(0)
    return None


def _check_crontab(app: App, text: str) -> None:
    from oarlock.tasks.crontab import parse_crontab

    tasks = {definition.read_spec().task for definition in parse_crontab(app, text)}
    if not tasks:
        log.warning("The crontab has no schedule in it")
    for task in sorted(tasks - app.tasks.keys()):
        log.warning("The crontab names the task %r, which this worker cannot run", task)


def _queue_and_concurrency(text: str) -> tuple[str, int | None]:
    name, _, number = text.rpartition("=")
    return (name, int(number)) if name and number.isdecimal() else (text, None)


def _run_reloading(grace: float, crontab: str | None) -> None:
    try:
        import watchfiles
    except ImportError:
        raise ConfigurationError("--reload needs Oarlock's 'reload' extra") from None
    command = shlex.join(
        [sys.executable, "-m", "oarlock", *(arg for arg in sys.argv[1:] if arg != "--reload")]
    )
    is_python, also = watchfiles.PythonFilter(), [os.path.abspath(crontab)] if crontab else []
    watchfiles.run_process(
        os.getcwd(),
        *also,
        target=command,
        target_type="command",
        watch_filter=lambda change, path: path in also or is_python(change, path),
        sigint_timeout=int(grace) + 10,
    )
