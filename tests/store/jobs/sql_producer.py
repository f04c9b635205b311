"""Enqueueing and cancelling as a producer with nothing but SQL does, on either database."""

import json

from oarlock.store.database.operation import query
from tests.support.helpers import sql


def enqueue_by_sql(app, job):
    """`job` is plain values, by option. Gives the id, and whether the job is new."""
    if app._database.remote:
        return sql(app, "select * from {enqueue_many}(cast(:jobs as text))", jobs=[job])[0]

    def insert():
        columns, values = (", ".join(map(spelling.format, job)) for spelling in ('"{}"', ":{}"))
        texts = {name: json.dumps(value) for name, value in job.items() if isinstance(value, dict | list)}
        yield query(f"insert into {{enqueue}} ({columns}) values ({values})", **job | texts)
        return (yield query("select id, created from {enqueued}"))[0]

    return app._database.run(insert())


def cancel_by_sql(app, id=None, key=None, tenant=None):
    on_postgres = "select {cancel}(cast(:id as bigint), cast(:key as text), cast(:tenant as text))"
    statement = on_postgres if app._database.remote else "insert into {cancel} values (:id, :key, :tenant)"
    sql(app, statement, id=id, key=key, tenant=tenant)
