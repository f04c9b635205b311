"""Worker processes."""

from oarlock.server.api.problems import Refusal
from oarlock.server.dashboard import listing
from oarlock.server.dashboard.request_context import Routes, Visit
from oarlock.server.dashboard.web import Response
from oarlock.store.reports import job_search, worker_reads

routes = Routes()


@routes.get("/workers")
def list_workers(visit: Visit) -> Response:
    visit.check_operator()
    return visit.show("workers.html", workers=visit.run(worker_reads.workers()))


@routes.get("/workers/ID")
def show_worker(visit: Visit, worker_id: int) -> Response:
    visit.check_operator()
    for worker in visit.run(worker_reads.workers()):
        if worker.id == worker_id:
            found = visit.run(job_search.find(job_search.Search(worker=worker_id), listing.PAGE))
            return visit.show("worker.html", worker=worker, found=found, rows=listing.rows(visit, found.ids))
    raise Refusal(404, "that worker is no longer running")
