"""Rules on their own: known answers, a minute-by-minute model of clock changes, and dateutil."""

import re
import time
from datetime import UTC, datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

import pytest
from dateutil.rrule import rrulestr
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock import InvalidJob
from oarlock.model.recurrence import parse, rule_text
from tests.model.clock_changes import CHANGES, expected_times, rules

NEW_YORK = "America/New_York"


def times(rule, after="2031-01-01T00:00", count=3, tz="UTC"):
    parsed = parse(rule_text(rule), tz)
    start = datetime.fromisoformat(after)
    start = start.replace(tzinfo=start.tzinfo or parsed.zone).timestamp()
    return [datetime.fromtimestamp(at, parsed.zone) for at in islice(parsed.between(start), count)]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("@daily", "2031-01-02 2031-01-03 2031-01-04"),
        ("@WEEKLY", "2031-01-05 2031-01-12 2031-01-19"),
        ("0 9 * * fri-sun", "2031-01-03T09 2031-01-04T09 2031-01-05T09"),
        ("0 9 ? February Monday", "2031-02-03T09 2031-02-10T09 2031-02-17T09"),
        ("0 0 L * *", "2031-01-31 2031-02-28 2031-03-31"),
        ("0 0 4 * MON", "2031-01-04 2031-01-06 2031-01-13"),
        ("0 0 29 2 *", "2032-02-29 2036-02-29 2040-02-29"),
        ("*/20 * * * * *", "2031-01-01T00:00:20 2031-01-01T00:00:40 2031-01-01T00:01"),
        ("0 0 12 1 6 * 2033,2150", "2033-06-01T12 2150-06-01T12"),
        ("0 0 0 1 1 * 2030/5", "2035-01-01 2040-01-01 2045-01-01"),
        ("@every 90m", "2031-01-01T01:30 2031-01-01T03 2031-01-01T04:30"),
        ("every 2 hours", "2031-01-01T02 2031-01-01T04 2031-01-01T06"),
        (timedelta(seconds=45), "2031-01-01T00:00:45 2031-01-01T00:01:30 2031-01-01T00:02:15"),
        ("RRULE:FREQ=MONTHLY;BYDAY=-1FR;BYHOUR=17", "2031-01-31T17 2031-02-28T17 2031-03-28T17"),
        ("freq=monthly;byday=1MO,FR", "2031-01-03 2031-01-06 2031-01-10"),
        ("FREQ=MONTHLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=-1", "2031-01-31 2031-02-28 2031-03-31"),
        ("FREQ=WEEKLY;BYDAY=MO,FR;BYSETPOS=1", "2031-01-06 2031-01-13 2031-01-20"),
        ("DTSTART:20301231T090000\r\nRRULE:FREQ=DAILY;\r\n COUNT=3", "2031-01-01T09 2031-01-02T09"),
        ("DTSTART:20310101T090000Z RRULE:FREQ=DAILY;UNTIL=20310102", "2031-01-01T09 2031-01-02T09"),
        ("DTSTART:21500101\n  RRULE:FREQ=YEARLY;COUNT=1", "2150-01-01"),
        (
            "DTSTART:20310101T090000 RRULE:FREQ=DAILY;COUNT=4 EXDATE:20310102T090000Z "
            "EXDATE;VALUE=DATE:20310103 RDATE;TZID=Asia/Tokyo:20310601T090000",
            "2031-01-01T09 2031-01-04T09 2031-06-01",
        ),
    ],
)
def test_known_times(rule, expected):
    assert times(rule) == [datetime.fromisoformat(each).replace(tzinfo=UTC) for each in expected.split()]


@pytest.mark.parametrize("rule", ["30 {} * * *", "0 30 {} * * *", "FREQ=DAILY;BYHOUR={};BYMINUTE=30"])
def test_a_daily_time_fires_once_through_both_changes(rule):
    assert list(map(str, times(rule.format(2), "2031-03-09", 2, NEW_YORK))) == [
        "2031-03-09 03:00:00-04:00",
        "2031-03-10 02:30:00-04:00",
    ]
    assert list(map(str, times(rule.format(1), "2031-11-02", 2, NEW_YORK))) == [
        "2031-11-02 01:30:00-04:00",
        "2031-11-03 01:30:00-05:00",
    ]


