"""`oarlock serve`."""

import logging
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from oarlock.app import App
from oarlock.cli.common import comma_list, not_blank
from oarlock.cli.worker import FIRST_CONTACT_TIMEOUT, LogFormatOption, LogLevelOption
from oarlock.model.errors import ConfigurationError, DatabaseUnavailable
from oarlock.telemetry.logs import configure_logging

log = logging.getLogger("oarlock")

MAX_SECRET_LENGTH = 16 * 1024 * 1024


def _option(name: str, help: str, *aliases: str, **more: Any) -> Any:
    """A flag that can also be set by OARLOCK_NAME, or by QueueFlow's QUEUEFLOW_NAME."""
    # A flag with an alias takes its variable's name from the alias. So --port reads OARLOCK_API_PORT, and
    # not OARLOCK_PORT, which Kubernetes sets to a URL when there is a service named `oarlock`.
    variables = [
        f"{prefix}_{(*aliases, name)[0]}".upper().replace("-", "_") for prefix in ("oarlock", "queueflow")
    ]
    flags = [f"--{each}" for each in (name, *aliases)]
    return typer.Option(*flags, help=help, envvar=variables, show_envvar=False, **more)


def _file_option(name: str) -> Any:
    return _option(f"{name}-file", f"Read --{name} from a file.", metavar="PATH")


