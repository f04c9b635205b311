"""The results of `oarlock doctor`'s checks."""

import msgspec


class Finding(msgspec.Struct, frozen=True):
    """One check's result. Only a problem has a remedy."""

    check: str
    ok: bool
    message: str
    remedy: str | None = None


def fine(check: str, message: str) -> Finding:
    return Finding(check, True, message)


def problem(check: str, message: str, remedy: str) -> Finding:
    return Finding(check, False, message, remedy)


def megabytes(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"
