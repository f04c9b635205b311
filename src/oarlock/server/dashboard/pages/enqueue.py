"""Enqueueing a job from a form."""

from typing import Any

from oarlock.model import checks
from oarlock.model.call import Call
from oarlock.model.errors import InvalidJob
from oarlock.model.retry import Retry
from oarlock.server.dashboard.request_context import Routes, Visit
from oarlock.server.dashboard.web import Response
from oarlock.store.reports import worker_reads

routes = Routes()


@routes.get("/enqueue")
def show_form(visit: Visit, error: str | None = None) -> Response:
    values = visit.form.given if error else visit.query.given
    return visit.show(
        "enqueue.html", status=400 if error else 200, error=error, values=values, tasks=known_tasks(visit)
    )


@routes.post("/enqueue")
def enqueue(visit: Visit) -> Response:
    form = visit.form
    try:
        attempts = form.integer("attempts", 1)
        call = call_in_form(
            visit,
            priority=form.priority(),
            delay=form.seconds("delay"),
            key=form.name("key"),
            labels=[label.strip() for label in form.text("labels").split(",") if label.strip()] or None,
            retry=attempts and Retry(attempts=attempts),
        )
        visit.site.check_room(visit.viewer.tenant, 1)
        [job] = visit.app.enqueue_many([call])
    except InvalidJob as error:
        return show_form(visit, str(error))
    message = f"Enqueued job {job.id}." if job.created else f"Job {job.id} already has that key."
    return visit.done(message, f"/jobs/{job.id}")


def call_in_form(visit: Visit, **options: Any) -> Call[Any]:
    """A blank field leaves its option to the task's declaration, and then to the queue."""
    task, args = visit.form.required("task").strip(), visit.form.json("args")
    if not isinstance(args, dict | None):
        raise checks.refuse("args", 'a JSON object, such as {"user_id": 7}', args)
    options |= {"queue": visit.form.name("queue"), "tenant": visit.tenant_in(visit.form)}
    if task not in visit.app.tasks:
        options = visit.site.job_defaults | {
            name: value for name, value in options.items() if value is not None
        }
    return visit.app.bind(task, args, **{name: value for name, value in options.items() if value is not None})


def known_tasks(visit: Visit) -> list[str]:
    return sorted(
        {*visit.app.tasks, *(task for worker in visit.run(worker_reads.workers()) for task in worker.tasks)}
    )
