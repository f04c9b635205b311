"""A durable job queue whose jobs are rows in SQLite or PostgreSQL."""

from oarlock.app import App
from oarlock.client.encryption import Rotation
from oarlock.client.job import Job
from oarlock.client.job_sets import JobSet
from oarlock.model.call import Call
from oarlock.model.control_flow import Fail, RetryIn, Snooze
from oarlock.model.declarations.versions import Declaration
from oarlock.model.dependencies import Depends
from oarlock.model.errors import (
    ClaimLost,
    ConfigurationError,
    DatabaseUnavailable,
    InvalidJob,
    JobCancelled,
    JobFailed,
    JobNotFound,
    OarlockError,
    SchemaError,
)
from oarlock.model.limits import Limit
from oarlock.model.records import (
    CheckpointInfo,
    JobError,
    JobInfo,
    JobSetCounts,
    LimitInfo,
    PauseInfo,
    QueueInfo,
    StreamEntry,
    Subscription,
    WorkerInfo,
)
from oarlock.model.recurrence.definition import ScheduleRun
from oarlock.model.retry import Retry
from oarlock.store.jobs.erasure import Erasure
from oarlock.store.reports.workflow_reads import StepInfo, WorkflowInfo
from oarlock.store.schedules.schedules import ScheduleExists, ScheduleInfo, ScheduleNotFound
from oarlock.tasks.batch import current_batch
from oarlock.tasks.registry import Registry
from oarlock.tasks.running_job import RunningJob, current
from oarlock.tasks.task import Task
from oarlock.tasks.workflow import Step, Workflow
from oarlock.telemetry.events import JobEvent

__all__ = [
    "App",
    "Call",
    "CheckpointInfo",
    "ClaimLost",
    "ConfigurationError",
    "DatabaseUnavailable",
    "Declaration",
    "Depends",
    "Erasure",
    "Fail",
    "InvalidJob",
    "Job",
    "JobCancelled",
    "JobError",
    "JobEvent",
    "JobFailed",
    "JobInfo",
    "JobNotFound",
    "JobSet",
    "JobSetCounts",
    "Limit",
    "LimitInfo",
    "OarlockError",
    "PauseInfo",
    "QueueInfo",
    "Registry",
    "Retry",
    "RetryIn",
    "Rotation",
    "RunningJob",
    "ScheduleExists",
    "ScheduleInfo",
    "ScheduleNotFound",
    "ScheduleRun",
    "SchemaError",
    "Snooze",
    "Step",
    "StepInfo",
    "StreamEntry",
    "Subscription",
    "Task",
    "WorkerInfo",
    "Workflow",
    "WorkflowInfo",
    "current",
    "current_batch",
]
