"""The `rewrite-engine` command. Libraries are imported inside the commands, so help is quick."""

import importlib
import importlib.util
import inspect
import math
import sys
from collections.abc import Collection, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Annotated
from zipimport import zipimporter

import typer

from rewrite_engine.cli.outputs import check_outputs, write_outputs
from rewrite_engine.cli.terminal import answering, show, show_rules, working
from rewrite_engine.errors import ModelError, OptionError
from rewrite_engine.extract.solver_thread import exit_if_solving
from rewrite_engine.limits import Limits

app = typer.Typer(
    help="Rewrite PyTorch and ONNX graphs into cheaper ones that compute the same values.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # Usage errors quote what was typed, which must stay plain text.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Model = Annotated[
    Path,
    typer.Argument(metavar="MODEL", help="An .onnx file, or a .pt2 written by torch.export.save."),
]
Rules = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME_OR_FILE",
        help="A built-in set or a rule file, in place of `layout`. Repeat it for several.",
    ),
]
Target = Annotated[
    str | None,
    typer.Option(metavar="NAME_OR_FILE", help="The device: one that `targets` lists, or a file."),
]
IR = Annotated[
    str | None,
    typer.Option(
        "--ir", metavar="NAME", help="aten or onnx; by default, by the ops that are named."
    ),
]
Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import",
        metavar="MODULE",
        help="A module or .py file that defines custom ops or functions for rules. Repeatable.",
    ),
]


@app.command()
def optimize(
    model: Model,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="Where to write the result.")
    ],
    target: Target = None,
    rules: Rules = None,
    imports: Imports = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Run both models, and fail if they differ.")
    ] = False,
    certify: Annotated[
        bool, typer.Option("--certify", help="Check the result without running it, or fail.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    report: Annotated[
        Path | None, typer.Option(metavar="OUT.html", help="Write the report as a web page.")
    ] = None,
    egraph: Annotated[
        Path | None, typer.Option(metavar="OUT.json", help="Write the e-graph (egraph-serialize).")
    ] = None,
    no_fold_constants: Annotated[
        bool, typer.Option("--no-fold-constants", help="Leave work on weights in the graph.")
    ] = False,
    max_iterations: Annotated[
        int | None, typer.Option(metavar="N", help="Limit on rounds of rule application.")
    ] = Limits.iterations,
    max_nodes: Annotated[
        int | None, typer.Option(metavar="N", help="Limit on e-nodes; by default, by graph size.")
    ] = Limits.nodes,
    max_seconds: Annotated[
        float, typer.Option(metavar="N", help="Limit on the time of the search.")
    ] = Limits.seconds,
    max_layouts: Annotated[
        int, typer.Option(metavar="N", help="Limit on the layouts of any one value.")
    ] = Limits.layouts,
    max_rank: Annotated[
        int, typer.Option(metavar="N", help="No rewrite raises a tensor's rank past this.")
    ] = Limits.rank,
) -> None:
    """Optimize an exported model, and print the report."""
    with working("Starting") as step:
        limits = Limits(
            iterations=max_iterations,
            nodes=max_nodes,
            seconds=max_seconds,
            layouts=max_layouts,
            rank=max_rank,
        )
        from rewrite_engine.cli import model_files

        model_files.check_suffix(model, output)
        others = [path for path in (report, egraph) if path]
        _import_all(imports)
        from rewrite_engine.api import optimizing
        from rewrite_engine.api.frontends import ATEN, frontend_for

        def check_outputs_spare_inputs(traits: Collection[str], data: Collection[Path]) -> None:
            chosen = optimizing.new_pipeline(rules or None, None, None, False, target, traits, ir)
            read = [*chosen.rules.files, *filter(_is_file_name, imports or []), *map(str, data)]
            _check_outputs(model, output, others, read)

        ir = model_files.ir_of_file(model)
        check_outputs_spare_inputs((), ())
        step(f"Reading {model}")
        source = model_files.read_model(model)
        if verify and ir == ATEN and source.model.example_inputs is None:
            raise ModelError(f"cannot verify {model}: it was saved without example inputs")
        step("Optimizing and verifying" if verify else "Optimizing")
        with model_files.blaming(model):
            result = optimizing.optimize(
                source.model,
                target=target,
                rules=rules or None,
                limits=limits,
                fold_constants=not no_fold_constants,
                verify=verify,
                certify=certify,
            )
        step(f"Writing {output}")
        contents = dict(source.files(result.model, output))
        others += contents.keys() - {output}
        if report:
            contents[report] = result.to_html().encode()
        if egraph:
            contents[egraph] = result.egraph_json().encode()
        # The model and the rules' functions may have imported more since.
        check_outputs_spare_inputs(frontend_for(ir).traits(source.model), source.data)
        write_outputs(contents)
    if as_json:
        show(result.report.to_json())
    else:
        verdict = "both models agree; " if verify else ""
        show(f"{result.report}\n\n{verdict}wrote {', '.join(map(str, contents))}")


