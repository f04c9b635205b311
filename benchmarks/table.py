"""The results as a table: each measure's figures beside its bars."""

from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from benchmarks.measures import Measure, Verdict, format_figure


def results_table(scenario: str, measures: Sequence[Measure]) -> Table:
    table = Table(title=scenario, title_justify="left", box=box.SIMPLE_HEAD, show_lines=True, expand=True)
    table.add_column("Measure", ratio=3)
    table.add_column("Median (range)", ratio=5)
    table.add_column("Bars", ratio=4)
    for measure in measures:
        heading = Text.assemble((measure.title, "bold"), f"\n{measure.unit}\n", (measure.note, "dim"))
        heading.rstrip()
        table.add_row(heading, _figures(measure), _bars(measure))
    return table


def _figures(measure: Measure) -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(justify="right", no_wrap=True)
    grid.add_column(style="dim")
    for label, median in measure.medians().items():
        values = measure.samples[label]
        spread = f"({format_figure(min(values))} to {format_figure(max(values))})" if len(values) > 1 else ""
        grid.add_row(label, format_figure(median), spread)
    return grid


def _bars(measure: Measure) -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    for verdict in measure.verdicts():
        missed = Text("short", "yellow") if verdict.bar.aim else Text("MISSED", "bold red")
        grid.add_row(Text("met", "green") if verdict.met else missed, _explain(verdict, measure))
    return grid


def _explain(verdict: Verdict, measure: Measure) -> str:
    bar = verdict.bar
    subject = "" if bar.subject == "oarlock" else f"{bar.subject}: "
    reached = f"{verdict.reached:.2f}x {verdict.rival}" if verdict.rival else format_figure(verdict.reached)
    relation = "≤" if measure.lower_is_better else "≥"
    return f"{subject}{reached} ({'aim' if bar.aim else 'must'} {relation} {bar.target:.4g})"
