"""What a run shows: one console, one look for tables, one progress bar, and its JSON."""

import json
import os
import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from importlib.metadata import version
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

T = TypeVar("T")
R = TypeVar("R")

console = Console(highlight=False)


def table(title: str, labels: Iterable[str], *figures: Iterable[str]) -> Table:
    result = Table(*labels, title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for group in figures:
        for header in group:
            result.add_column(header, justify="right")
    return result


def show(content: Table) -> None:
    """Print a table at its full width: squeezed to fit, it would lose digits."""
    Console(highlight=False, width=400).print(content)


def show_verdict(target: str, met: bool, evidence: str) -> None:
    mark = "[green]met   [/]" if met else "[red]MISSED[/]"
    console.print(f"{mark} {escape(target)}: {escape(evidence)}", soft_wrap=True)


def work_through(
    work: Callable[[T], R], items: Sequence[T], label: Callable[[T], str], jobs: int = 1
) -> list[R]:
    """`work` of each item, `jobs` at a time. The threads only wait for processes."""
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    progress = Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True)
    with progress as bar, ThreadPool(jobs) as pool:
        task = bar.add_task("", total=len(items))
        pending, results = pool.imap(work, items), []
        for item in items:
            bar.update(task, description=label(item), completed=len(results), refresh=True)
            results.append(next(pending))
    return results


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1, default=asdict) + "\n")


def environment() -> dict[str, str]:
    """What a reader needs to know about where figures came from; also printed."""
    from benchmarks.release import executorch_version

    found = {
        "executorch": executorch_version(),
        **{package: version(package) for package in ("torch", "egglog")},
        "python": platform.python_version(),
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
    }
    console.print(", ".join(f"{key} {value}" for key, value in found.items()), soft_wrap=True)
    return found
