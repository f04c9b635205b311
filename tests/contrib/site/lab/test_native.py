# ruff: noqa: PT009, PT027 - Django's runner does not explain a bare assert

from contextlib import suppress
from queue import SimpleQueue

from asgiref.sync import async_to_sync
from django.db import connections, transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase
from django.test.testcases import DatabaseOperationForbidden

from lab import tasks
from lab.models import Note
from oarlock import InvalidJob, OarlockError, Workflow
from oarlock.contrib.django import app
from oarlock.testing import Sandbox


class Transactions(TransactionTestCase):
    databases = "__all__"

    def tearDown(self):
        app.jobs.delete(state=["ready", "blocked", "cancelled"])

    def assert_stored(self, *texts):
        self.assertEqual([note.text for note in Note.objects.order_by("pk")], list(texts))
        self.assertEqual([job.args["text"] for job in reversed(app.jobs.list())], list(texts))

    def both(self, text, enqueue=tasks.write.enqueue):
        Note.objects.create(text=text)
        return enqueue(text)

    def test_a_job_exists_only_if_its_row_does(self):
        aenqueue = async_to_sync(tasks.write.aenqueue)
        with suppress(KeyError), transaction.atomic():
            self.both("rolled back")
            self.both("rolled back, async", aenqueue)
            self.both("rolled back, keyed", async_to_sync(tasks.write.using(key="a").aenqueue))
            flow = Workflow("rolled back")
            flow.add("only", tasks.write.bind("step"))
            app.start(flow)
            raise KeyError
        with transaction.atomic():
            first = self.both("50%s", tasks.write.using(key="k").enqueue)
            duplicate = tasks.write.using(key="k").enqueue("duplicate")
            self.assertEqual((duplicate.id, duplicate.created), (first.id, False))
            with suppress(KeyError), transaction.atomic():
                self.both("in a savepoint")
                raise KeyError
            self.both("async", aenqueue)
        self.both("autocommit")
        self.assert_stored("50%s", "async", "autocommit")

    def test_with_autocommit_off_the_caller_commits(self):
        transaction.set_autocommit(False)
        self.both("rolled back")
        transaction.rollback()
        self.both("committed")
        transaction.commit()
        transaction.set_autocommit(True)
        self.assert_stored("committed")

    def test_a_request_takes_its_jobs_with_it(self):
        with self.assertRaises(RuntimeError), self.assertLogs("django.request"):
            self.client.get("/add?fail")
        self.assert_stored()
        self.assertEqual(self.client.get("/add?cancel").content, b"cancelled")
        self.assertEqual(self.client.get("/add").content, b"ready")
        self.assertEqual([job.state for job in app.jobs.list()], ["ready", "cancelled"])

    def test_a_cancellation_is_announced_once_it_commits(self):
        jobs = app.enqueue_many(tasks.write.bind("x") for _ in range(2))
        heard = SimpleQueue()
        app.on("cancelled")(heard.put)
        jobs[0].cancel()
        with transaction.atomic():
            jobs[1].cancel()
        self.assertEqual([heard.get(timeout=30).job_id for _ in jobs], [job.id for job in jobs])

    def test_another_alias_has_no_say_and_no_tables(self):
        with suppress(KeyError), transaction.atomic(using="other"):
            self.both("kept")
            with self.assertRaisesMessage(InvalidJob, "the jobs are in 'default'"):
                tasks.write.using(tx=connections["other"]).enqueue("refused")
            raise KeyError
        self.assert_stored("kept")
        self.assertEqual([t for t in connections["other"].introspection.table_names() if "oarlock" in t], [])


class Listening(TestCase):
    def test_the_real_databases_listen_url_is_not_used(self):
        self.assertIsNone(app._database.settings.listen_url)


class WithoutADatabase(SimpleTestCase):
    def test_an_enqueue_is_forbidden_as_any_query_is(self):
        with self.assertRaises(DatabaseOperationForbidden):
            tasks.write.enqueue("never")

    def test_a_sandbox_can_have_a_file_of_its_own(self):
        with Sandbox(app, "sqlite:///sandbox.db") as sandbox:
            tasks.write.enqueue("elsewhere")
            sandbox.assert_enqueued(tasks.write, {"text": "elsewhere"})


class InASandbox(TestCase):
    def setUp(self):
        self.sandbox = self.enterContext(Sandbox(app))
        self.note = Note.objects.create(text="uncommitted")

    def test_each_kind_of_task_sees_the_tests_rows(self):
        self.client.get("/add")
        self.sandbox.assert_enqueued(tasks.shout)
        tasks.ashout.enqueue(self.note.pk)
        limited = tasks.ashout.enqueue(self.note.pk)
        tasks.shout_many.enqueue(self.note.pk)
        tasks.shout_behind_a_wrapper.enqueue(self.note.pk)
        tasks.count_apart.enqueue()
        self.assertCountEqual([j.result for j in self.sandbox.drain()], ["HELLO", *["UNCOMMITTED"] * 3, 2])
        with self.assertRaisesMessage(OarlockError, "drain() or finish()"):
            limited.result()
        self.assertEqual(self.sandbox.finish(limited), "UNCOMMITTED")

    def test_a_tasks_own_transaction_decides(self):
        with self.assertLogs("oarlock"):
            self.sandbox.finish(tasks.hand_on.enqueue())
        self.assertEqual([note.text for note in Note.objects.exclude(pk=self.note.pk)], ["from attempt 2"])

    def test_the_clock_moves_through_sleeps_graphs_and_schedules(self):
        flow = Workflow("pair")
        flow.add("then", tasks.shout.bind(self.note.pk), after=[flow.add("nap", tasks.nap.bind())])
        self.assertEqual(self.sandbox.finish(app.start(flow)), {"nap": 2, "then": "UNCOMMITTED"})
        app.schedules.create("hourly", "0 * * * *", tasks.write.bind("tick"))
        self.sandbox.advance(3 * 3600)
        self.assertEqual(Note.objects.filter(text="tick").count(), 3)

    async def test_from_an_async_test(self):
        await tasks.ashout.aenqueue(self.note.pk)
        job = await tasks.shout.aenqueue(self.note.pk)
        self.assertEqual((await job.ainfo()).state, "ready")
        self.assertEqual([each.result for each in await self.sandbox.adrain()], ["UNCOMMITTED"] * 2)