@app.command()
def bench(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL.pt2", help="A file written by torch.export.save.")
    ],
    target: Annotated[
        str, typer.Option(metavar="NAME_OR_FILE", help="xnnpack, portable or an Ethos-U.")
    ] = "xnnpack",
    rules: Rules = None,
    imports: Imports = None,
    seconds: Annotated[float, typer.Option(metavar="N", help="How long to time the two.")] = 5.0,
) -> None:
    """Lower a model for ExecuTorch with and without rewriting, and measure both."""
    with working("Starting", is_long=True) as step:
        if not 0 <= seconds < math.inf:
            raise OptionError(f"--seconds must be a finite number, 0 or more: got {seconds}")
        _import_all(imports)
        from rewrite_engine.api import frontends, rule_sets
        from rewrite_engine.cli import model_files

        if model_files.ir_of_file(model) != frontends.ATEN:
            raise OptionError("bench lowers a .pt2 file for ExecuTorch, and takes no ONNX model")
        rule_sets.rule_set([rule_sets.target_file(target), *(rules or ())])
        try:
            from rewrite_engine.frontends.executorch import bench as measuring
        except ModuleNotFoundError as error:
            raise OptionError(f"bench needs the `executorch` extra: {error}") from error
        step(f"Reading {model}")
        program = model_files.read_model(model).model
        with model_files.blaming(model):
            comparison = measuring.bench(program, target, rules or None, seconds, step)
    show(comparison.text)
    if not comparison.is_right:
        raise typer.Exit(1)


@app.command()
def demo() -> None:
    """Optimize a small built-in model, and compare the outputs."""
    with working("Optimizing a small model of convolutions and attention"):
        from rewrite_engine.api import frontends, optimizing

        frontends.frontend_for(frontends.ATEN)
        from rewrite_engine.frontends.pytorch.demo import demo_model, largest_difference

        model, image = demo_model()
        result = optimizing.optimize(model, (image,))
        difference = largest_difference(model, result.model, image)
    show(f"{result.report}\n\nlargest difference in outputs: {difference:.1e}")


@app.command("rules")
def list_rules(
    rules: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME_OR_FILE]...", help="By default, every built-in set."),
    ] = None,
    imports: Imports = None,
    ir: IR = None,
) -> None:
    """List the rules of built-in sets or of rule files."""
    with working("Reading the rules"):
        _import_all(imports)
        from rewrite_engine.api import rule_sets, unloaded
        from rewrite_engine.cli.listing import listing
        from rewrite_engine.rules import LIBRARIES

        ir = unloaded.ir_of_rules(rules or (), ir)
        names = rules or list(LIBRARIES[ir].sets)
        # A file may count on what an earlier one declares.
        sets = {n: rule_sets.rule_set(names[: i + 1], (), ir).rules for i, n in enumerate(names)}
        text = listing(sets)
    show_rules(text)


