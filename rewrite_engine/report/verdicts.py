"""What the rule checker found."""

import textwrap
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

from rewrite_engine.errors import Location

Status = Literal["proved", "passed", "unsound", "untested"]
_SOUND = ("proved", "passed")


@dataclass(frozen=True)
class Proof:
    """How far a rule has been proved. Sizes and integer parameters have no bound."""

    rank: int
    """No tensor of the pattern has a higher one."""
    cases: int
    """The paths through the rule and its functions."""
    conditions: tuple[str, ...] = ()
    """What else the proof takes for granted."""

    def __str__(self) -> str:
        lines = [f"for all sizes, at ranks up to {self.rank} ({self.cases:,} cases)"]
        return "\n".join(lines + [f"where {condition}" for condition in self.conditions])


@dataclass(frozen=True)
class Verdict:
    status: Status
    """Without an instance a rule is "untested", which is no pass."""
    instances: int
    """How many instances had both sides run and agree."""
    detail: str = ""
    """The counterexample, what kept the search from an instance, or how far a proof goes."""
    location: Location | None = None
    subsumed_by: str | None = None
    """A more general rule, which makes this one needless."""
    proof: Proof | None = None

    def unproved(self, reason: str) -> "Verdict":
        """With the reason why there is no proof, unless a counterexample is that reason."""
        detail = f"{self.detail}\nno proof: {reason}".lstrip()
        return self if self.status == "unsound" else replace(self, detail=detail)


@dataclass(frozen=True)
class CheckReport:
    verdicts: dict[str, Verdict]
    """By the rule's name. A declaration goes by `op NAME` or `commutative NAME`."""

    @property
    def ok(self) -> bool:
        """Whether everything passed or was proved. A subsumed rule is still sound."""
        return all(verdict.status in _SOUND for verdict in self.verdicts.values())

    def __str__(self) -> str:
        width = max(map(len, self.verdicts), default=0)
        lines = []
        for name, verdict in self.verdicts.items():
            if verdict.status in _SOUND:
                note = f"{verdict.instances} instance{'s' * (verdict.instances != 1)}"
            else:
                note = str(verdict.location or "")
            if verdict.subsumed_by:
                note = f"{note}  subsumed by {verdict.subsumed_by}".lstrip()
            lines.append(f"{verdict.status:8}  {name:{width}}  {note}".rstrip())
            if verdict.detail:
                lines.append(textwrap.indent(verdict.detail, "    "))
        counts = Counter(verdict.status for verdict in self.verdicts.values())
        summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
        return "\n".join([*lines, summary or "nothing to check"])
