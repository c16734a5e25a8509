"""The harness's commands.

Each imports what it needs on use: which ExecuTorch is on the path must be settled first.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.isolation import settle
from benchmarks.release import prefer_peer_release, require_released_engine

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_RESULTS = Path(".cache", "results")
Out = Annotated[Path, typer.Option(dir_okay=False, help="Where to write the JSON.")]
Models = Annotated[
    list[str] | None,
    typer.Option("--model", "-m", help="NAME or NAME:FORM, wildcards allowed. Repeatable."),
]
Suites = Annotated[
    list[str] | None,
    typer.Option(
        "--suite", "-s", help="main (the default), matrix, int8, random, sweep or all. Repeatable."
    ),
]
Jobs = Annotated[int, typer.Option("--jobs", "-j", min=1, help="Processes to run at a time.")]


@app.command()
def permutes(
    suite: Suites = None,
    model: Models = None,
    contender: Annotated[
        list[str] | None,
        typer.Option(
            "--contender",
            "-c",
            help="ours, ours+matmul, ours+kernels, greedy, released (with both sets of rules), "
            "executorch (or "
            "one of et-remove, et-propagate, et-both), onnxruntime. Repeatable; all by default.",
        ),
    ] = None,
    peers: Annotated[bool, typer.Option(help="Run the contenders that are not ours.")] = True,
    compare: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="An earlier run's JSON.")
    ] = None,
    brief: Annotated[bool, typer.Option(help="Leave out the table of details.")] = False,
    speed: Annotated[bool, typer.Option(help="Time main and sweep: cold, primed, warm.")] = True,
    repeats: Annotated[int, typer.Option(min=1, help="Warm is the best of this many calls.")] = 2,
    jobs: Jobs = 1,
    out: Out = _RESULTS / "permutes.json",
) -> None:
    """Permutes left, bytes moved and time taken, against the peers."""
    prefer_peer_release()
    settle()
    from benchmarks.suites import permutes
    from benchmarks.suites.permutes import results

    with _usage_errors():
        rows = permutes.select_rows(_split(suite), _split(model))
        names = permutes.select_contenders(_split(contender), peers)
        earlier = results.read_rows(compare) if compare else None
    is_sound = permutes.main(rows, names, out, earlier, brief, repeats if speed else 0, jobs)
    raise typer.Exit(0 if is_sound else 1)


@app.command()
def scaling(
    check: Annotated[
        list[str] | None,
        typer.Option(
            "--check",
            "-k",
            help="growth, small, idle-rules, weights or exploding, or one case of them "
            "such as growth:cat. Repeatable; all by default.",
        ),
    ] = None,
    sizes: Annotated[str, typer.Option(help="Node counts of the growth curve.")] = "10000,100000",
    limit: Annotated[float, typer.Option(help="The time limit for exploding graphs.")] = 5.0,
    jobs: Jobs = 1,
    out: Out = _RESULTS / "scaling.json",
) -> None:
    """Time and memory as graphs and rule sets grow."""
    from benchmarks.suites import scaling

    with _usage_errors():
        checks = scaling.select(_split(check), sorted(map(int, sizes.split(","))), limit)
        if any(check.beside_released for check in checks):
            require_released_engine()
    raise typer.Exit(0 if scaling.main(checks, out, jobs) else 1)


@app.command()
def latency(
    model: Models = None,
    target: Annotated[
        list[str] | None, typer.Option("--target", "-t", help="xnnpack or portable; both.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long to time each model.")] = 10.0,
    out: Out = _RESULTS / "latency.json",
) -> None:
    """Latency of a .pte in ExecuTorch's runtime, with and without rewriting."""
    settle()
    from benchmarks.suites import latency

    with _usage_errors():
        runs = latency.select(_split(model), _split(target))
    raise typer.Exit(0 if latency.main(runs, seconds, out) else 1)


@app.command()
def ethos(
    model: Models = None,
    device: Annotated[
        list[str] | None,
        typer.Option("--device", "-d", help="As Vela names it; ethos-u85-256 and ethos-u55-128."),
    ] = None,
    jobs: Jobs = 1,
    out: Out = _RESULTS / "ethos.json",
) -> None:
    """Cycles on an Ethos-U, against stock ExecuTorch."""
    settle()
    from benchmarks.suites import ethos

    with _usage_errors():
        runs = ethos.select(_split(model), _split(device))
    raise typer.Exit(0 if ethos.main(runs, out, jobs) else 1)


@app.command()
def coreml(
    model: Models = None,
    route: Annotated[list[str] | None, typer.Option(help="exported or edge; both.")] = None,
    out: Out = _RESULTS / "coreml.json",
) -> None:
    """Transposes after coremltools' conversion, with and without the target."""
    settle()
    from benchmarks.suites import coreml

    with _usage_errors():
        runs = coreml.select(_split(model), _split(route))
    raise typer.Exit(0 if coreml.main(runs, out) else 1)


@app.command()
def onnx(
    model: Annotated[
        list[str] | None,
        typer.Option("--model", "-m", help="A name, `all`, or an .onnx file. Repeatable."),
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long to time each model.")] = 10.0,
    out: Out = _RESULTS / "onnx.json",
) -> None:
    """Transposed bytes of ONNX files against onnxslim and ONNX Runtime, and latency."""
    settle()
    from benchmarks.suites import onnx

    with _usage_errors():
        names = onnx.select(_split(model))
    raise typer.Exit(0 if onnx.main(names, seconds, out) else 1)


@app.command()
def certificates(
    suite: Suites = None,
    model: Models = None,
    mutations: Annotated[int, typer.Option(min=0, help="How many, for each IR.")] = 1000,
    jobs: Jobs = 1,
    out: Out = _RESULTS / "certificates.json",
) -> None:
    """What certifying costs, and whether it catches wrong results. `-s all` adds ONNX and Llama."""
    prefer_peer_release()
    settle()
    from benchmarks.suites import certificates, permutes

    with _usage_errors():
        rows = permutes.select_rows(_split(suite), _split(model))
    entries = certificates.entries(rows, "all" in _split(suite))
    raise typer.Exit(0 if certificates.main(entries, mutations, out, jobs) else 1)


@app.command()
def proofs(
    cases: Annotated[int, typer.Option(min=1, help="For each rule.")] = 20_000,
    jobs: Jobs = 1,
    out: Out = _RESULTS / "proofs.json",
) -> None:
    """The built-in rules that are proved, and wrong rules that must not be."""
    settle()
    from benchmarks.suites import proofs

    raise typer.Exit(0 if proofs.main(cases, out, jobs) else 1)


@app.command("models")
def list_models(suite: Suites = None) -> None:
    """List the rows of each suite."""
    settle()
    from benchmarks.suites import permutes

    with _usage_errors():
        for name, row in permutes.select_rows(_split(suite) or ["all"], []):
            typer.echo(f"{name:8}{row.name}:{row.form}")


def _split(options: list[str] | None) -> list[str]:
    return list(dict.fromkeys(word for option in options or [] for word in option.split(",")))


@contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


if __name__ == "__main__":
    app(prog_name="python -m benchmarks")
