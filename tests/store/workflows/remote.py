"""Running jobs by hand, as a worker in another language would, with no Python worker present."""

import json

from oarlock.model.claims import Failure, Outcome, Scope
from oarlock.store.fetching import maintenance
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.jobs import outcomes as settling
from tests.support.helpers import sql


class Remote:
    def __init__(self, app):
        self._app = app
        [(self._lease,)] = sql(app, "open_lease", kind="remote", period=86400, about=None)
        self._claimer = Claimer(app._database, Scope())

    def claim(self):
        """Every ready job, by its step's name, with the index if it is one of a fan-out."""
        claims = []
        self._claimer.scanner.scan()
        while more := self._claimer.claim(self._lease, 1000):
            claims += more
        named = {_name(claim): claim for claim in claims}
        assert len(named) == len(claims)
        return named

    def complete(self, claim, result=None):
        self.report(Outcome(claim, "completed", json.dumps(result)))

    def fail(self, claim, message="no"):
        self.report(Outcome(claim, "failed", failure=Failure("Error", message), reason="permanent"))

    def report(self, *outcomes):
        self._app._database.run(settling.settle(outcomes))
        self.reconcile()

    def reconcile(self):
        self._app._database.run(maintenance.reconcile(0.0))


def _name(claim):
    step, index = json.loads(claim.meta)["workflow_step"], json.loads(claim.args).get("_index")
    return step if index is None else f"{step}[{index}]"


def statuses(app, job):
    return {step.name: step.status for step in app.workflows.get(job.id).steps}