def serve(
    database: Annotated[
        str | None,
        typer.Option(
            "--database",
            "--database-url",
            metavar="URL",
            callback=not_blank,
            help="Defaults to $OARLOCK_DATABASE_URL, then $DATABASE_URL, then sqlite:///oarlock.db.",
        ),
    ] = None,
    host: Annotated[str, _option("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("port", "0 picks a free one.", "api-port", min=0, max=65535)] = 8000,
    api_keys: Annotated[
        str | None, _option("api-keys", "Tenants' keys.", metavar="TOKEN:TENANT[:ro],...")
    ] = None,
    api_keys_file: Annotated[Path | None, _file_option("api-keys")] = None,
    jwt_secret: Annotated[
        str | None, _option("jwt-secret", "Accept HS256 JWTs, whose sub is the tenant.")
    ] = None,
    jwt_secret_file: Annotated[Path | None, _file_option("jwt-secret")] = None,
    jwt_audience: Annotated[str | None, _option("jwt-audience", "The aud that JWTs must have.")] = None,
    worker_token: Annotated[
        str | None, _option("worker-token", "Lets workers lease every tenant's jobs.")
    ] = None,
    worker_token_file: Annotated[Path | None, _file_option("worker-token")] = None,
    admin_token: Annotated[str | None, _option("admin-token", "Opens every route, for every tenant.")] = None,
    admin_token_file: Annotated[Path | None, _file_option("admin-token")] = None,
    read_only_token: Annotated[
        str | None,
        _option("read-only-token", "Reads every tenant's jobs and the metrics, and changes nothing."),
    ] = None,
    read_only_token_file: Annotated[Path | None, _file_option("read-only-token")] = None,
    dev: Annotated[bool, _option("dev", "Accept any token, from this machine only.")] = False,
    no_dashboard: Annotated[bool, _option("no-dashboard", "Serve nothing at /ui/.")] = False,
    root_path: Annotated[
        str, _option("root-path", "The prefix that a reverse proxy takes off each path.", metavar="/PATH")
    ] = "",
    cors_origins: Annotated[
        str, _option("cors-origins", "Let these web origins call.", metavar="URL,...")
    ] = "",
    max_request_rate: Annotated[
        str, _option("max-request-rate", "Requests a second for each tenant.", metavar="N,TENANT=N,...")
    ] = "",
    max_waiting_jobs: Annotated[
        str, _option("max-waiting-jobs", "Waiting jobs for each tenant.", metavar="N,TENANT=N,...")
    ] = "",
    min_schedule_interval: Annotated[
        str,
        _option(
            "min-schedule-interval",
            "The fewest seconds between a tenant's firings.",
            metavar="N,TENANT=N,...",
        ),
    ] = "",
    default_queue: Annotated[str, _option("default-queue", "For jobs that name no queue.")] = "default",
    retention_hours: Annotated[
        float | None, _option("retention-hours", "How long jobs created here stay on record.", min=0)
    ] = None,
    max_batch: Annotated[int, _option("max-batch", "The most jobs in one request.", min=1)] = 1000,
    max_body_bytes: Annotated[int, _option("max-body-bytes", "The largest request body.", min=1)] = 2**21,
    max_db_connections: Annotated[
        int, _option("max-db-connections", "Connections to the database, in all.", min=4)
    ] = 10,
    auto_migrate: Annotated[Literal["true", "false"], _option("auto-migrate", "Migrate at start.")] = "true",
    access_log: Annotated[bool, _option("access-log", "Log every request.")] = False,
    log_format: LogFormatOption = "text",
    log_level: LogLevelOption = "info",
) -> None:
    """Serve the HTTP API, and the dashboard at /ui/.

    Each of its own flags can also be set in the environment: --api-keys as OARLOCK_API_KEYS, and so on.
    """
    from oarlock.server import Server, uvicorn_runner
    from oarlock.server.auth import is_loopback

    if dev and not is_loopback(host):
        raise ConfigurationError(f"--dev accepts any token, so it serves loopback only, not {host}")
    keys = _secret("api-keys", api_keys, api_keys_file) or ""
    # One connection listens for wake-ups, and one reaps leases.
    app = App(database, migrate=auto_migrate == "true", pool_size=max_db_connections - 2)
    server = Server(
        app,
        api_keys=comma_list(re.sub(r"(?m)(^|\s)#.*", "", keys).splitlines()),
        jwt_secret=_secret("jwt-secret", jwt_secret, jwt_secret_file),
        worker_token=_secret("worker-token", worker_token, worker_token_file),
        admin_token=_secret("admin-token", admin_token, admin_token_file),
        read_only_token=_secret("read-only-token", read_only_token, read_only_token_file),
        jwt_audience=jwt_audience,
        dev=dev,
        root_path=root_path,
        dashboard=not no_dashboard,
        cors_origins=comma_list([cors_origins]),
        max_request_rate=_quota("max-request-rate", max_request_rate),
        max_waiting_jobs=_quota("max-waiting-jobs", max_waiting_jobs),
        min_schedule_interval=_quota("min-schedule-interval", min_schedule_interval),
        default_queue=default_queue,
        retention=None if retention_hours is None else retention_hours * 3600,
        max_batch=max_batch,
        max_body_bytes=max_body_bytes,
    )
    configure_logging(log_format, log_level)
    listener = uvicorn_runner.listen(host, port)
    try:
        app._database.ensure_schema(FIRST_CONTACT_TIMEOUT)
    except DatabaseUnavailable as error:
        log.warning("%s; answering 503 until it is back", error)
    log.info("Serving %s%s", app._database.label, " in development mode" if dev else "")
    uvicorn_runner.serve(server, listener, access_log=access_log)


def _secret(name: str, given: str | None, file: Path | None) -> str | None:
    if file is None:
        return given
    if given:
        raise ConfigurationError(f"give --{name} or --{name}-file, not both")
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(MAX_SECRET_LENGTH + 1)
    except OSError as error:
        raise ConfigurationError(f"--{name}-file cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigurationError(f"--{name}-file is not UTF-8 text") from None
    if len(text) > MAX_SECRET_LENGTH:
        raise ConfigurationError(f"--{name}-file is longer than {MAX_SECRET_LENGTH:,} characters")
    if not text.strip():
        raise ConfigurationError(f"--{name}-file is empty")
    return text.strip()


def _quota(name: str, text: str) -> dict[str, int]:
    quotas = {}
    for entry in comma_list([text]):
        tenant, _, number = entry.rpartition("=")
        if not number.strip().isdecimal():
            raise ConfigurationError(f"--{name} takes N or TENANT=N, not {entry!r}")
        quotas[tenant.strip() or "*"] = int(number)
    return quotas
