"""Enqueueing a job from a form."""

from typing import Any

from oarlock.model import checks
from oarlock.model.call import Call
from oarlock.model.retry import Retry
from oarlock.model.unset import given
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.request_context import Outcome, RequestContext, Routes
from oarlock.store.reports import worker_reads

routes = Routes()


@routes.get("/enqueue")
def show_form(context: RequestContext) -> Response:
    values = context.query.given
    return context.render("enqueue.html", values=values, tasks=known_tasks(context))


@routes.post("/enqueue")
def enqueue(context: RequestContext) -> Outcome:
    form = context.form
    attempts = form.integer("attempts", 1)
    call = call_in_form(
        context,
        priority=form.priority(),
        delay=form.seconds("delay"),
        key=form.name("key"),
        labels=[label.strip() for label in form.text("labels").split(",") if label.strip()] or None,
        retry=attempts and Retry(attempts=attempts),
    )
    context.site.check_quota(context.viewer.tenant, 1)
    [job] = context.app.enqueue_many([call])
    message = f"Enqueued job {job.id}." if job.created else f"Job {job.id} already has that key."
    return Outcome(message, f"/jobs/{job.id}", changed=job.created, on_job=(job.id, "enqueued"))


def call_in_form(context: RequestContext, **options: Any) -> Call[Any]:
    """A blank field leaves its option to the task's declaration, and then to the queue."""
    task, args = context.form.required("task").strip(), context.form.json("args")
    if not isinstance(args, dict | None):
        raise checks.refuse("args", 'a JSON object, such as {"user_id": 7}', args)
    options = given(**options, queue=context.form.name("queue"), tenant=context.tenant_in(context.form))
    defaults = {} if task in context.app.tasks else given(**context.site.job_defaults)
    return context.app.bind(task, args, **defaults | options)


def known_tasks(context: RequestContext) -> list[str]:
    return sorted(
        {
            *context.app.tasks,
            *(task for worker in context.run(worker_reads.workers()) for task in worker.tasks),
        }
    )