@app.command()
def fmt(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Rule files.")],
    only_check: Annotated[
        bool, typer.Option("--check", help="Change nothing, and fail if a file would change.")
    ] = False,
) -> None:
    """Lay out rule files in the one style, keeping their comments."""
    with working("Formatting"):
        from rewrite_engine.language.source import Source
        from rewrite_engine.writing.formatting import formatted

        texts = {path.resolve(): formatted(Source.read(path)).encode() for path in files}
        changed = {path: text for path, text in texts.items() if text != path.read_bytes()}
        if not only_check:
            check_outputs(list(changed), spared=())
            write_outputs(changed)
    for path in changed:
        show(f"{'would format' if only_check else 'formatted'} {path}")
    if changed and only_check:
        raise typer.Exit(1)


@app.command()
def targets() -> None:
    """List the devices that can be optimized for."""
    with working("Reading the targets"):
        from rewrite_engine.api import unloaded
        from rewrite_engine.rules import TARGETS

        titles = {name: unloaded.title_of(path) for name, path in TARGETS.items()}
    show("\n".join(f"{name:12}{title}" for name, title in titles.items()))


@app.command()
def check(
    rules: Annotated[
        list[str], typer.Argument(metavar="NAME_OR_FILE...", help="Built-in sets or rule files.")
    ],
    imports: Imports = None,
    ir: IR = None,
    prove: Annotated[
        bool,
        typer.Option("--prove", help="Prove them too, for all sizes. Needs the `prove` extra."),
    ] = False,
    cases: Annotated[
        int, typer.Option(min=1, help="About how many a proof may take. More reach a higher rank.")
    ] = 20_000,
) -> None:
    """Test rules on generated tensors, and fail if one is wrong."""
    with working("Checking the rules"):
        _import_all(imports)
        from rewrite_engine.api import checking

        report = checking.check(rules, ir=ir, prove=prove, cases=cases)
    show(str(report))
    if not report.ok:
        raise typer.Exit(1)


@app.command()
def explain(
    model: Model,
    rule: Annotated[str, typer.Option(metavar="NAME", help="The rule to explain.")],
    target: Target = None,
    rules: Rules = None,
    imports: Imports = None,
) -> None:
    """Say why a rule did or did not change a model."""
    with working(f"Reading {model}") as step:
        _import_all(imports)
        from rewrite_engine.api import explaining
        from rewrite_engine.cli import model_files

        program = model_files.read_model(model).model
        step(f"Following {rule}")
        text = str(explaining.explain(program, rule=rule, target=target, rules=rules or None))
    show(text)


def _check_outputs(model: Path, output: Path, others: list[Path], read: list[str]) -> None:
    sources = [Path(file) for file in (*read, *_imported_files())]
    # The result may take the model's place, but no other output may.
    check_outputs([output], spared=sources)
    check_outputs(others, spared=[model, output, *sources])


def _imported_files() -> Iterator[str]:
    """Of every module, since one that `--import` names may import others."""
    for module in list(sys.modules.values()):
        # A lazy module would load itself to answer `getattr`.
        spec = inspect.getattr_static(module, "__spec__", None)
        if isinstance(spec, ModuleSpec) and spec.has_location:
            yield spec.loader.archive if isinstance(spec.loader, zipimporter) else str(spec.origin)


def _import_all(modules: list[str] | None) -> None:
    for module in modules or ():
        try:
            _import(module)
        except (Exception, SystemExit) as error:
            raise OptionError(f"cannot import {module}: {type(error).__name__}: {error}") from error


def _is_file_name(module: str) -> bool:
    return module.endswith(".py")


def _import(module: str) -> None:
    """A module may be in the current folder, and a file may import those beside it."""
    file = Path(module).absolute() if _is_file_name(module) else None
    folder = str(file.parent if file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    if file is None:
        importlib.import_module(module)
        return
    name = file.stem
    if known := sys.modules.get(name):
        if getattr(known, "__file__", None) == str(file):
            return
        name = str(file)
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader  # There is one for every name that ends in ".py".
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def main() -> None:
    try:
        with answering():
            app(prog_name="rewrite-engine")
    finally:
        exit_if_solving()
