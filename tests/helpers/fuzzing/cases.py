"""A program, a route and options; and the whole trial of one such case."""

import functools
import math
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from fuzzing import checks, routes
from fuzzing.generator import Generator, has_effect
from fuzzing.programs import DYNAMIC, ROUNDED, Program, Step
from fuzzing.recipes import RECIPES
from rewrite_engine import Limits, ModelError, certify, optimize

RULE_SETS = [
    ["layout"],
    ["layout", "matmul", "kernels"],
    ["layout", "matmul", "fusion"],
    ["fusion"],
]


class Untraceable(Exception):
    """Torch itself cannot take the program by this route."""


class Unsettled(AssertionError):
    """The result is right, but a second run changes it or prices it higher. That must be rare."""


@dataclass
class Case:
    program: Program
    route: str
    is_dynamic: bool
    options: dict
    saves: bool
    repeats: bool

    def __repr__(self):
        return f"{self.route}, dynamic={self.is_dynamic}, {self.options}\n{self.program}"


def within_three_axes(term):
    return math.inf if any(value.rank > 3 for value in (term, *term.operands)) else None


def new_case(below, route, recipes=RECIPES):
    is_dynamic = route in routes.DYNAMIC_ROUTES and below(2) == 1
    g = Generator(below, is_dynamic, recipes)
    options = {
        "rules": g.pick([*RULE_SETS[:3] * 3, RULE_SETS[3]]),
        "fold_constants": not g.one_in(4),
    }
    # A few large e-graphs would take most of the time, and a search cut short must be sound too.
    options["limits"] = g.pick(
        [Limits(nodes=100)] * 37 + [None, *(Limits(iterations=n) for n in (1, 2))]
    )
    if route is not routes.compiled and g.one_in(12):
        options["cost"] = within_three_axes
    if route is not routes.traced and g.one_in(12):
        options |= {"free_inputs": [0] * below(2), "free_outputs": [0] * below(2)}
    saves = g.one_in(50 if route is routes.by_hand else 4)
    return Case(g.run(), route.__name__, is_dynamic, options, saves, g.one_in(4))


@st.composite
def cases(draw, route):
    return new_case(lambda count: draw(_integers(count)) if count > 1 else 0, route)


@functools.cache
def _integers(count):
    # Hypothesis mixes in the constants of whatever source is imported, which depends on the tests
    # that ran before. None lies in this range, so a seed always gives the same programs.
    start = 3**25
    return st.integers(start, start + count - 1).map(lambda number: number - start)


def _try_compiled(case):
    """Against the same tracing with nothing rewritten, forward and backward."""
    program, options = case.program, {name: case.options[name] for name in ("rules", "limits")}
    closeness = [program.closeness[output.index] for output in program.outputs]

    def runs(**how):
        torch.compiler.reset()
        module = routes.compiled(program, case.is_dynamic).model
        call = torch.compile(module, dynamic=case.is_dynamic, **how)
        sizes = (DYNAMIC, DYNAMIC + 4) if case.is_dynamic else (DYNAMIC,)
        found = [checks.Run(call, program.inputs(size)) for size in sizes]
        return found, checks.trained(call, program.inputs())[0] if program.trains else []

    try:
        expected, old_gradients = runs(backend="aot_eager")
        # Tracing lets some writes pass that autograd itself refuses.
        if program.trains:
            checks.trained(routes.compiled(program, case.is_dynamic).model, program.inputs())
    except Exception as error:
        raise Untraceable from error
    found, new_gradients = runs(backend="rewrite_engine", options=options)
    for new, old in zip(found, expected, strict=True):
        checks.assert_same_run(new, old, closeness)
    for new, old in zip(new_gradients, old_gradients, strict=True):
        if old.isfinite().all() and old.dtype != torch.float16:
            checks.assert_same_value(new, old, ROUNDED)


def try_case(case):
    """Raises if the optimizer is at fault."""
    if case.route == "compiled":
        _try_compiled(case)
        return
    try:
        model, examples = getattr(routes, case.route)(case.program, case.is_dynamic)
        original = checks.runnable(model)
    except Exception as error:
        raise Untraceable from error
    before = checks.snapshot(model)
    try:
        result = optimize(model, examples, **case.options)
    except ModelError as error:
        if "its layout is fixed" in str(error) or "cannot be exported" in str(error):
            raise Untraceable from error
        raise
    report = result.report
    assert report.after.cost <= report.before.cost * (1 + 1e-9), "the cost rose"
    try:
        _certify(case, model, result)
    finally:
        # A run tells more of a wrong result, but may write to weights that the checker compares.
        _compare(case, model, original, result, before)
    if case.program.trains and case.route not in ("traced", "edge"):
        _compare_training(case)
    if case.route in ("nested", "core") and not result.input_orders and not result.output_orders:
        _compare_unflattened(case, model, result.model)
    if examples is None:
        checks.assert_true_metadata(result.model)
    is_changed = any(part.is_changed for part in result._parts)
    is_freed = result.input_orders or result.output_orders
    if case.repeats and is_changed and not is_freed:
        _check_second_run(case, result, examples)


