"""Real clock changes, and a model that watches a wall clock minute by minute."""

from datetime import datetime, timedelta

from hypothesis import strategies as st

CHANGES = [
    (zone, int(datetime.fromisoformat(moment + "Z").timestamp()))
    for zone, moment in [
        ("America/New_York", "2031-03-09T07:00"),
        ("America/New_York", "2031-11-02T06:00"),
        ("Europe/Dublin", "2024-03-31T01:00"),
        ("Europe/Dublin", "2024-10-27T01:00"),
        ("Australia/Lord_Howe", "2024-04-06T15:00"),  # by half an hour
        ("Australia/Lord_Howe", "2024-10-05T15:30"),
        ("America/Santiago", "2024-04-07T03:00"),  # at midnight
        ("America/Santiago", "2024-09-08T04:00"),
        ("Antarctica/Troll", "2024-03-31T01:00"),  # by two hours
        ("Antarctica/Troll", "2024-10-27T01:00"),
        ("Pacific/Apia", "2011-12-30T10:00"),  # by a whole day
    ]
]


@st.composite
def rules(draw):
    """A rule in one of its spellings, with the hours and minutes at which it fires."""
    hours = draw(st.just(set(range(24))) | st.sets(st.sampled_from([0, 1, 2, 3, 12, 23]), min_size=1))
    minutes = draw(st.sets(st.sampled_from([0, 15, 30, 59]), min_size=1, max_size=2))
    spellings = ["{m} {h} * * *", "0 {m} {h} * * *"] + [
        f"FREQ={frequency};BYHOUR={{h}};BYMINUTE={{m}}" for frequency in ("DAILY", "HOURLY", "MINUTELY")
    ]
    text = draw(st.sampled_from(spellings)).format(h=",".join(map(str, hours)), m=",".join(map(str, minutes)))
    return text, hours, minutes


def expected_times(zone, hours, minutes, start, end):
    def clock(instant):
        return datetime.fromtimestamp(instant, zone).replace(tzinfo=None)

    found, furthest = [], clock(start)
    for instant in range(start + 60, end + 1, 60):
        newly_reached = []
        while furthest < clock(instant):
            newly_reached.append(furthest := furthest + timedelta(minutes=1))
        shown = [clock(instant)] if len(hours) == 24 else newly_reached
        if any(each.hour in hours and each.minute in minutes for each in shown):
            found.append(instant)
    return found