@pytest.mark.parametrize("rule", ["@hourly", "30 0-23 * * *", "0 30 * * * *", "FREQ=HOURLY", "@every 1h"])
@pytest.mark.parametrize("day", ["2031-03-09", "2031-11-02"])
def test_an_hourly_rule_fires_every_real_hour(rule, day):
    found = [each.timestamp() for each in times(rule, day, 6, NEW_YORK)]
    assert found == [found[0] + 3600 * n for n in range(6)]


def test_dtstart_names_the_zone_and_count_counts_real_hours():
    rule = f"DTSTART;TZID={NEW_YORK}:20311102T000000\nRRULE:FREQ=HOURLY;COUNT=3"
    assert [f"{each:%H %Z}" for each in times(rule, count=9)] == ["00 EDT", "01 EDT", "01 EST"]
    with pytest.raises(InvalidJob, match="but tz is Europe/Paris"):
        parse(rule, "Europe/Paris")


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(CHANGES), rules(), st.integers(-7200, 7200))
@pytest.mark.slow
def test_rules_agree_with_a_model_through_clock_changes(change, rule, offset):
    (tz, moment), (text, hours, minutes) = change, rule
    start, end = moment - 86400, moment + 2 * 86400
    expected = expected_times(ZoneInfo(tz), hours, minutes, start, end)
    parsed = parse(text, tz)
    assert list(parsed.between(start, end)) == expected
    assert parsed.after(moment + offset) == next(at for at in expected if at > moment + offset)
    for count in (1, 7):
        assert parsed.latest(count, start, end) == expected[-count:]


@st.composite
def rrules(draw):
    def some(values):
        return ",".join(map(str, draw(st.sets(st.sampled_from(values), min_size=1, max_size=3))))

    frequency = draw(
        st.sampled_from(["YEARLY", "MONTHLY", "WEEKLY", "DAILY", "HOURLY", "MINUTELY", "SECONDLY"])
    )
    # Intervals share no factor with 7, 12 or 60: on a rule that never fires, dateutil would run for minutes.
    parts = {
        "FREQ": frequency,
        "INTERVAL": draw(st.sampled_from([1, 11, 13])),
        "WKST": draw(st.sampled_from(["MO", "SU"])),
    }
    days = [{}, {"BYDAY": some(["MO", "TH", "SA", "SU"])}]
    if frequency in ("YEARLY", "MONTHLY"):
        days += [{"BYDAY": some(["1MO", "-1FR", "3SU"])}, {"BYMONTHDAY": some([1, 15, 31, -1, -3])}]
    if frequency == "YEARLY":
        days += [{"BYYEARDAY": some([1, 100, -1])}, {"BYWEEKNO": some([1, 20, -1]), "BYDAY": "MO,SU"}]
    parts |= draw(st.sampled_from(days))
    optional = {"BYHOUR": some(range(24)), "BYMINUTE": some(range(60)), "BYSECOND": some(range(60))}
    if frequency != "WEEKLY":  # dateutil counts the first week's positions from DTSTART
        optional["BYSETPOS"] = some([1, -1])
    if frequency in ("MONTHLY", "WEEKLY", "DAILY"):
        optional["BYMONTH"] = some([1, 3, 12])
    parts |= {name: value for name, value in optional.items() if draw(st.booleans())}
    start = datetime(2028, 1, 1, tzinfo=UTC) + timedelta(seconds=draw(st.integers(0, 10**8)))
    return f"DTSTART:{start:%Y%m%dT%H%M%S}Z\nRRULE:" + ";".join(f"{k}={v}" for k, v in parts.items())