def _certify(case, model, result):
    """With `layout` and `matmul` alone, no step but one after a symmetric product is trusted."""
    for step in certify(model, result).trusted:
        is_due = {*case.options["rules"]} - {"layout", "matmul"} or "with itself" in step.reason
        assert is_due, f"a step was trusted: {step}"


def _compare(case, model, original, result, before):
    program = case.program
    closeness = [program.closeness[output.index] for output in program.outputs]
    optimized = checks.runnable(result.model)
    # Loading a GraphModule traces it, which makes a constant of a draw that reads no input.
    # It also runs a write to a weight, and then drops it.
    saves = (
        case.saves
        and not program.has("randperm")
        and not (_has_state(program) and not isinstance(model, torch.export.ExportedProgram))
    )
    loaded = _reloaded(model, result.model) if saves else None
    is_freed, traced, runs = result.input_orders or result.output_orders, None, []
    for inputs in _input_sets(case, model, is_freed):
        try:
            found = _run_reordered(optimized, inputs, result)
        except Exception as error:
            found = error
        assert traced or checks.snapshot(model) == before, "the caller's model changed"
        try:
            expected = checks.Run(original, inputs)
        except Exception as error:
            if not traced:
                raise Untraceable from error
            if _has_state(program):
                return
            continue
        if isinstance(found, Exception):
            if traced and "was optimized for" in str(found):
                return
            raise found
        if is_freed:
            for new, old, how in zip(found.outputs, expected.outputs, closeness, strict=True):
                checks.assert_same_value(new, old, how)
        else:
            checks.assert_same_run(found, expected, closeness, traced)
            runs.append((found, expected))
        if loaded is not None and not traced:
            again = _run_reordered(loaded, inputs, result)
            for new, old, how in zip(again.outputs, expected.outputs, closeness, strict=True):
                checks.assert_same_value(new, old, how)
        traced = traced or expected
    # With unit axes, the strides above may miss those of which an op makes channels-last.
    if not (program.has(*_FOLLOWS_FORMAT) and any(1 in x.shape for x in program.inputs())):
        checks.assert_always_contiguous(runs)


def _has_state(program):
    """Whether a call that fails halfway may leave a weight half updated."""
    writes = any(isinstance(v, Step) and has_effect(v) for v in program.values.values())
    return writes and program.leaves("parameter", "buffer")


def _input_sets(case, model, is_freed):
    """The example; then other strides, shared memory and sizes, where the model takes them."""
    program = case.program
    yield program.inputs()
    # A traced function lays its arguments out itself, and a runtime takes one layout alone.
    # Decomposing attention picks a kernel that reads past an operand of other strides.
    is_fixed = bool(is_freed) or case.route in ("traced", "edge")
    is_fixed |= case.route in ("made", "core", "nested") and program.has(_ATTENTION)
    if not is_fixed:
        # Torch itself misreads some expanded operands of these.
        for restrided in RESTRIDED[: -1 if program.has("median", _ATTENTION) else None]:
            yield [restrided(x) if x.dim() and x.numel() else x for x in program.inputs()]
        alike = {}
        shared = [alike.setdefault((x.shape, x.dtype), x) for x in program.inputs()]
        if len(alike) < len(shared) and not program.has(*_READS_INDICES):
            yield shared
    for size in (DYNAMIC + 4, 2, 1) if case.is_dynamic else ():
        inputs = program.inputs(size)
        if case.route == "made":
            known = [n.meta["val"] for n in model.graph.find_nodes(op="placeholder")]
            pairs = [
                p
                for old, x in zip(known, inputs, strict=True)
                for p in zip(old.shape, x.shape, strict=True)
            ]
            if any(str(old).isdigit() and int(str(old)) != new for old, new in pairs):
                continue  # Tracing has fixed that size.
            if size == 1 or not checks.shape_env(model).evaluate_guards_for_args(known, inputs):
                continue
        yield inputs


def _in_order(x, order):
    return torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)


