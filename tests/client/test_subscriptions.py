"""Publish and subscribe."""

import sqlite3
from contextlib import closing

import psycopg
import pytest

from oarlock import InvalidJob, Limit, Retry


def test_an_event_enqueues_a_job_for_each_subscription(app):
    @app.task(name="welcome", key="welcome:{user}")
    def welcome(user: int): ...

    limits = [Limit("crm", rate=2, per=60)]
    app.subscriptions.add("joined", welcome)
    app.subscriptions.add("joined", "crm", queue="old")
    app.subscriptions.add("joined", "crm", priority=2, limits=limits, retry=Retry(3), labels=["a"])
    app.subscriptions.add("left", "crm")
    crm, mail = (job.info() for job in app.publish("joined", {"user": 7}, tenant="acme"))
    assert (crm.task, crm.queue, crm.priority, crm.limits, crm.retry) == (
        "crm",
        "default",
        2,
        limits,
        Retry(3),
    )
    assert (mail.key, mail.tenant, mail.args, crm.args) == ("welcome:7", "acme", {"user": 7}, {"user": 7})

    assert (app.subscriptions.remove("joined", "crm"), app.subscriptions.remove("joined", "crm")) == (
        True,
        False,
    )
    assert [(each.event, each.task) for each in app.subscriptions.list()] == [
        ("joined", "welcome"),
        ("left", "crm"),
    ]
    assert app.publish("unheard") == []


def test_an_event_that_one_subscriber_cannot_take_enqueues_nothing(app):
    app.subscriptions.add("e", "a")
    app.subscriptions.add("e", app.task(name="b")(lambda user: None))
    with pytest.raises(InvalidJob, match="no parameter"):
        app.publish("e", {"other": 1})
    with pytest.raises(InvalidJob, match="cannot be stored"):
        app.publish("unheard", {"n": object()})
    with pytest.raises(InvalidJob, match="without key"):
        app.subscriptions.add("e", "c", debounce=1)
    assert app.jobs.count() == 0


def test_publishing_belongs_to_the_callers_transaction(app, url):
    for task in "ab":
        app.subscriptions.add("e", task)
    is_file = url.startswith("sqlite")
    with closing(sqlite3.connect(url.removeprefix("sqlite:///")) if is_file else psycopg.connect(url)) as tx:
        assert len(app.publish("e", tx=tx)) == 2
        tx.rollback()
        assert app.jobs.count() == 0
        app.publish("e", tx=tx)
        tx.commit()
    assert app.jobs.count() == 2
