"""Measure Oarlock beside its peers. A run at full scale of every system updates the results and the docs."""

import argparse
import functools
import inspect
import signal
import sys
import time
import traceback
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from benchmarks import chart, document, environments, results, scenarios
from benchmarks.bench import Bench
from benchmarks.errors import BenchmarkError
from benchmarks.table import results_table

# The comparisons run first, so that a run which is cut short has measured what most readers want.
FIRST = (
    "drain",
    "enqueue_bulk",
    "enqueue_single",
    "latency",
    "idle",
    "drain_sqlite",
    "latency_sqlite",
    "workloads",
    "workflows",
    "million",
)
SCENARIOS = dict.fromkeys(FIRST) | scenarios.discover()
RESULTS = environments.HOME / "results.json"
PAGE = environments.HOME.parent / "docs" / "performance.md"


def parse_arguments() -> argparse.Namespace:
    summaries = [f"  {name:<16}{inspect.getdoc(each).splitlines()[0]}" for name, each in SCENARIOS.items()]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["scenarios:", *summaries]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scenarios", nargs="*", metavar="scenario", help="which to run (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="trials of each system (default: 3)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies job counts and durations")
    parser.add_argument("--only", type=lambda names: names.split(","), default=[], help="systems, by commas")
    parser.add_argument("--output", type=Path, help="a JSON file to update instead, even from a partial run")
    parser.add_argument(
        "--publish", action="store_true", help="only redo the charts and the page from the results"
    )
    arguments = parser.parse_args()

    systems = {"oarlock", *(pins.stem for pins in (environments.HOME / "peers").glob("*.txt"))}
    for given, known in ((arguments.scenarios, SCENARIOS), (arguments.only, systems)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of: {', '.join(sorted(known))}")
    if arguments.rounds < 1 or not arguments.scale > 0:
        parser.error("--rounds and --scale must be positive")
    if arguments.output is None and arguments.scale == 1 and not arguments.only:
        arguments.output = RESULTS
    return arguments


def run_scenario(name: str, arguments: argparse.Namespace, console: Console) -> None:
    columns = (
        TextColumn(f"[bold]{name}"),
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    began = time.monotonic()
    # Drawing takes processor time from what is being measured, so do little of it.
    with Progress(*columns, console=console, transient=True, refresh_per_second=1) as progress:
        show = functools.partial(_show_progress, progress, progress.add_task("starting", total=1))
        only = frozenset(arguments.only)
        with Bench(rounds=arguments.rounds, scale=arguments.scale, only=only, show=show) as bench:
            measures = [measure for measure in SCENARIOS[name].run(bench) if measure.samples]
    seconds = time.monotonic() - began
    if not measures:
        return
    console.print(results_table(f"{name} ({seconds:.0f} s)", measures))
    if arguments.output:
        results.update(arguments.output, name, results.make_entry(bench, measures, seconds))
        if arguments.output.resolve() == RESULTS.resolve():
            publish()


def publish() -> None:
    entries = results.load(RESULTS)
    chart.draw(entries, environments.HOME)
    PAGE.write_text(document.rewrite(PAGE.read_text(), entries))


def _show_progress(progress: Progress, task: int, activity: str, fraction_done: float | None) -> None:
    progress.update(task, description=activity, completed=fraction_done)
    if not progress.console.is_terminal:
        progress.console.print(f"  {activity}", style="dim")


def main() -> None:
    arguments = parse_arguments()
    if arguments.publish:
        publish()
        return
    # Unwind on SIGTERM as on Ctrl-C, or the server and the workers would outlive the run.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 160)
    if results.scratch_filesystem() == "tmpfs":
        console.print(
            "[yellow]Temporary files are in memory, where commits are free. Point TMPDIR at a disk."
        )
    failed = []
    for name in arguments.scenarios or SCENARIOS:
        try:
            run_scenario(name, arguments, console)
        except Exception as error:
            # A long run is worth finishing without one of its scenarios.
            console.print(
                f"{name}: {error if isinstance(error, BenchmarkError) else traceback.format_exc()}",
                style="red",
                markup=False,
            )
            failed.append(name)
    if failed:
        sys.exit(f"Not measured: {', '.join(failed)}")
    console.print(f"Results are in {arguments.output}" if arguments.output else "A partial run is not saved.")


if __name__ == "__main__":
    main()
