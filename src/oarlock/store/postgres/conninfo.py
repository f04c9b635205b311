"""Reading a PostgreSQL connection string, in libpq's spelling or another client's."""

import re
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from oarlock.model.errors import ConfigurationError

_SSL_SWITCH = {"true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "disable"}
# What hosts and other clients add to a URL for their own pools and drivers, in lower case.
_OF_OTHER_CLIENTS = re.compile(
    r"pgbouncer|schema|currentschema|search_path|connection_limit|pool|pool_\w+|supa|uselibpqcompat"
    r"|socket_?timeout|timeout|command_timeout|\w*statement_cache_size|prepare_?threshold|prepared_statements"
    r"|charset|encoding|reconnect|serverversion|applicationname|conn_max_age|conn_health_checks|async_fallback"
    r"|default_query_exec_mode|statement_cache_capacity|binary_parameters|x-[\w-]+"
)
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")  # weakest first


def parse_conninfo(conninfo: str) -> dict[str, Any]:
    try:
        settings: dict[str, Any] = conninfo_to_dict(_in_libpq_spelling(conninfo))
    except psycopg.Error as error:
        # libpq quotes the part it could not read, which may be the password.
        cause = str(error).strip()
        if "@" in conninfo.partition("?")[2] or not cause.startswith("invalid URI query parameter"):
            cause = cause.replace('"="', "=").split('"')[0].removesuffix(" after ").rstrip(": ")
        raise ConfigurationError(f"bad database URL: {cause}") from None
    ports = str(settings.get("port", "")).replace(",", "")
    hosts = str(settings.get("host", ""))
    if (ports and not ports.isdigit()) or "@" in hosts[1:] or "@" in str(settings.get("dbname", "")):
        raise ConfigurationError(
            "bad database URL: the host or port is malformed; percent-encode any @, / or : in the password"
        )
    _strictness(settings.get("sslmode", "prefer"))
    return settings


def _in_libpq_spelling(conninfo: str) -> str:
    """Translate or drop the URL parameters that only other clients know."""
    url = re.fullmatch(r"(postgres(?:ql)?://(?:[^/@]*@)?[^?]*)\?(.*)", conninfo)
    if url is None:
        return conninfo
    parameters, ssl_modes = [], []
    for parameter in url[2].split("&"):
        name, _, value = parameter.partition("=")
        if name in ("ssl", "sslmode"):
            ssl_modes.append(_SSL_SWITCH.get(value.lower(), unquote(value)))
        elif name == "sslaccept":  # Prisma's
            ssl_modes += ["verify-full"] if value == "strict" else []
        elif parameter and not _OF_OTHER_CLIENTS.fullmatch(name.lower()):
            parameters.append(parameter)
    if ssl_modes:  # libpq would take the last, which may be the weakest
        parameters.append(f"sslmode={max(ssl_modes, key=_strictness)}")
    return f"{url[1]}?{'&'.join(parameters)}"


def _strictness(ssl_mode: str) -> int:
    if ssl_mode not in _SSL_MODES:
        raise ConfigurationError(f"bad database URL: sslmode must be one of {', '.join(_SSL_MODES)}")
    return _SSL_MODES.index(ssl_mode)


def label_of(settings: dict[str, Any]) -> str:
    user = f"{settings['user']}@" if "user" in settings else ""
    port = f":{settings['port']}" if "port" in settings else ""
    return f"postgresql://{user}{settings.get('host', '')}{port}/{settings.get('dbname', '')}"
