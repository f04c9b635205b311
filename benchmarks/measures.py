"""What a scenario returns: figures, and the bars that Oarlock's are held to."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Bar:
    """`subject` is held to `target` times the best of the labels in `against`, or else to `target` itself."""

    target: float
    against: Sequence[str] = ()
    subject: str = "oarlock"
    aim: bool = False
    """An ambition rather than a requirement."""


@dataclass(frozen=True)
class Verdict:
    bar: Bar
    rival: str | None
    reached: float
    met: bool


@dataclass(frozen=True)
class Measure:
    title: str
    unit: str
    samples: Mapping[str, Sequence[float]]
    """For each label, one value per round."""

    bars: Sequence[Bar] = ()
    note: str = ""
    lower_is_better: bool = False

    def medians(self) -> dict[str, float]:
        return {label: statistics.median(values) for label, values in self.samples.items()}

    def verdicts(self) -> list[Verdict]:
        """One for each bar whose figures were all measured. Beating some of its rivals proves nothing."""
        return [self._judge(bar) for bar in self.bars if {bar.subject, *bar.against} <= self.samples.keys()]

    def _judge(self, bar: Bar) -> Verdict:
        medians = self.medians()
        best = min if self.lower_is_better else max
        rival = best(bar.against, key=medians.__getitem__, default=None)
        reached = medians[bar.subject] / (medians[rival] if rival else 1)
        met = reached <= bar.target if self.lower_is_better else reached >= bar.target
        return Verdict(bar, rival, reached, met)


def format_figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
