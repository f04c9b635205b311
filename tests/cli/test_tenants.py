"""The commands for pauses, erasure, declarations and encryption."""

import pytest

from oarlock import Limit, Retry


@pytest.mark.slow
def test_pausing_a_limit_a_queue_and_a_tenant(project):
    flags = ["--tenant=acme", "--limit=tpm,rate=9,per=1m,cost=3", "--limit=a,ordered,on_failure=continue"]
    job_id = int(project.cli("enqueue", "ask", *flags, "--retry-delays=5,5m").stdout)
    job = project.app.job(job_id)
    assert job.limits == [
        Limit("a", ordered=True, on_failure="continue"),
        Limit("tpm", rate=9, per=60, cost=3),
    ]
    assert job.retry == Retry(delay=[5, 300])
    assert "If its jobs have a tenant" in project.cli("limits", "set", "tpm", "--rate=5").stderr
    assert project.cli("limits", "pause", "tpm", "--tenant=acme", "--for=10m").stderr == ""
    assert "paused until" in project.cli("limits", "list").stdout
    project.cli("tenants", "pause", "acme", "--until=2099-01-01T00:00:00Z")
    assert project.cli_json("jobs", "show", job_id)["blocked_until"] == "2099-01-01T00:00:00Z"
    assert "blocked_until" in project.cli("jobs", "show", job_id).stdout
    project.cli("queues", "pause", "default", "--for=1h")
    assert "paused until" in project.cli("queues").stdout
    assert "(tenant acme) is still paused" in project.cli("queues", "resume", "default").stdout
    assert "is resumed" in project.cli("tenants", "resume", "acme").stdout
    assert "is resumed" in project.cli("limits", "resume", "tpm", "--tenant=acme").stdout
    assert project.app.job(job_id).blocked_until is None


def test_erasing_a_tenant(project):
    project.app.enqueue("send", tenant="acme")
    assert "would remove" in project.cli("tenants", "erase", "acme", "--dry-run").stdout
    assert project.cli_json("tenants", "erase", "acme")["jobs"] == {"ready": 1}
    assert "Nothing is stored" in project.cli("tenants", "erase", "acme").stdout


@pytest.mark.slow
def test_declarations_reach_the_command_line(project):
    project.write("""
        @app.task(name="charge", queue="payments", timeout=5)
        def charge(order_id: int): ...
    """)
    project.cli("declarations", "publish", "tasks:app")
    assert project.cli_json("declarations", "list")[0]["schema"]["required"] == ["order_id"]
    assert "no parameter 'order'" in project.cli("enqueue", "charge", '{"order": 1}', check=False).stderr
    job = project.app.job(int(project.cli("enqueue", "charge", '{"order_id": 1}').stdout))
    assert (job.queue, job.timeout) == ("payments", 5)
    assert project.cli("declarations", "withdraw", check=False).returncode == 1
    project.cli("declarations", "withdraw", "--all")
    assert project.app.declarations.list() == []


@pytest.mark.slow
def test_rotating_keys(project, monkeypatch):
    old, new = "o" * 32, "n" * 32
    monkeypatch.setenv("OARLOCK_ENCRYPTION_KEYS", old)
    job_id = project.cli("enqueue", "login", '{"password": "x"}', "--encrypt").stdout.strip()
    monkeypatch.setenv("OARLOCK_ENCRYPTION_KEYS", new)
    assert project.cli("encryption", "rotate", check=False).returncode == 1
    monkeypatch.setenv("OARLOCK_ENCRYPTION_KEYS", f"{new}, {old}")
    assert project.cli_json("encryption", "rotate") == {"jobs": 1, "schedules": 0, "left": 0}
    monkeypatch.setenv("OARLOCK_ENCRYPTION_KEYS", new)
    assert project.cli_json("jobs", "show", job_id)["args"] == {"password": "x"}


@pytest.mark.slow
def test_a_schedules_jitter_end_and_jobs(project):
    create = ["schedules", "create", "r", "@every 5m", "report"]
    assert "shortest interval" in project.cli(*create, "--min-interval=1h", check=False).stderr
    made = project.cli_json(*create, "--jitter=1m", "--until=2099-01-01T00:00:00Z")
    assert (made["jitter"], made["until"]) == (60, "2099-01-01T00:00:00Z")
    assert project.cli_json("schedules", "update", "r", "--until=never")["until"] is None
    project.app.enqueue("report")
    job = project.app.schedules.trigger("r")
    assert [each["id"] for each in project.cli_json("jobs", "list", "--schedule", made["id"])] == [job.id]
