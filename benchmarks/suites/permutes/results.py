"""The results of a permute run, and their JSON form."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.measure import Counts, Outcome
from benchmarks.suites.permutes.contenders import best_pipeline


@dataclass
class RowResult:
    suite: str
    name: str
    form: str
    outcomes: dict[str, Outcome]

    @property
    def label(self) -> str:
        return f"{self.name} {self.form}"

    @property
    def peer(self) -> Outcome | None:
        """ExecuTorch's best; the input itself where every pipeline that ran went wrong."""
        if best := best_pipeline(self.outcomes):
            return self.outcomes[best]
        ran = any(name.startswith("et-") for name in self.outcomes)
        return self.outcomes["input"] if ran else None


def by_suite(results: list[RowResult]) -> dict[str, list[RowResult]]:
    suites = dict.fromkeys(result.suite for result in results)
    return {suite: [result for result in results if result.suite == suite] for suite in suites}


def read_rows(path: Path) -> list[RowResult]:
    def outcome(fields: dict[str, Any]) -> Outcome:
        counts = fields["counts"] and Counts(**fields["counts"])
        return Outcome(**fields | {"counts": counts})

    return [
        RowResult(**row | {"outcomes": {k: outcome(v) for k, v in row["outcomes"].items()}})
        for row in json.loads(path.read_text())["rows"]
    ]
