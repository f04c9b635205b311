"""Schedules declared in code, through deploys, rollbacks and removal."""

import pytest

from oarlock import App, InvalidJob
from oarlock.store.schedules.schedules import LAPSE
from oarlock.worker.scheduler import Scheduler
from oarlock.worker.settings import WorkerSettings
from tests.store.schedules.support import HOUR, START, filed, set_clock


class Fleet:
    """Workers' schedulers, all on one clock."""

    def __init__(self, app):
        self.app, self.running, self.now = app, [], START + 60
        app.migrate()
        set_clock(app, self.now)

    def start(self, rule=None, **options):
        code = App()
        code._opened = self.app._database
        if rule:
            code.schedule("report", rule, code.bind("report"), **options)
        self.running.append(scheduler := Scheduler.of_worker(code, WorkerSettings()))
        scheduler.prepare()
        return scheduler

    def run(self, seconds, step=4):
        """Gives every rule that the schedule had meanwhile."""
        seen = set()
        for _ in range(int(seconds // step)):
            self.now += step
            set_clock(self.app, self.now)
            for scheduler in self.running:
                scheduler.turn()
                scheduler.turn()
                seen |= {schedule.rule for schedule in self.app.schedules.list()}
        return seen

    @property
    def schedule(self):
        return self.app.schedules.get("report")


@pytest.fixture
def fleet(app):
    return Fleet(app)


def test_a_rolling_deploy_neither_flaps_nor_unpauses(fleet, app):
    fleet.start("@hourly")
    first = app.schedules.pause("report")
    fleet.start("@daily")
    fleet.start("@hourly")  # an old worker restarts
    fleet.start()  # and another application's
    assert fleet.run(3 * LAPSE) == {"@daily"}
    assert (fleet.schedule.id, fleet.schedule.state, fleet.schedule.declared) == (first.id, "paused", True)


def test_a_rollback_takes_effect_once_the_newer_workers_are_gone(fleet):
    fleet.start("@hourly")
    newer = fleet.start("@daily")
    fleet.running.remove(newer)
    fleet.run(2 * LAPSE)
    assert (fleet.schedule.rule, fleet.schedule.state) == ("@hourly", "active")
    fleet.start("@daily")
    assert fleet.run(2 * LAPSE) == {"@daily"}


def test_a_schedule_that_left_the_code_goes_dormant_and_can_return(fleet, app):
    declaring = fleet.start("@hourly")
    fleet.start()
    fleet.running.remove(declaring)
    fleet.run(3 * HOUR, step=HOUR)
    assert (fleet.schedule.state, filed(app)) == ("dormant", [])
    fleet.start("@hourly")
    fleet.run(4)
    assert (fleet.schedule.state, filed(app)) == ("active", [(START + 3 * HOUR, True)])


def test_a_process_that_was_there_all_along_counts_dormancy_as_missed(fleet, app):
    fleet.start()
    fleet.running.remove(fleet.start("@every 10s", catch_up="none"))
    fleet.run(120)
    assert [due - START for due, _ in filed(app)] == [70, 80]
    fleet.start("@every 10s", catch_up="none")
    fleet.run(12)
    assert [due - START for due, _ in filed(app)] == [70, 80, 190]


def test_restarts_more_frequent_than_the_period_lose_no_tick(fleet, app):
    for _ in range(9):
        fleet.running.clear()
        fleet.start("@hourly")
        fleet.run(1000, step=1000)
    assert [due - START for due, _ in filed(app)] == [HOUR, 2 * HOUR]


def test_a_new_rule_in_the_code_invents_no_missed_run(fleet, app):
    fleet.running.remove(fleet.start("@yearly", catch_up=86400))
    fleet.run(5 * HOUR, step=5 * HOUR)
    fleet.start("@hourly", catch_up=86400)
    fleet.run(4)
    assert (filed(app), fleet.schedule.next_at.timestamp()) == ([], START + 6 * HOUR)


def test_the_code_owns_it_only_while_it_runs(fleet, app):
    made_by_hand = app.schedules.create("report", "@weekly", app.bind("report"))
    fleet.start("@hourly")
    assert (fleet.schedule.id, fleet.schedule.rule) == (made_by_hand.id, "@hourly")
    with pytest.raises(InvalidJob, match="change it in their code"):
        app.schedules.update("report", "@daily")
    fleet.running.clear()
    fleet.run(2 * LAPSE)
    updated = app.schedules.update("report", "@daily")
    assert (updated.state, updated.declared) == ("active", False)


def test_a_deleted_one_stays_away_until_a_worker_starts(fleet, app):
    fleet.start("@hourly")
    app.schedules.delete("report")
    assert fleet.run(LAPSE) == set()
    fleet.start("@hourly")
    assert fleet.schedule.state == "active"


def test_a_rule_that_has_run_out_does_not_stop_the_code_from_starting(fleet):
    fleet.start("DTSTART:20200101T000000Z RRULE:FREQ=DAILY;COUNT=2")
    assert fleet.schedule.state == "finished"


def test_two_declarations_need_two_names():
    app = App()
    app.schedule("report", "@daily", app.bind("report"))
    app.schedule("report", "@hourly", app.bind("report"), tenant="acme")
    with pytest.raises(InvalidJob, match="two schedules are named 'report'"):
        app.schedule("report", "@hourly", app.bind("report"))
