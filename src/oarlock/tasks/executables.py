"""Tasks that are programs in a folder, with the input and the environment that graphile-worker gives them."""

import asyncio
import os
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from oarlock.model import job_meta
from oarlock.model.errors import ConfigurationError
from oarlock.tasks.running_job import RunningJob, current

# How much of the end of a program's standard error goes into the job's error.
ERROR_BYTES = 1500
_CHUNK_BYTES = 65536


class ProgramFailed(Exception):
    pass


def find(folder: str | os.PathLike[str]) -> dict[str, Path]:
    """The executable files at any depth, each by its path from the folder with no extension."""
    root, found = Path(folder).absolute(), dict[str, Path]()
    for path in sorted(root.rglob("*")):
        relative = path.relative_to(root)
        is_passed_over = any(part.startswith(".") for part in relative.parts) or path.name.endswith("~")
        if not is_passed_over and path.is_file() and os.access(path, os.X_OK):
            name = relative.with_suffix("").as_posix()
            if found.setdefault(name, path) != path:
                raise ConfigurationError(f"{found[name]} and {path} would both be the task {name!r}")
    if not found:
        raise ConfigurationError(f"{root} is no folder with an executable file in it: see chmod +x")
    return found


def runner(path: Path) -> Callable[..., Coroutine[Any, Any, None]]:
    async def run(**arguments: Any) -> None:
        job, pipe = current(), asyncio.subprocess.PIPE
        environment = os.environ | await _variables(job)
        try:
            program = await asyncio.create_subprocess_exec(
                path, stdin=pipe, stdout=pipe, stderr=pipe, env=environment
            )
        except FileNotFoundError as error:
            raise ProgramFailed(
                f"{path.name}, or the interpreter on its #! line, does not exist. "
                "Windows line endings in the file have this effect too"
            ) from error
        *_, errors, status = await asyncio.gather(
            _feed(program.stdin, _input(job)),
            _log(program.stdout, job),
            _log(program.stderr, job),
            program.wait(),
        )
        if status:
            ending = f"exited with {status}" if status > 0 else f"was killed: {signal.strsignal(-status)}"
            raise ProgramFailed(": ".join(filter(None, [f"{path.name} {ending}", errors])))

    return run


def _input(job: RunningJob) -> bytes:
    """An imported job whose payload was no JSON object has it under "payload" already."""
    is_wrapped = job_meta.read(job._claim.meta).get("graphile", {}).get("wrapped")
    return (job._claim.args if is_wrapped else f'{{"payload":{job._claim.args}}}').encode()


async def _variables(job: RunningJob) -> dict[str, str]:
    info = await job._client.ajob(job.id)
    values = {
        "PAYLOAD_FORMAT": "json",
        "TASK_IDENTIFIER": job.task,
        "JOB_ID": job.id,
        "JOB_KEY": info.key,
        "JOB_ATTEMPTS": job.attempt,
        "JOB_MAX_ATTEMPTS": info.retry.attempts,
        "JOB_RUN_AT": info.run_at.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
    }
    # graphile-worker runs lower priorities first.
    own = values | {"JOB_PRIORITY": info.priority, "JOB_QUEUE": info.queue, "JOB_TENANT": info.tenant}
    return {
        f"{prefix}_{name}": str(value)
        for prefix, each in (("OARLOCK", own), ("GRAPHILE_WORKER", values | {"JOB_PRIORITY": -info.priority}))
        for name, value in each.items()
        if value is not None
    }


async def _feed(stdin: asyncio.StreamWriter | None, data: bytes) -> None:
    if stdin:
        with suppress(ConnectionError):  # a program need not read its input
            stdin.write(data)
            await stdin.drain()
        stdin.close()


async def _log(output: asyncio.StreamReader | None, job: RunningJob) -> str:
    """Log each line, and give the last few."""
    tail = unfinished = b""
    while output and (chunk := await output.read(_CHUNK_BYTES)):
        tail = (tail + chunk)[-ERROR_BYTES:]
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        if len(unfinished) > _CHUNK_BYTES:
            lines, unfinished = [*lines, unfinished], b""
        for line in lines:
            job.logger.info("%s", line.decode(errors="replace"))
    if unfinished:
        job.logger.info("%s", unfinished.decode(errors="replace"))
    return tail.decode(errors="replace").strip()
