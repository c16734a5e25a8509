"""What the rule checker found."""

import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from rewrite_engine.errors import Location

Status = Literal["passed", "unsound", "untested"]


@dataclass(frozen=True)
class Verdict:
    status: Status
    """Without an instance a rule is "untested", which is no pass."""
    instances: int
    """How many instances had both sides run and agree."""
    detail: str = ""
    """The counterexample, or what kept the search from an instance."""
    location: Location | None = None
    subsumed_by: str | None = None
    """A more general rule, which makes this one needless."""


@dataclass(frozen=True)
class CheckReport:
    verdicts: dict[str, Verdict]
    """By the rule's name. A declaration goes by `op NAME` or `commutative NAME`."""

    @property
    def ok(self) -> bool:
        """Whether everything passed. A subsumed rule is still sound, and so does not count."""
        return all(verdict.status == "passed" for verdict in self.verdicts.values())

    def __str__(self) -> str:
        width = max(map(len, self.verdicts), default=0)
        lines = []
        for name, verdict in self.verdicts.items():
            if verdict.status == "passed":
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
