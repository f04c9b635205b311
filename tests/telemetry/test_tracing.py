"""OpenTelemetry's providers are global, so it is switched on only in other processes."""

import asyncio
import json

import httpx
import pytest

from oarlock.server import Server

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{CALLER}-01"

TASKS = """
    from opentelemetry import metrics, trace
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

    class Noting(SpanExporter):
        def export(self, spans):
            for span in spans:
                note("span", **json.loads(span.to_json()))

    # Neither exports by itself within the test, so whatever arrives was flushed.
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Noting(), schedule_delay_millis=600_000))
    trace.set_tracer_provider(provider)
    noting = ConsoleMetricExporter(formatter=lambda data: note("metrics", **json.loads(data.to_json())) or "")
    metrics.set_meter_provider(MeterProvider([PeriodicExportingMetricReader(noting, 600_000)]))
    tracer = trace.get_tracer("test")

    class Bank:
        class Declined(Exception): ...

    @app.task(name="flaky", queue="q", secret=["token"], retry=Retry(delay=0))
    def flaky(token):
        with tracer.start_as_current_span("inside"):
            pass
        if oarlock.current().attempt == 1:
            raise Bank.Declined(token)

    @app.task(name="leaf")
    async def leaf(): ...

    @app.task(name="durable")
    async def durable():
        async def inner() -> int:
            with tracer.start_as_current_span("inside step"):
                return 1

        job = oarlock.current()
        await job.astep("once", inner)
        await job.agather([await job.aspawn("child", leaf.using(executor="process").bind())])

    if __name__ == "__main__":
        import httpx
        from oarlock.server import Server

        async def request():
            async with Server(app, api_keys=["key:acme"]) as server:
                http = httpx.AsyncClient(transport=httpx.ASGITransport(server), base_url="http://localhost")
                body = {"task_name": "flaky", "payload": {"token": "hunter2"}, "config": {"queue": "q"}}
                body["config"] |= {"retry_delay_secs": 0}
                headers = {"Authorization": "Bearer key", "traceparent": os.environ["PARENT"]}
                (await http.post("/api/v1/jobs", json=body, headers=headers)).raise_for_status()

        asyncio.run(request())
        flow = oarlock.Workflow("flow")
        flow.add("second", durable.bind(), after=[flow.add("first", leaf.bind())])
        app.subscriptions.add("happened", leaf)
        with tracer.start_as_current_span("request"):
            app.start(flow)
            asyncio.run(app.apublish("happened"))
"""