@pytest.mark.slow
@settings(max_examples=200, deadline=None, derandomize=True)
@given(rrules())
def test_rrules_agree_with_dateutil(rule):
    assert times(rule, "2000-01-01", 8) == list(islice(rrulestr(rule), 8))


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("", "not empty"),
        ("* * * *", "this has 4"),
        ("60 * * * *", "the minute field is '60', but takes 0-59"),
        ("0 0 * * 8", "day-of-week field"),
        ("0 0 * * 1#1/2", "day-of-week field"),
        ("*/0 * * * *", "minute field"),
        ("0 0 30 2 *", "never fires"),
        ("0 0 */31 * MON#2", "never fires"),
        ("0 0 0 29 2 * 2031", "never fires"),
        ("0 0 0 * * * 99", "year field"),
        ("@reboot", "the macros are"),
        ("@every 0s", "from one second"),
        ("@every 500ms", "no length of time"),
        ("0 0 * * \x00", "printable ASCII"),
        ("0," * 9000 + "0 * * * *", "longer than the limit"),
        ("RRULE:FREQ=FORTNIGHTLY", "FREQ must be"),
        ("RRULE:FREQ=DAILY;BYHOUR=24", "BYHOUR takes 0 to 23"),
        ("RRULE:FREQ=DAILY;INTERVAL=0", "INTERVAL takes"),
        ("RRULE:FREQ=DAILY;BYHOURS=1", "'BYHOURS' is no part"),
        ("RRULE:FREQ=WEEKLY;BYDAY=2MO", "no meaning"),
        ("RRULE:FREQ=DAILY;COUNT=3", "needs a DTSTART"),
        ("DTSTART:20310101 RRULE:FREQ=DAILY;COUNT=3;UNTIL=20320101", "cannot be combined"),
        ("DTSTART:20310101 RRULE:FREQ=SECONDLY;COUNT=999999", "COUNT takes"),
        ("DTSTART:20310101 RRULE:FREQ=YEARLY;COUNT=9999", "200 years"),
        ("DTSTART:20310230 RRULE:FREQ=DAILY", "DTSTART must be"),
        ("DTSTART;TZID=Nowhere:20310101T000000 RRULE:FREQ=DAILY", "unknown time zone"),
        ("DTSTART:20310101 RRULE:FREQ=DAILY;UNTIL=20300101", "never fires"),
        ("RRULE:FREQ=SECONDLY;BYMONTH=2;BYMONTHDAY=30", "never fires"),
        ("RRULE:FREQ=SECONDLY;BYSETPOS=2", "never fires"),
        ("RRULE:FREQ=MINUTELY;INTERVAL=2;BYMINUTE=1", "never fires"),
        ("RRULE:FREQ=DAILY EXRULE:FREQ=DAILY", "'EXRULE' is none of"),
    ],
    ids=lambda value: value[:50],
)
def test_a_bad_rule_is_refused_quickly_with_its_cause(rule, cause):
    started = time.process_time()
    with pytest.raises(InvalidJob, match=re.escape(cause)):
        parse(rule, NEW_YORK)
    assert time.process_time() - started < 5


@pytest.mark.parametrize(
    "zone", ["", "Europe", "../zones", "localtime", "+02:00", "a\x00", "zone.tab", "x" * 300]
)
def test_a_bad_zone_is_refused(zone):
    with pytest.raises(InvalidJob, match="unknown time zone"):
        parse("@daily", zone)


def test_cost_does_not_grow_with_the_distance_from_the_start():
    started = time.process_time()
    rule = parse("DTSTART:19000101T000000 RRULE:FREQ=SECONDLY EXDATE;VALUE=DATE:20310101", NEW_YORK)
    midnight = datetime(2031, 1, 1, 5, tzinfo=UTC).timestamp()
    assert rule.after(midnight) == midnight + 86400
    assert rule.latest(2, 0, midnight + 9999) == [midnight - 2, midnight - 1]
    assert time.process_time() - started < 5


_WORDS = "* / - , L W # ? 0 1 5 31 MON SUN @ RRULE: FREQ= YEARLY; DAILY; BYDAY= 53 -53 MO ; DTSTART: 20310101"


@pytest.mark.slow
@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from(_WORDS.split()), min_size=1, max_size=4).map("".join), max_size=7))
def test_any_text_is_explained_or_refused(fields):
    try:
        rule = parse(" ".join(fields))
    except InvalidJob:
        return
    assert rule.explain()


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("30 4 * * 1", "At 04:30 on Monday"),
        ("@every 1h", "Every hour"),
        ("@every 5400s", "Every 1 hour 30 minutes"),
        ("FREQ=MONTHLY;BYDAY=-1FR;BYHOUR=17", "Every month on the last Friday at 17:00"),
        (
            "DTSTART:20310101T090000 RRULE:FREQ=WEEKLY;INTERVAL=2;COUNT=5 EXDATE:20310115T090000",
            "Every 2 weeks on Wednesday at 09:00, from 2031-01-01 09:00:00, 5 times, with 1 date left out",
        ),
    ],
)
def test_rules_in_words(rule, words):
    assert parse(rule).explain() == words
