"""A Citus cluster, with Oarlock's tables on the coordinator. OARLOCK_TEST_POSTGRES must name that."""

from contextlib import closing

import psycopg
import pytest

from oarlock import App, current
from tests.support import citus
from tests.support.helpers import drain


@pytest.fixture
def shop(postgres_url):
    """A connection to a database whose table `orders` is distributed."""
    with psycopg.connect(postgres_url) as connection:
        if not citus.workers(connection):
            pytest.skip("OARLOCK_TEST_POSTGRES is not the coordinator of a Citus cluster")
        connection.execute("create table orders (id bigint primary key, paid boolean default false)")
        connection.execute("select create_distributed_table('orders', 'id', shard_count => 4)")
        connection.commit()
        yield connection


@pytest.fixture
def app(shop, postgres_url):
    app = App(postgres_url)
    app.migrate()
    yield app
    app.close()


def test_an_enqueue_and_a_completion_commit_with_writes_to_every_node_or_not_at_all(app, shop):
    @app.task
    async def pay():
        shop.execute("update orders set paid = true")
        current().complete(tx=shop, result="paid")
        shop.commit()

    for end in shop.rollback, shop.commit:
        shop.execute("insert into orders select generate_series(1, 20)")
        job = pay.using(tx=shop, key="all").enqueue()
        end()
    drain(app)
    assert (job.result(0), app.jobs.count()) == ("paid", 1)
    assert shop.execute("select count(*) from orders where paid").fetchone() == (20,)


def test_a_statement_can_enqueue_for_the_rows_that_it_writes(app, shop):
    shop.execute("""
        with placed as (insert into orders (id) values (1), (2), (3) returning id)
        select oarlock.enqueue('ship', jsonb_build_object('order_id', id)) from placed
    """)
    shop.commit()
    assert sorted(job.args["order_id"] for job in app.jobs.list()) == [1, 2, 3]


def test_a_trigger_on_a_distributed_table_cannot_enqueue(app, shop):
    shop.execute("""
        create function ship() returns trigger language plpgsql
        as $$ begin perform oarlock.enqueue('ship'); return null; end $$
    """)
    shop.commit()
    trigger = "create trigger ship after insert on orders for each row execute function ship()"
    with pytest.raises(psycopg.Error, match="triggers are not supported on distributed tables"):
        shop.execute(trigger)
    shop.rollback()
    shop.execute("set citus.enable_unsafe_triggers = on")
    shop.execute(trigger)
    with pytest.raises(psycopg.Error, match=r"oarlock.* does not exist"):
        shop.execute("insert into orders (id) values (1)")
    shop.rollback()


@pytest.mark.parametrize("setting", ["enable_schema_based_sharding", "use_citus_managed_tables"])
def test_the_tables_stay_on_the_coordinator_where_new_ones_are_distributed(shop, postgres_url, setting):
    shop.execute(f"alter database {shop.info.dbname} set citus.{setting} = on")
    shop.commit()
    with closing(App(postgres_url)) as app:
        job = app.task(name="answer")(lambda: 42).enqueue()
        drain(app)
        assert job.result(0) == 42
    assert shop.execute("select logicalrelid::text from pg_dist_partition").fetchall() == [("orders",)]
