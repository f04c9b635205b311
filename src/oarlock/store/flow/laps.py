"""Going round hundreds of lanes that each have a concurrency limit of their own.

Closing and reopening such a lane costs more than a quick job does. So a lap writes nothing but the
jobs: it fills each limit, leaves the lane open, and finds the limit free when it comes round again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from oarlock.model.claims import Claim, Stretch
from oarlock.store.database.operation import Op, dialect

MAX_LANES = 500
# A claim from no more lanes than this gains little by a lap, and keeps the order exact instead.
MIN_LANES = 32
# A full lane stays open for so many seconds after a job's start, in which a quick one will have ended.
# Not so while lanes of a lower priority wait behind it.
PATIENCE = 0.25
# So many stretches in a row may be found full before ordinary claims take over and close them.
MAX_EMPTY = 8


@dataclass
class Lap:
    """Where one worker stands among a queue's lanes, which it passes in the order of (turn_at, id)."""

    # The most jobs to take from one lane.
    share: int
    # Lanes that are due later wait for the next lap, or new ones could put it off for ever.
    began: float
    after: tuple[float, str] = (-math.inf, "")
    # Lanes that gave nothing, or have other kinds of limits. An ordinary claim must see to them.
    set_aside: list[str] = field(default_factory=list)
    over: bool = False

    def claim(
        self, run: Callable[[Op[list[Claim]]], list[Claim]], lease: int, wanted: int, where: dict[str, Any]
    ) -> list[Claim]:
        """Gives nothing only if the lap is over, has set lanes aside, or has found every lane full."""
        start, wrapped = self.after, False
        for _ in range(MAX_EMPTY):
            before = self.after
            claims = run(self._claim_stretch(lease, wanted, where))
            wrapped |= self.after <= before
            if claims or self.over or self.set_aside or (wrapped and self.after >= start):
                return claims
        self.over = True
        return []

    def _claim_stretch(self, lease: int, wanted: int, where: dict[str, Any]) -> Op[list[Claim]]:
        """Claim from the next of the lanes that `where` selects, by one hot procedure."""
        breadth = min(wanted // self.share, MAX_LANES)
        if breadth <= MIN_LANES:
            self.over = True
            return []
        stretch = Stretch(*self.after, self.began, breadth, self.share, PATIENCE)
        passed = yield from (yield from dialect()).claim_lap(lease, where, stretch)
        self.over, self.set_aside = passed.lanes < breadth, passed.set_aside
        if not self.over:
            if passed.last <= self.after:
                self.began = passed.moment
            self.after = passed.last
        for claim in passed.claims:
            claim.claimed_at, claim.in_lane = passed.moment, True
        return sorted(passed.claims, key=attrgetter("run_at", "id"))
