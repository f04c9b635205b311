"""Finding an application from the `module:app` that a command line names."""

import importlib
import os
import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Any

from oarlock.client.client import Client
from oarlock.model.errors import ConfigurationError
from oarlock.tasks.registry import Registry


def load_app(target: str) -> Any:
    """Import an App. `target` may be a file's path, and may omit `:app` if the module has just one.

    A folder's path, with a slash in it, stands for an App of the programs there.
    """
    if "/" in target and os.path.isdir(target):
        programs = pkgutil.resolve_name("oarlock:App")()  # by name, as nothing below App may import it
        programs.executables(target)
        return programs
    module_name, _, attribute = target.partition(":")
    root = Path.cwd()
    if module_name.endswith(".py"):
        file = Path(os.path.abspath(module_name))
        if not file.is_relative_to(root):
            root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
        module_name = ".".join(file.relative_to(root).with_suffix("").parts)
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise ConfigurationError(f"cannot import {module_name!r}: {_summary(error)}") from error
    if attribute:
        app = getattr(module, attribute, None)
        if not _is_app(app):
            found = "does not exist" if app is None else f"is a {type(app).__name__}"
            raise ConfigurationError(f"{target} {found}; name an oarlock.App")
        return app
    apps = {value for value in vars(module).values() if _is_app(value)}
    if len(apps) != 1:
        raise ConfigurationError(
            f"{module_name} has {len(apps)} oarlock.App objects; write {module_name}:NAME"
        )
    return apps.pop()


def _is_app(value: object) -> bool:
    return isinstance(value, Client) and isinstance(value, Registry)


def _summary(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
