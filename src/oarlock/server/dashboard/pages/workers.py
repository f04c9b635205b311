"""Worker processes."""

from oarlock.server.dashboard import job_lists
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.request_context import RequestContext, Routes
from oarlock.server.errors import HttpError
from oarlock.store.reports import job_search, worker_reads

routes = Routes()


@routes.get("/workers")
def list_workers(context: RequestContext) -> Response:
    context.check_operator()
    return context.render("workers.html", workers=context.run(worker_reads.workers()))


@routes.get("/workers/ID")
def show_worker(context: RequestContext, worker_id: int) -> Response:
    context.check_operator()
    for worker in context.run(worker_reads.workers()):
        if worker.id == worker_id:
            found = context.run(job_search.find(job_search.Search(worker=worker_id), job_lists.PAGE))
            return context.render(
                "worker.html", worker=worker, found=found, rows=job_lists.rows(context, found.ids)
            )
    raise HttpError(404, "that worker is no longer running")
