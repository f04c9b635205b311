from concurrent.futures import ThreadPoolExecutor

from oarlock.model.errors import DatabaseLocked
from oarlock.store.jobs import event_feed
from oarlock.store.reports import rollups
from oarlock.store.reports.rollups import Figures
from tests.support.helpers import advance_clock, sql


def total(app, period="hour", tenant=None, queue=None):
    whole = Figures()
    for point in app._database.run(rollups.series(period, tenant, queue)):
        whole.add(point.figures)
    return whole


def test_figures_add_up_by_tenant_queue_and_period(app):
    run = app._database.run
    timed = Figures(completed=2, timed=2, delay_sum=3.0, delay_max=2.0, duration_sum=1.0, duration_max=0.75)
    run(rollups.save({("acme", "a"): timed, ("", "b"): Figures(completed=1)}, {}))
    advance_clock(app, 2 * 3600)
    run(event_feed.leave_tally({("acme", "a", "failed"): 1, ("other", "a", "retried"): 4}))
    run(rollups.save({("acme", "a"): timed}, {}))

    assert [len(run(rollups.series(period))) for period in ("hour", "day", "week")] == [60, 96, 84]
    assert [total(app, period).completed for period in ("hour", "day", "week")] == [2, 5, 5]
    assert total(app, "day", "acme") == Figures(4, 1, 0, 0, 4, 6.0, 2.0, 2.0, 0.75)
    assert total(app, "day", "acme").delay_mean == 1.5
    assert total(app, "day", queue="b") == Figures(completed=1)
    assert run(rollups.by_queue("week", "other")) == {"a": Figures(retried=4)}
    assert run(rollups.totals())["b"] == {"completed": 1}


def test_old_slots_and_idle_queues_are_pruned(app):
    run = app._database.run
    run(rollups.save({("", "a"): Figures(completed=1)}, {}))
    for seconds, spans in [(0, [60, 900, 7200]), (3700, [900, 7200]), (86400, [7200]), (7 * 86400, [])]:
        advance_clock(app, seconds)
        run(rollups.prune())
        assert [span for (span,) in sql(app, "select span from {rollup} order by span")] == spans
    assert run(rollups.totals()) == {"a": {"completed": 1}}
    advance_clock(app, rollups.IDLE_AFTER)
    run(rollups.prune())
    assert run(rollups.totals()) == {}


def test_totals_name_a_bounded_and_stable_set_of_queues(app):
    run, most = app._database.run, rollups.MAX_TOTALLED_QUEUES
    run(rollups.save({("", f"q{n}"): Figures(completed=1) for n in range(most)}, {}))
    run(rollups.save({("", name): Figures(completed=1) for name in ("a", "b", "q0")}, {}))
    totals = run(rollups.totals())
    assert (len(totals), totals["q0"], totals["(other)"]) == (most + 1, {"completed": 2}, {"completed": 2})


def test_processes_that_save_at_once_lose_nothing(app):
    def save(n):
        queues = ["a", "b", "c"][:: 1 if n % 2 else -1]
        app._database.run(event_feed.leave_tally({("t", "a", "failed"): 1}))
        while True:
            try:
                return app._database.run(rollups.save({("t", q): Figures(completed=1) for q in queues}, {}))
            except DatabaseLocked:
                continue

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save, range(30)))
    assert total(app, tenant="t") == Figures(completed=90, failed=30)
