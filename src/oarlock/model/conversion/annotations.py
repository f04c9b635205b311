"""Evaluating a function's annotations, including those that name types imported under `TYPE_CHECKING`."""

import ast
import inspect
import sys
import typing
from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

_UNEVALUATED: dict[str, Any] = {}
if sys.version_info >= (3, 14):  # where reading a signature would evaluate its annotations
    import annotationlib

    _UNEVALUATED["annotation_format"] = annotationlib.Format.FORWARDREF


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    return inspect.signature(function, follow_wrapped=follow_wrapped, **_UNEVALUATED)


def resolve(annotation: object, function: Callable[..., Any]) -> Any:
    """Evaluates it alone, so that another annotation of the function cannot make it fail."""
    if annotation is inspect.Parameter.empty:
        return Any
    declared = inspect.unwrap(function.__init__ if isinstance(function, type) else function)  # type: ignore[misc]
    namespace = getattr(declared, "__globals__", {})
    holder = SimpleNamespace(__annotations__={"value": annotation})
    for_typing: dict[str, Any] = {}
    return _with_typing_names(
        lambda: typing.get_type_hints(holder, namespace, for_typing, include_extras=True)["value"],
        namespace,
        for_typing,
    )


def _with_typing_names(evaluate: Callable[[], Any], namespace: dict[str, Any], found: dict[str, Any]) -> Any:
    """Call `evaluate`, adding to `found` each name that it lacks and the module binds for type checkers."""
    while True:
        try:
            return evaluate()
        except NameError as error:
            code = _typing_only(namespace.get("__name__", "")).get(error.name or "")
            if code is None or error.name in found:
                raise
            found[error.name or ""] = Any  # it stays so if only a type checker can import it, as with stubs
        try:
            _with_typing_names(lambda code=code: exec(code, namespace, found), namespace, found)  # type: ignore[misc]
        except ImportError:
            continue


@lru_cache(maxsize=256)
def _typing_only(module_name: str) -> dict[str, str]:
    """The source of the statement that binds each name under the module's `if TYPE_CHECKING:`."""
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module_name]))
    except (KeyError, OSError, TypeError):
        return {}
    statements = {}
    for block in tree.body:
        if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING"):
            for statement in block.body:
                for node in ast.walk(statement):
                    if isinstance(node, ast.alias):
                        statements[(node.asname or node.name).partition(".")[0]] = ast.unparse(statement)
                    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                        statements[node.id] = ast.unparse(statement)
    return statements
