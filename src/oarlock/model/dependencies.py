"""`Depends`, which marks a parameter that the worker supplies, and finding the parameters so marked."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from oarlock.model import checks
from oarlock.model.conversion import annotations


class Dependency(NamedTuple):
    """The fields are named as those of FastAPI's `Depends`, so that either can mark a parameter."""

    dependency: Callable[..., Any]
    use_cache: bool = True


def Depends(dependency: Callable[..., Any], *, use_cache: bool = True) -> Any:
    """Have the worker supply a parameter with what `dependency` returns or yields, anew for each attempt.

    As the parameter's default it also keeps a type checker from asking callers for the argument.
    """
    if not callable(dependency):
        raise checks.refuse("what Depends takes", "a function", dependency)
    return Dependency(dependency, use_cache)


@lru_cache(maxsize=1024)
def dependencies_of(function: Callable[..., Any]) -> dict[str, Dependency]:
    found = {}
    parameters: Iterable[Any] = ()
    with suppress(ValueError):  # a built-in has no signature
        parameters = annotations.signature_of(function).parameters.values()
    for parameter in parameters:
        annotation = None
        with suppress(NameError, TypeError):  # reported if an argument is given for it
            annotation = annotations.resolve(parameter.annotation, function)
        annotation = getattr(annotation, "__value__", annotation)
        for mark in (*getattr(annotation, "__metadata__", ()), parameter.default):
            if isinstance(mark, Dependency) or (
                type(mark).__name__ == "Depends" and hasattr(mark, "dependency")
            ):
                supplier: Any = mark.dependency or getattr(annotation, "__origin__", annotation)
                found[parameter.name] = Dependency(supplier, mark.use_cache)
    return found
