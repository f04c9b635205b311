"""Job options as plain JSON values: how the SQL functions, JSON lines and subscriptions spell them."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec

from oarlock.model import checks
from oarlock.model.errors import InvalidJob
from oarlock.model.limits import Limit
from oarlock.model.options import Settings
from oarlock.model.retry import Retry

_RETRY_FIELDS = vars(Retry()).keys()
_LIMIT_FIELDS = vars(Limit("any", concurrency=1)).keys()


def from_plain(plain: Mapping[str, Any]) -> dict[str, Any]:
    """Options as Python takes them. A null stands for an option that was not given."""
    options = {option: value for option, value in plain.items() if value is not None}
    for option in ("run_at", "expires"):
        if isinstance(options.get(option), str):
            try:
                options[option] = datetime.fromisoformat(options[option])
            except ValueError:
                raise checks.refuse(option, "an ISO 8601 time", options[option]) from None
    if "retry" in options:
        options["retry"] = Retry(**_fields("retry", options["retry"], _RETRY_FIELDS))
    if isinstance(options.get("limits"), list):
        limits = [_fields("a limit", limit, _LIMIT_FIELDS) for limit in options["limits"]]
        options["limits"] = [Limit(limit.pop("name", None), **limit) for limit in limits]
    return options


def to_plain(options: Mapping[str, Any]) -> dict[str, Any]:
    checked = Settings().overridden(options).values
    if "executor" in checked or "run_at" in checked or isinstance(checked.get("expires"), datetime):
        raise InvalidJob("executor, run_at and a time in expires cannot be stored for later jobs")
    if "job_set" in checked:
        raise InvalidJob("job_set cannot be stored for later jobs")
    if "secret" in checked:
        raise InvalidJob("secret cannot be stored for later jobs: declare it on the task")
    if "retry" in checked:
        checked["retry"] = msgspec.json.decode(checked["retry"])
    return dict(msgspec.to_builtins(checked))


def _fields(option: str, value: object, known: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise checks.refuse(option, "a JSON object", value)
    return {checks.choice(f"a field of {option}", k, known): v for k, v in value.items() if v is not None}
