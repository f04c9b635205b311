"""One module per scenario, found by being here.

A scenario has a docstring, whose first line goes in `--help`, and a function `run(bench: Bench)` that yields
`Measure`s. `drain_sqlite` is a short example. To bring in another system, pin it in `peers/NAME.txt`, write
`drivers/NAME.py`, and declare a `System` in the scenario.
"""

import importlib
import pkgutil
from types import ModuleType


def discover() -> dict[str, ModuleType]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}") for name in names}
