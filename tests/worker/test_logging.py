"""A worker's log, under the logging set-ups that applications have."""

import json

import pytest

from oarlock import Retry

FAILING = """
@app.task(name="charge")
def charge():
    {in_task}
    raise ValueError("declined")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("at_import", "in_task"),
    [
        ("logging.config.dictConfig({'version': 1})", ""),
        ("app.on_startup(lambda: logging.config.dictConfig({'version': 1}))", ""),
        ("", "logging.config.dictConfig({'version': 1, 'root': {'handlers': []}})"),
        ("logging.basicConfig()", ""),
        ("logging.basicConfig(format='%(message)s'); logging.config.dictConfig({'version': 1})", ""),
    ],
)
def test_a_failure_is_logged_with_its_job_and_traceback(make_project, sqlite_url, at_import, in_task):
    project = make_project(sqlite_url)
    project.write(f"import logging.config\n{at_import}\n" + FAILING.format(in_task=in_task))
    job = project.app.enqueue("charge", retry=Retry(attempts=1))
    worker = project.worker("--drain", ready=False)
    assert worker.wait() == 0
    assert worker.log.count(f"[charge #{job.id}, attempt 1] Failed (exhausted): ValueError: declined") == 1
    assert worker.log.count('raise ValueError("declined")') == 1


@pytest.mark.slow
def test_json_lines_keep_extra_fields_and_name_the_queue_and_tenant(make_project, sqlite_url):
    project = make_project(sqlite_url)
    project.write(
        """
        import logging, decimal

        @app.task(name="ship", secret=["token"])
        def ship(token: str):
            extra = {"order_id": 41, "total": decimal.Decimal("1.5"), "level": "gold", "auth": {"t": token}}
            logging.getLogger("shop").info("x", extra=extra)
            oarlock.current().logger.info("x", extra=extra)
        """
    )
    project.app.enqueue("ship", {"token": "t0ken"}, queue="post", tenant="acme")
    worker = project.worker("--drain", "--log-format", "json", ready=False)
    assert worker.wait() == 0
    lines = [line for line in map(json.loads, worker.log.splitlines()) if line["message"] == "x"]
    wanted = {
        "order_id": 41,
        "total": "1.5",
        "level": "info",
        "extra_level": "gold",
        "queue": "post",
        "tenant": "acme",
    }
    assert [{name: line[name] for name in wanted} for line in lines] == [wanted] * 2
    assert "t0ken" not in worker.log
