"""`oarlock workflows`."""

from typing import Annotated, Any

import typer
from rich.text import Text

from oarlock.app import App
from oarlock.cli.common import (
    STATE_COLOURS,
    DatabaseOption,
    JsonOption,
    command_group,
    parse_time,
    print_fields,
    print_json,
    print_table,
)
from oarlock.model.errors import JobNotFound, OarlockError
from oarlock.store.reports import secret_arguments
from oarlock.store.reports.workflow_reads import StepInfo, WorkflowInfo

cli = command_group("Find, inspect, cancel and retry workflows.")

_COLOURS = STATE_COLOURS | {"partially_failed": "red", "skipped": "bright_black"}


def _status(described: WorkflowInfo | StepInfo) -> Text:
    return Text(described.status, style=_COLOURS.get(described.status, ""))


def _progress(workflow: WorkflowInfo) -> str:
    return f"{sum(step.status == 'completed' for step in workflow.steps)} of {len(workflow.steps)}"


def _jobs(step: StepInfo) -> object:
    if counts := step.fan_out:
        return f"{counts.completed} of {counts.total}" + (
            f", {counts.failed} failed" if counts.failed else ""
        )
    return step.job_id and str(step.job_id)


@cli.command("list")
def list_workflows(
    status: Annotated[
        str | None,
        typer.Option(help="created, running, completed, failed, partially_failed or cancelled."),
    ] = None,
    tenant: str | None = None,
    created_after: Annotated[str | None, typer.Option(metavar="TIME")] = None,
    created_before: Annotated[str | None, typer.Option(metavar="TIME")] = None,
    limit: int = 50,
    before: Annotated[int | None, typer.Option(help="Only workflows with a lower id: the next page.")] = None,
    database: DatabaseOption = None,
    as_json: JsonOption = False,
) -> None:
    """List workflows, the newest first."""
    filters: dict[str, Any] = {
        "status": status,
        "tenant": tenant,
        "created_after": parse_time("--created-after", created_after),
        "created_before": parse_time("--created-before", created_before),
    }
    app = App(database)
    found = app.workflows.list(limit=limit, after=before, **filters)
    found = app._database.run(secret_arguments.hidden_workflows(found))
    if as_json:
        return print_json(found)
    rows = [(w.id, w.name, _status(w), _progress(w), w.created_at, (w.error or "")[:60]) for w in found]
    return print_table(["id", "name", "status", "steps", "created", "error"], rows, "No workflows match.")


@cli.command()
def show(workflow_id: int, database: DatabaseOption = None, as_json: JsonOption = False) -> None:
    """Show one workflow and its steps. With --json, also its context."""
    app = App(database)
    if not (found := app._database.run(secret_arguments.hidden_workflows([app.workflows.get(workflow_id)]))):
        raise JobNotFound(workflow_id)
    [workflow] = found
    if as_json:
        return print_json(workflow)
    details = ("tenant", "retries", "parent_id", "created_at", "deadline_at", "finished_at", "error")
    print_fields(
        [("id", workflow.id), ("name", workflow.name), ("status", _status(workflow))]
        + [(name, getattr(workflow, name) or None) for name in details]
    )
    print()
    rows = [
        (s.name, _status(s), s.task or "(workflow)", ", ".join(s.after), _jobs(s), (s.error or "")[:80])
        for s in workflow.steps
    ]
    return print_table(["step", "status", "task", "after", "job", "error"], rows, "It has no steps.")


@cli.command()
def diagram(workflow_id: int, database: DatabaseOption = None, as_json: JsonOption = False) -> None:
    """Print a workflow as a Mermaid flowchart, with each step coloured by its status."""
    text = App(database).workflows.diagram(workflow_id)
    if as_json:
        print_json({"format": "mermaid", "diagram": text})
    else:
        print(text, end="")


def _change_command(action: str, done: str, summary: str) -> None:
    def change(workflow_id: int, database: DatabaseOption = None, as_json: JsonOption = False) -> None:
        workflows = App(database).workflows
        if not getattr(workflows, action)(workflow_id):
            status = workflows.get(workflow_id).status
            raise OarlockError(f"workflow {workflow_id} is {status}, and was not {done}")
        if as_json:
            print_json({done: 1})
        else:
            print(f"Workflow {workflow_id} {done}.")

    cli.command(action, help=summary)(change)


_change_command("cancel", "cancelled", "Cancel a workflow and its unfinished steps.")
_change_command("retry", "retried", "Run again the steps that did not complete.")
