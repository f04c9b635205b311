"""The errors that Oarlock raises."""


class OarlockError(Exception):
    """The base of every error that Oarlock raises."""


class InvalidJob(OarlockError, ValueError):
    """An argument or an option was refused. Nothing was written."""


class ConfigurationError(OarlockError):
    """A setting cannot work: a bad URL, a missing extra, an application that does not import."""


class DatabaseUnavailable(OarlockError):
    """The database did not answer, or stayed locked. A write that raises this may have committed."""


class DatabaseLocked(DatabaseUnavailable):
    """Another transaction held a key, or the SQLite file, for longer than the call could wait."""


class SchemaError(OarlockError):
    """The database's schema is missing, too old or too new for this version."""


class ClaimLost(OarlockError):
    """This attempt no longer holds its job, so its write was refused."""


class JobNotFound(OarlockError, LookupError):
    """No such job: it never existed, is not committed yet, or has been deleted."""

    def __init__(self, job_id: int) -> None:
        super().__init__(job_id)
        self.job_id = job_id

    def __str__(self) -> str:
        return f"job {self.job_id} does not exist"


class JobEnded(OarlockError):
    """A job that was awaited ended without a result."""

    def __init__(self, job_id: int, reason: str, error: str | None = None) -> None:
        super().__init__(job_id, reason, error)
        self.job_id = job_id
        self.reason = reason
        self.error = error


class JobFailed(JobEnded):
    def __str__(self) -> str:
        return f"job {self.job_id} failed ({self.reason}): {self.error}"


class JobCancelled(JobEnded):
    def __str__(self) -> str:
        return f"job {self.job_id} was cancelled ({self.reason})"
