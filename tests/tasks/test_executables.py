"""A folder of programs as tasks."""

import json

import pytest

from oarlock import App, ConfigurationError, Retry
from tests.support.helpers import drain, eventually, is_gone


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(body.encode())
    path.chmod(0o755)


@pytest.mark.slow
def test_a_worker_runs_a_folders_programs_with_the_payload_and_the_jobs_variables(project):
    variables = "$OARLOCK_JOB_ID $OARLOCK_JOB_ATTEMPTS $OARLOCK_JOB_KEY $GRAPHILE_WORKER_JOB_PRIORITY"
    program(project.folder / "bin/mail/send.sh", f'#!/bin/sh\ncat >input; echo "{variables}"')
    (project.folder / "bin/README").write_text("not a program")
    args = {"to": "$(touch owned); é", "large": "x" * 300_000}
    job = project.app.enqueue("mail/send", args, key="k `id`", priority=2)
    worker = project.start("worker", "./bin", "--drain")
    assert (worker.wait(), job.info().state) == (0, "completed")
    assert json.loads((project.folder / "input").read_text()) == {"payload": args}
    assert f"{job.id} 1 k `id` -2" in worker.log


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (
            "#!/bin/sh\nyes | head -c 200000; printf 'no \\377 luck' >&2; exit 3",
            "exited with 3: no \ufffd luck",
        ),
        ("#!/bin/sh\nkill -9 $$", "was killed: Killed"),
        ("#!/bin/sh\r\nexit 0\r\n", "Windows line endings"),
    ],
)
def test_any_other_ending_than_exit_0_is_an_error_that_is_retried(app, tmp_path, body, error):
    program(tmp_path / "bin/fail", body)
    app.executables(tmp_path / "bin", retry=Retry(2, 0))
    job = app.enqueue("fail", {"unread": "x" * 300_000})
    drain(app)
    assert (job.info().reason, job.info().attempts) == ("exhausted", 2)
    assert error in job.info().last_error


@pytest.mark.slow
def test_a_timeout_stops_the_program_and_its_children(app, tmp_path):
    program(tmp_path / "bin/hang", f"#!/bin/sh\nsleep 300 & echo $! >{tmp_path}/pid; wait")
    app.executables(tmp_path / "bin", retry=Retry(1), timeout=2)
    job = app.enqueue("hang")
    drain(app)
    assert "TimeoutError" in job.info().last_error
    eventually(lambda: is_gone(int((tmp_path / "pid").read_text())))


def test_a_folder_with_no_program_or_two_of_one_name_is_refused(tmp_path):
    with pytest.raises(ConfigurationError, match="chmod"):
        App().executables(tmp_path)
    for name in "send.sh", "send.py":
        program(tmp_path / name, "")
    with pytest.raises(ConfigurationError, match="both be the task 'send'"):
        App().executables(tmp_path)
