"""A workflow as a Mermaid flowchart."""

import re

from oarlock.store.reports.workflow_reads import WorkflowInfo

_SHAPES = {"job": '["{}"]', "fan_out": '[/"{}"/]', "workflow": '[["{}"]]'}
_STYLES = {
    "pending": "fill:#f6f8fa,stroke:#8c959f",
    "running": "fill:#fff8c5,stroke:#bf8700",
    "completed": "fill:#dafbe1,stroke:#1a7f37",
    "failed": "fill:#ffebe9,stroke:#cf222e",
    "cancelled": "fill:#eaeef2,stroke:#57606a",
    "skipped": "fill:#ffffff,stroke:#8c959f,stroke-dasharray:4",
}
# Mermaid reads these as syntax wherever they stand.
_KEYWORDS = {
    *("end", "graph", "flowchart", "subgraph", "direction", "style", "linkStyle", "class", "classDef"),
    *("click", "call", "href", "default", "interpolate", "_self", "_blank", "_parent", "_top"),
}


def mermaid(workflow: WorkflowInfo, *, states: bool = True) -> str:
    """With `states`, each step is coloured by its status, and has that as its class."""
    ids: dict[str, str] = {}
    taken = set(_KEYWORDS)
    for n, step in enumerate(workflow.steps, 1):
        node = re.sub(r"[^A-Za-z0-9]", "_", step.name)
        while node in taken:
            node += f"_{n}"
        taken.add(node)
        ids[step.name] = node
    lines = [ids[step.name] + _SHAPES[step.kind].format(_escaped(step.name)) for step in workflow.steps]
    lines += [f"{ids[earlier]} --> {ids[step.name]}" for step in workflow.steps for earlier in step.after]
    for status, style in _STYLES.items() if states else ():
        if nodes := [ids[step.name] for step in workflow.steps if step.status == status]:
            lines += [f"classDef {status} {style},color:#1f2328", f"class {','.join(nodes)} {status}"]
    return "graph TD\n" + "".join(f"    {line}\n" for line in lines)


def _escaped(name: str) -> str:
    return re.sub(r"[^\w .,/-]", lambda match: f"#{ord(match[0])};", name)
