"""A program, a route and options; and the whole trial of one such case."""

import functools
from dataclasses import dataclass

from hypothesis import strategies as st

from fuzzing import checks, routes
from fuzzing.generator import Generator
from fuzzing.programs import DYNAMIC, Program
from fuzzing.recipes import RECIPES
from rewrite_engine import Limits, ModelError, optimize

RULE_SETS = [["layout"], ["layout", "matmul"], ["layout", "matmul", "fusion"], ["fusion"]]


class Untraceable(Exception):
    """Torch itself cannot take the program by this route."""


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
    if route is not routes.traced and g.one_in(12):
        options |= {"free_inputs": [0] * below(2), "free_outputs": [0] * below(2)}
    saves = g.one_in(50 if route is routes.by_hand else 4)
    return Case(g.run(), route.__name__, is_dynamic, options, saves, g.one_in(4))


@st.composite
def cases(draw, route):
    return new_case(lambda count: draw(_integers(count)) if count > 1 else 0, route)


@functools.cache
def _integers(count):
    return st.integers(0, count - 1)


def try_case(case):
    """Raises if the optimizer is at fault. Returns whether it changed the graph."""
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
    _compare(case, model, original, result, before)
    if examples is None:
        checks.assert_true_metadata(result.model)
    is_changed = result._outcome.rewritten.is_changed
    is_freed = result.input_orders or result.output_orders
    if case.repeats and is_changed and not is_freed:
        _check_second_run(case, result, examples)
    return is_changed


def _compare(case, model, original, result, before):
    program = case.program
    closeness = [program.closeness[output.index] for output in program.outputs]
    optimized = checks.runnable(result.model)
    loaded = _reloaded(model, result.model) if case.saves else None
    is_contiguous = None
    for inputs in _input_sets(case, model):
        try:
            found = _run_reordered(optimized, inputs, result)
        except Exception as error:
            found = error
        assert before is None or checks.snapshot(model) == before, "the caller's model changed"
        try:
            expected = checks.Run(original, inputs)
        except Exception as error:
            if before is None:
                return
            raise Untraceable from error
        if isinstance(found, Exception):
            if before is None and "was optimized for" in str(found):
                return
            raise found
        if result.input_orders or result.output_orders:
            for new, old, how in zip(found.outputs, expected.outputs, closeness, strict=True):
                checks.assert_same_value(new, old, how)
        else:
            # On other inputs than the example, an output may be contiguous by chance.
            is_contiguous = is_contiguous or [y.is_contiguous() for y in expected.outputs]
            checks.assert_same_run(found, expected, closeness, is_contiguous)
        if loaded is not None and before is not None:
            again = _run_reordered(loaded, inputs, result)
            for new, old, how in zip(again.outputs, expected.outputs, closeness, strict=True):
                checks.assert_same_value(new, old, how)
        before = None


def _input_sets(case, model):
    """The example; then other sizes and other strides, where the model is made for those."""
    program = case.program
    yield program.inputs()
    # Which element gets which random draw depends on strides.
    if case.route == "python" and "rand_like" not in repr(program):
        flipped = [x.permute(*range(x.dim())[::-1]) if x.dim() else x for x in program.inputs()]
        yield [x.contiguous().permute(*range(x.dim())[::-1]) if x.dim() else x for x in flipped]
    for size in (DYNAMIC + 4, 2) if case.is_dynamic else ():
        inputs = program.inputs(size)
        if case.route == "made":
            known = [n.meta["val"] for n in model.graph.find_nodes(op="placeholder")]
            if not checks.shape_env(model).evaluate_guards_for_args(known, inputs):
                continue
        yield inputs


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
        again = checks.reloaded(model)
    except Exception:
        return None
    # Loading a GraphModule traces it, which runs an in-place op on a buffer and then drops it.
    before, after = checks.contents(model), checks.contents(again)
    if any(before[name] != after[name] for name in before.keys() & after.keys()):
        return None
    return checks.runnable(checks.reloaded(optimized))


def _check_second_run(case, first, examples):
    second = optimize(first.model, examples, **case.options)
    # Copies that bring back the strides that a pinned op saw have no place in the cost.
    if "empty_strided" in checks.graph_module(first.model).code:
        return
    assert second.report.before.cost <= first.report.before.cost * (1 + 1e-9), (
        "the result costs more"
    )
    # The assertions that Python code is given tell a second run more about sizes.
    is_complete = first.report.optimal and first.report.stop_reason == "saturated"
    if is_complete and case.route != "python":
        is_cheaper = second.report.after.cost < second.report.before.cost
        what = "found a cheaper graph" if is_cheaper else "changed the graph"
        assert not second._outcome.rewritten.is_changed, f"a second run {what}"
