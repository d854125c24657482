"""What a contest found, and the rule that picks its winner."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from ..declaration import REFERENCE
from ..timing import paired_ratios

MARGIN = 1.05
"""How much faster than the default a plan must be to replace it."""


@dataclass(frozen=True)
class Trial:
    """How one plan fared on one problem."""

    plan: str
    error: float | None = None
    """Against float64, as a share of the largest value. None until the plan has been checked."""
    times: tuple[float, ...] = ()
    """Seconds in each round of the race."""
    fault: str | None = None
    """Why it was dropped: it was wrong, crashed or hung."""
    skipped: str | None = None
    """Why it was not checked or not timed, through no fault of its own."""

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.times) if self.times else None


@dataclass(frozen=True)
class Choice:
    """One problem's trials, with the default plan's first."""

    problem: str
    trials: tuple[Trial, ...]

    @property
    def dropped(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.fault]

    @property
    def default(self) -> Trial:
        """The plan to beat: the first that is right, or that nothing is known against."""
        first, *others = self.trials
        if not first.fault:
            return first
        right = (t for t in others if not t.fault and (t.error is not None or t.plan == REFERENCE))
        return next(right, Trial(REFERENCE))

    def speed_up(self, trial: Trial) -> float:
        """Over the default: the median of the rounds' ratios."""
        both_timed = trial.times and self.default.times
        return paired_ratios(self.default.times, trial.times)[1] if both_timed else 1.0

    @property
    def ranking(self) -> list[Trial]:
        """The winner, and then the other right plans from fast to slow."""
        default = self.default
        others = [t for t in self.trials if t.times and not t.fault and t is not default]
        return sorted(
            [default, *others], key=lambda t: -(MARGIN if t is default else self.speed_up(t))
        )

    @property
    def plan(self) -> str:
        return self.ranking[0].plan

    @property
    def reason(self) -> str:
        winner, *losers = self.ranking
        if winner is not self.default:
            notes = [f"{self.speed_up(winner):.2f}x as fast as the default, {self.default.plan}"]
        elif losers:
            notes = [
                f"the default, {1 / self.speed_up(losers[0]):.2f}x as fast as {losers[0].plan}"
            ]
        else:
            notes = ["the only candidate left" if self.dropped else "the default"]
        notes += [f"{t.plan} was dropped: {t.fault}" for t in self.dropped]
        notes += [f"{t.plan} was skipped: {t.skipped}" for t in self.trials if t.skipped]
        return "; ".join(notes)

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"plan": self.plan, "reason": self.reason}

    @classmethod
    def from_json(cls, content: Any) -> Self:
        """Raises KeyError, TypeError or ValueError on anything else than `as_json` gave."""
        trials = [Trial(**row | {"times": tuple(row["times"])}) for row in content["trials"]]
        if not trials or not all(seconds > 0 for trial in trials for seconds in trial.times):
            raise ValueError("the choice has no trials, or an impossible time")
        choice = cls(content["problem"], tuple(trials))
        if choice.plan != content["plan"]:
            raise ValueError("the choice does not follow from its trials")
        return choice


@dataclass(frozen=True)
class Tuning:
    """What `tune` chose on a card, and why. Print it."""

    card: str
    choices: Sequence[Choice]

    def __str__(self) -> str:
        lines = (f"{choice.problem}\n  {choice.plan}: {choice.reason}" for choice in self.choices)
        return "\n".join([self.card, *lines])

    def as_json(self) -> dict[str, Any]:
        return {"card": self.card, "choices": [choice.as_json() for choice in self.choices]}

    @classmethod
    def from_json(cls, content: Any) -> Self:
        return cls(content["card"], [Choice.from_json(row) for row in content["choices"]])
