"""Enqueueing a job from a form."""

import dataclasses

import msgspec

from oarlock.model.call import Call
from oarlock.model.retry import dump_retry, load_retry
from oarlock.server.dashboard import calls
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.request_context import Outcome, RequestContext, Routes, unchanged
from oarlock.store.flow import queues

routes = Routes()


@routes.get("/enqueue")
def show_form(context: RequestContext) -> Response:
    return context.render("enqueue.html", values=context.query.given, tasks=calls.known_tasks(context))


@routes.post("/enqueue")
def enqueue(context: RequestContext) -> Outcome:
    form, tasks = context.form, calls.known_tasks(context)
    args, task = calls.args_in_form(context), calls.task_in_form(context, tasks)
    call = calls.bind(
        context,
        tasks,
        task,
        args,
        queue=form.name("queue"),
        tenant=context.tenant_in(form),
        priority=form.priority(),
        delay=form.seconds("delay"),
        key=form.name("key"),
        labels=[label.strip() for label in form.text("labels").split(",") if label.strip()] or None,
    )
    if attempts := form.integer("attempts", 1):  # the rest of the retry policy is kept
        spec = call._spec
        of_queue = context.run(queues.defaults()).get(spec.queue, {}).get("retry")
        policy = dataclasses.replace(
            (not spec.retry and of_queue) or load_retry(spec.retry), attempts=attempts
        )
        call = Call(msgspec.structs.replace(spec, retry=dump_retry(policy)), call._args)
    context.site.check_quota(context.viewer.tenant, 1)
    [job] = context.app.enqueue_many([call])
    if not job.created:
        return unchanged(f"Job {job.id} already has that key.", f"/jobs/{job.id}")
    return Outcome(
        f"Enqueued job {job.id}.", f"/jobs/{job.id}", tasks.warning(task), on_job=(job.id, "enqueued")
    )
