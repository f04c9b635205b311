"""Building a `Call` from a form's task and arguments, with that task's declared options."""

import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

from oarlock.model import checks
from oarlock.model.call import Call
from oarlock.model.declarations.versions import Declaration
from oarlock.model.errors import InvalidJob
from oarlock.model.unset import given
from oarlock.server.dashboard.request_context import RequestContext
from oarlock.store.reports import worker_reads


class Tasks(NamedTuple):
    """What a dashboard knows of tasks."""

    # The tasks whose options and parameters are known, from the app or from a published declaration.
    declared: set[str]
    # `declared`, and the tasks that workers list by name only.
    names: list[str]
    published: dict[str, Declaration]

    def warning(self, task: str) -> str:
        if task in self.declared:
            return ""
        known = "has no published declaration" if task in self.names else "is known to no Python worker"
        return (
            f"The task “{task}” {known}, so its arguments were not checked, and any queue, limits "
            "and retry policy in its code were not applied."
        )


def known_tasks(context: RequestContext) -> Tasks:
    published = {each.task: each for each in reversed(context.app.declarations.list())}
    declared = {*context.app.tasks, *published}
    named = {task for worker in context.run(worker_reads.workers()) for task in worker.tasks}
    return Tasks(declared, sorted(declared | named), published)


def task_in_form(context: RequestContext, tasks: Tasks) -> str:
    """Refuse an unknown name that may be misspelt, unless the form has `anyway`."""
    task = context.form.required("task")
    if task not in tasks.names and not context.form.text("anyway"):
        alike = difflib.get_close_matches(task[: checks.MAX_NAME_BYTES], tasks.names, 1)
        if alike or tasks.declared:
            hint = f": did you mean “{alike[0]}”?" if alike else ""
            raise InvalidJob(f"no task named “{task:.200}” is declared{hint}")
    return task


def args_in_form(context: RequestContext) -> dict[str, Any]:
    if not isinstance(args := context.form.json("args"), dict | None):
        raise checks.refuse("args", 'a JSON object, such as {"user_id": 7}', args)
    return args or {}


def bind(
    context: RequestContext, tasks: Tasks, task: str, args: Mapping[str, Any], **options: Any
) -> Call[Any]:
    """An option that is None is left to the task's declaration, and then to the queue."""
    app, defaults = context.app, {} if task in context.app.tasks else given(**context.site.job_defaults)
    if declaration := tasks.published.get(task):
        defaults = {
            name: value for name, value in defaults.items() if name not in {"queue", *declaration.options}
        }
    call = app.bind(task, args, **defaults | given(**options))
    context.run(app._declared.refresh())
    call = app._declared.apply(call)
    if app._keyring.wants(call._spec) and not app._keyring.ids:
        raise InvalidJob(f"the jobs of “{task}” are encrypted, and this dashboard has no encryption key")
    return call