@pytest.mark.slow
def test_a_trace_runs_from_the_request_through_retries_steps_and_children(postgres_url, make_project):
    project = make_project(postgres_url)
    project.write(TASKS)
    assert project.start(python=["tasks.py"], env={"PARENT": TRACEPARENT}).wait() == 0
    untraced = project.app.enqueue("leaf")
    assert project.worker("--drain", ready=False).wait() == 0

    spans = {span["context"]["span_id"]: span for span in project.notes("span")}

    def path(span):
        parent, task = spans.get(span["parent_id"]), span["attributes"].get("oarlock.task")
        return f"{path(parent) + ' > ' if parent else ''}{span['name']}{f' ({task})' if task else ''}"

    sent, started = "send q (flaky)", "request > send oarlock.workflows (oarlock.workflow)"
    durable = f"{started} > process default (durable)"
    assert {path(span) for span in spans.values()} == {
        sent,
        f"{sent} > process q (flaky)",
        f"{sent} > process q (flaky) > inside",
        "request",
        "request > process default (leaf)",
        started,
        f"{started} > process default (leaf)",
        durable,
        f"{durable} > step",
        f"{durable} > step > inside step",
        f"{durable} > process default (leaf)",
        "process default (leaf)",
    }
    [send] = [span for span in spans.values() if path(span) == sent]
    [root] = [span for span in spans.values() if path(span) == "process default (leaf)"]
    first, second = [span for span in spans.values() if span["name"] == "process q"]
    assert root["attributes"]["messaging.message.id"] == str(untraced.id)
    assert (send["parent_id"], send["kind"]) == (f"0x{CALLER}", "SpanKind.PRODUCER")
    assert (second["context"]["trace_id"], second["kind"]) == (f"0x{TRACE}", "SpanKind.CONSUMER")
    assert second["attributes"] == {
        "messaging.system": "oarlock",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "q",
        "messaging.message.id": send["attributes"]["messaging.message.id"],
        "oarlock.task": "flaky",
        "oarlock.tenant": "acme",
        "oarlock.attempt": 2,
    }
    assert first["status"] == {"status_code": "ERROR", "description": "Declined: [secret]"}
    assert [event["attributes"]["exception.type"] for event in first["events"]] == ["tasks.Bank.Declined"]
    assert [span for span in spans.values() if span["status"]["status_code"] == "ERROR"] == [first]
    assert "hunter2" not in json.dumps(project.notes())

    def counts(name):
        return {
            point["attributes"].get("error.type"): point.get("count", point.get("value"))
            for note in project.notes("metrics")
            for resource in note["resource_metrics"]
            for scope in resource["scope_metrics"]
            for metric in scope["metrics"]
            for point in metric["data"]["data_points"]
            if metric["name"] == name and point["attributes"]["oarlock.task"] == "flaky"
        }

    assert (
        counts("messaging.client.sent.messages") == counts("messaging.client.operation.duration") == {None: 1}
    )
    assert counts("messaging.client.consumed.messages") == counts("oarlock.job.start_delay") == {None: 2}
    assert counts("messaging.process.duration") == {"Declined": 1, None: 1}


@pytest.mark.slow
@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_a_server_without_opentelemetry_passes_each_request_s_trace_on(app):
    async with Server(app, admin_token="admin") as server:
        http = httpx.AsyncClient(
            transport=httpx.ASGITransport(server),
            base_url="http://localhost/api/v1",
            headers={"Authorization": "Bearer admin"},
        )
        given = {"a": TRACEPARENT, "b": TRACEPARENT.replace("4b", "5b"), "bad": "00-<b>-1-01", "none": ""}
        await asyncio.gather(
            *(http.post("/jobs", json={"task_name": k}, headers={"traceparent": v}) for k, v in given.items())
        )
        flow = {"name": "flow", "steps": [{"name": "step", "task_name": "step"}]}
        await http.post("/workflows", json=flow, headers={"traceparent": TRACEPARENT, "tracestate": "a=b"})
        jobs = {}
        while len(jobs) < 5:
            leased = (await http.post("/queues/default/lease", json={"max_jobs": 5, "wait_secs": 30})).json()
            assert leased["jobs"]
            jobs |= {each["job"]["task_name"]: each["job"].get("metadata") or {} for each in leased["jobs"]}
    assert jobs == {
        "a": {"traceparent": given["a"]},
        "b": {"traceparent": given["b"]},
        "bad": {},
        "none": {},
        "step": {"traceparent": TRACEPARENT, "tracestate": "a=b"},
    }


def test_nothing_is_loaded_stored_or_wrapped_while_it_is_off(sqlite_url, make_project):
    project = make_project(sqlite_url)
    project.write("""
        import sys

        task = app.task(name="task")(lambda: None)
        jobs = [task.enqueue()]
        assert not [name for name in sys.modules if name.startswith(("opentelemetry", "prometheus"))]
        import opentelemetry.metrics, opentelemetry.trace  # as many libraries do
        jobs.append(task.enqueue())
        asyncio.run(app.worker(drain=True).run())
        assert [(app.job(job.id).state, app.job(job.id).meta) for job in jobs] == [("completed", {})] * 2
        assert not app._hooks.middleware and "oarlock.telemetry.otel" not in sys.modules
    """)
    script = project.start(python=["tasks.py"])
    assert script.wait() == 0, script.log
