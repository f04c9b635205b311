# ruff: noqa: PT009, PT027 - Django's runner does not explain a bare assert

import smtplib
import sys
from contextlib import suppress
from datetime import timedelta

from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.tasks import TaskResultStatus, default_task_backend, signals
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.test import TestCase, override_settings
from django.utils import timezone

from lab import tasks
from lab.django_tasks import fail_together, give_a_model, join, read, refuse
from lab.models import Note
from oarlock import InvalidJob, JobCancelled, JobFailed
from oarlock.contrib.django import app
from oarlock.contrib.django.backend import OarlockBackend
from oarlock.store.database.operation import rows
from oarlock.testing import Sandbox


class Backend(TestCase):
    def setUp(self):
        self.sandbox = self.enterContext(Sandbox(app))
        self.heard = []
        for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
            signal.connect(self.hear)
            self.addCleanup(signal.disconnect, self.hear)

    def hear(self, sender, task_result, **_):
        self.heard.append((sender, task_result, task_result.status))

    def statuses_heard(self):
        self.assertEqual({sender for sender, *_ in self.heard}, {OarlockBackend})
        return " ".join(status for *_, status in self.heard)

    def test_a_result_is_what_djangos_own_backend_gives(self):
        result = join.enqueue("a", "b", separator="-")
        self.assertEqual((result.status, result.attempts, result.started_at), ("READY", 0, None))
        self.sandbox.assert_enqueued(join, {"args": ["a", "b"]})
        self.sandbox.drain()
        result.refresh()
        self.assertEqual(self.statuses_heard(), "READY RUNNING SUCCESSFUL")
        self.assertEqual(self.heard[-1][1].return_value, "a-b")
        self.assertTrue(result.enqueued_at <= result.started_at <= result.finished_at)
        theirs = join.using(backend="immediate").enqueue("a", "b", separator="-")
        for ours in (result, join.get_result(result.id)):
            self.assertEqual(ours.task, join)
            for field in ("status", "args", "kwargs", "return_value", "errors", "attempts", "is_finished"):
                self.assertEqual(getattr(ours, field), getattr(theirs, field), field)

    def test_priority_queue_and_deferral(self):
        later = join.using(run_after=timezone.now() + timedelta(hours=1), priority=100)
        results = [
            each.enqueue() for each in (join.using(priority=-100), later, join, join.using(priority=5))
        ]
        ids = [int(result.id) for result in results]
        self.assertEqual([job.id for job in self.sandbox.drain()], [ids[3], ids[2], ids[0]])
        waiting = join.get_result(results[1].id)
        self.assertEqual((waiting.task, waiting.status), (later, "READY"))
        self.assertEqual([job.id for job in self.sandbox.advance(3600)], [ids[1]])
        with self.assertRaises(InvalidTask):
            join.using(queue_name="undeclared")

    def test_without_time_zones_times_are_local(self):
        with override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo"):
            result = join.using(run_after=timezone.now() + timedelta(hours=1)).enqueue()
            self.assertEqual([len(self.sandbox.advance(3000)), len(self.sandbox.advance(600))], [0, 1])
            result.refresh()
            self.assertLess(abs(result.enqueued_at - timezone.now()), timedelta(minutes=5))

    async def test_async(self):
        result = await read.aenqueue((await Note.objects.acreate(text="async")).pk)
        [job] = await self.sandbox.adrain()
        self.assertEqual((job.queue, job.priority), ("mail", 10))
        await result.arefresh()
        self.assertEqual(result.return_value, "async")
        self.assertEqual(self.statuses_heard(), "READY RUNNING SUCCESSFUL")

    def test_a_rollback_takes_the_task_with_it(self):
        with suppress(KeyError), transaction.atomic():
            result = join.enqueue()
            result.refresh()
            raise KeyError
        with self.assertRaises(TaskResultDoesNotExist):
            result.refresh()

    def test_an_error_is_final_and_names_its_class(self):
        expected = [
            (refuse.enqueue(2), smtplib.SMTPException),
            (fail_together.enqueue(), ExceptionGroup),
            (give_a_model.enqueue(), TypeError),
        ]
        with self.assertLogs("django.tasks", "ERROR"), self.assertLogs("oarlock"):
            self.sandbox.drain(allow_errors=True)
        self.assertEqual(self.statuses_heard().count("FAILED"), 3)
        for result, kind in expected:
            result.refresh()
            [error] = result.errors
            self.assertEqual((result.status, error.exception_class), (TaskResultStatus.FAILED, kind))
            self.assertIn("Traceback", error.traceback)

    def test_a_stored_error_imports_nothing(self):
        result = refuse.enqueue(2)
        with self.assertLogs("django.tasks", "ERROR"), self.assertLogs("oarlock"):
            self.sandbox.drain(allow_errors=True)
        rewrite = "update {job_error} set type = :name, traceback = :text"
        for path in ["tabnanny.NannyNag", "builtins.print", "smtplib.Outer.Inner"]:
            app._database.run(rows(rewrite, name=path.split(".")[-1], text=f"Exception class: {path}\n"))
            result.refresh()
            self.assertIs(result.errors[0].exception_class, JobFailed)
        self.assertNotIn("tabnanny", sys.modules)

    def test_options_give_retries_and_only_the_last_attempt_finishes(self):
        result = refuse.using(backend="patient").enqueue(until=3)
        with self.assertLogs("oarlock"):
            self.assertEqual(self.sandbox.finish(result), [3, result.id, "patient"])
        result.refresh()
        self.assertEqual((result.attempts, len(result.errors)), (3, 2))
        self.assertEqual(self.statuses_heard(), "READY RUNNING RUNNING RUNNING SUCCESSFUL")

    def test_a_cancelled_or_expired_job_has_failed(self):
        cancelled = join.enqueue()
        app.jobs.cancel(ids=[int(cancelled.id)])
        expired = app.enqueue(join.module_path, expires=10, queue="unserved")
        app.queues.pause("unserved")
        self.sandbox.advance(20)
        for result_id, kind in [(cancelled.id, JobCancelled), (str(expired.id), JobFailed)]:
            result = join.get_result(result_id)
            self.assertEqual((result.status, result.errors[0].exception_class), ("FAILED", kind))

    def test_ids_that_name_no_task_of_djangos(self):
        others = [tasks.write.enqueue("native").id, app.enqueue("os.system").id]
        for result_id in ["", "abc", "-1", "0", "²", "9" * 5000, "12345", *map(str, others)]:
            with self.assertRaises(TaskResultDoesNotExist):
                default_task_backend.get_result(result_id)
        with self.assertRaises(TaskResultMismatch):
            refuse.get_result(join.enqueue().id)

    def test_what_json_would_change_is_refused(self):
        for value, error in [(Note(), TypeError), ({1: "a"}, InvalidJob), (float("nan"), InvalidJob)]:
            with self.assertRaises(error):
                join.enqueue(value)
        self.sandbox.assert_not_enqueued()

    def test_wrong_options_are_named(self):
        for options, message in [({"retries": 3}, "did you mean 'retry'"), ({"queue": "q"}, "by each task")]:
            with self.assertRaisesMessage(ImproperlyConfigured, message):
                OarlockBackend("default", {"OPTIONS": options})