RESTRIDED = [
    lambda x: _in_order(x, [*range(x.dim())][::-1]),
    lambda x: _in_order(x, [0, *range(2, x.dim()), 1][: x.dim()]),
    lambda x: x.contiguous(),
    lambda x: torch.stack([x, x], -1)[..., 1],
    lambda x: x[:1].expand(x.shape),
]
_FOLLOWS_FORMAT = ["cat", "stack", "pad", "scaled_dot_product_attention"]
_FOLLOWS_FORMAT += [f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (2, 3)]
_ATTENTION = "scaled_dot_product_attention"
_READS_INDICES = ("index_select", "index_fill", "index_add", "index_copy", "gather", "scatter")
_READS_INDICES += ("scatter_add", "scatter_reduce", "index")


def _compare_training(case):
    """On models of their own, since a step changes the weights."""
    program, route = case.program, getattr(routes, case.route)
    try:
        expected = checks.trained(checks.runnable(route(program, False).model), program.inputs())
    except Exception:
        return
    model, examples = route(program, False)
    if route is routes.made:
        # Only these tell that such a graph trains.
        examples = routes.examples(program)
    # A folded batch norm is other parameters, and is meant for inference.
    rules = [name for name in case.options["rules"] if name != "fusion"]
    result = optimize(model, examples, rules=rules, fold_constants=case.options["fold_constants"])
    found = checks.trained(checks.runnable(result.model), program.inputs())
    is_smooth = all(y.isfinite().all() and y.dtype != torch.float16 for y in expected[0])
    for new, old in zip(found[0], expected[0], strict=True) if is_smooth else ():
        checks.assert_same_value(new, old, ROUNDED)
    is_linear = all(v.op in _LINEAR for v in program.values.values() if isinstance(v, Step))
    for new, old in zip(found[1], expected[1], strict=True) if is_smooth and is_linear else ():
        checks.assert_same_value(new, old, ROUNDED)


_LINEAR = {"permute", "transpose", "t", "movedim", "swapaxes", "view", "reshape", "contiguous"}
_LINEAR |= {"clone", "add", "sub", "mul", "neg", "cat", "mm", "matmul", "linear", "sum", "mean"}
"""After a step, other ops might magnify the rounding in the weights."""


def _compare_unflattened(case, model, optimized):
    program = case.program
    if _has_state(program):
        # The runs so far have changed it.
        model, examples = getattr(routes, case.route)(program, case.is_dynamic)
        optimized = optimize(model, examples, **case.options).model
    try:
        expected = checks.Run(torch.export.unflatten(model), program.inputs())
    except Exception:
        return
    found = checks.Run(torch.export.unflatten(optimized), program.inputs())
    for new, old, output in zip(found.outputs, expected.outputs, program.outputs, strict=True):
        checks.assert_same_value(new, old, program.closeness[output.index])


def _run_reordered(call, inputs, result):
    orders = result.input_orders
    inputs = [x.permute(orders[i]).contiguous() if i in orders else x for i, x in enumerate(inputs)]
    run = checks.Run(call, inputs)
    for i, order in result.output_orders.items():
        assert run.outputs[i].is_contiguous(), "a freed output is not contiguous"
        run.outputs[i] = run.outputs[i].permute([order.index(a) for a in range(len(order))])
    return run


def _reloaded(model, optimized):
    if isinstance(model, routes.Plain):
        return None  # Torch cannot pickle an exported module.
    try:
        checks.reloaded(model)
    except Exception:
        return None
    return checks.runnable(checks.reloaded(optimized))


_CUTS = ("slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind")
_CUTS += ("tensor_split", "roll", "index_select")


def _check_second_run(case, first, examples):
    second = optimize(first.model, examples, **case.options)
    # Neither held nodes nor the copies that bring strides back have a place in the cost.
    is_held = any(result._parts[0].lowered.held for result in (first, second))
    if is_held or "empty_strided" in checks.graph_module(first.model).code:
        return
    if second.report.before.cost > first.report.before.cost * (1 + 1e-9):
        raise Unsettled("the result costs more")
    # The assertions that Python code is given tell a second run more about sizes.
    is_complete = first.report.optimal and first.report.stop_reason == "saturated"
    # Cuts merge in a pass before the others, so each pass may leave the other something new.
    has_cuts = case.program.has(*_CUTS)
    if is_complete and case.route != "python" and not has_cuts:
        is_cheaper = second.report.after.cost < second.report.before.cost
        what = "found a cheaper graph" if is_cheaper else "changed the graph"
        # A fused op makes a core graph one in which a copy and a view may be spelled `reshape`.
        may_respell = not is_cheaper and "rms_norm" in checks.graph_module(first.model).code
        is_changed = any(part.is_changed for part in second._parts)
        if is_changed and not may_respell:
            raise Unsettled(f"a second run {what}")
