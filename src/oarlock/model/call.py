"""A job that is ready to be enqueued."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from oarlock.model import codec
from oarlock.model.records import Spec

Result = TypeVar("Result", covariant=True)


class Call(Generic[Result]):
    """A task with its arguments and options, checked and ready to be enqueued."""

    __slots__ = ("_args", "_given", "_load_result", "_spec")

    def __init__(
        self,
        spec: Spec,
        args: str,
        load_result: Callable[[str], Any] = codec.peek,
        given: Mapping[str, Any] | None = None,
    ) -> None:
        """`given` has the options of a call made without its task's code, for `Declared.apply`."""
        self._given = given
        self._spec = spec
        self._args = args
        self._load_result = load_result

    def __repr__(self) -> str:
        return f"<Call of {self._spec.task}>"


class StepResult:
    """`step.result`: stands for that step's result among the arguments of a later one."""

    def __init__(self, step: str) -> None:
        self.step = step

    def __format__(self, spec: str) -> str:
        raise ValueError("it names an argument that is a step's result, which is not known yet")


class StepCall(Call[Result]):
    """A call that only a workflow can complete. `_inputs` names the step that gives each missing argument."""

    __slots__ = ("_inputs",)
    _inputs: dict[str, str]
