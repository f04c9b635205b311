from oarlock.model.claims import MAX_MESSAGE
from oarlock.store.reports import secret_arguments

SECRET = "hunter2-xyzzy"


def test_a_reported_error_is_stored_without_the_job_s_secrets(served, tenant):
    served.app._database.run(secret_arguments.declare({"sign in": ["password"]}))
    for task, marks in [("sign in", {}), ("marked", {"secret": ["password"]})]:
        job = served.app.enqueue(task, {"password": SECRET}, queue=tenant.queue, **marks)
        # The message is cut in the middle of the secret.
        error = "." * (MAX_MESSAGE // 2 - 8) + SECRET + "." * MAX_MESSAGE
        tenant.report(tenant.lease_one(), "fail", error=error, traceback=f"at {SECRET}", retryable=False)
        [stored] = served.app.job(job.id).errors
        assert "[secret] [... " in stored.message
        assert stored.traceback == "at [secret]"
