"""Random programs against their optimized forms. FUZZ_EXAMPLES and FUZZ_SEED make a long run."""

import contextlib
import os
import random
import re

import pytest
from fuzzing import hazards, recipes, routes
from fuzzing.cases import Unsettled, Untraceable, cases, new_case, try_case
from fuzzing.generator import Generator
from fuzzing.programs import Step
from hypothesis import HealthCheck, given, reject, seed, settings

from rewrite_engine import RewriteError
from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.frontends.pytorch.check.calls import TorchCalls
from rewrite_engine.frontends.pytorch.emit import (
    folding,
    gradients,
    modules,
    objections,
    outputs,
    views,
)
from rewrite_engine.frontends.pytorch.emit.calls import CallEmitter
from rewrite_engine.frontends.pytorch.ops import natures, spelling

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "100"))
SEED = int(os.environ.get("FUZZ_SEED", "0"))


@pytest.mark.fuzz
@pytest.mark.parametrize("route", routes.SHARES, ids=lambda route: route.__name__)
def test_no_program_is_changed_for_the_worse(route):
    if route is routes.edge:
        pytest.importorskip("executorch")
    count = max(round(EXAMPLES * routes.SHARES[route] / sum(routes.SHARES.values())), 3)
    unsettled = []

    @seed(SEED)
    @settings(
        max_examples=count,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(route))
    def trial(case):
        try:
            try_case(case)
        except Untraceable:
            reject()
        except Unsettled as error:
            unsettled.append((error, case))

    trial()
    assert len(unsettled) <= count // 500, unsettled


def test_the_generator_calls_every_op_that_has_a_description():
    def name(op):
        return spelling.RESPELLED.get(op, op)

    rules = rule_set(None)
    missing = {*map(name, TorchCalls.members("described", rules))} - {
        *TorchCalls.members("pointwise", rules)
    }
    missing |= {"einsum", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"}
    assert len(missing) > 80
    for number in range(20_000):
        steps = Generator(random.Random(number).randrange, False).run().values.values()
        missing -= {name(step.op) for step in steps if isinstance(step, Step)}
        if not missing:
            break
    assert not missing


def first_catch(recipe, extra_rules=()):
    """What the checks say of the first program that they fail."""
    for number in range(300):
        case = new_case(random.Random(number).randrange, routes.by_hand, [recipe])
        case.options["rules"] = ["layout", *extra_rules]
        try:
            with contextlib.suppress(Untraceable):
                try_case(case)
        except (AssertionError, RewriteError, RuntimeError) as error:
            return str(error)
    return "nothing was caught"


WRONG_RULES = {
    "rule a: permute(x, p) => x if permuted(shape(x), p) == shape(x)": recipes.copies,
    "rule a: permute(x, p) => view(x, permuted(shape(x), p))": recipes.arithmetic,
    "rule a: constant_pad_nd(x, n, _) => constant_pad_nd(x, n, 0)\n"
    "cost constant_pad_nd(_, _, 0) = 0": recipes.pad,
    "op cumsum | softmax | log_softmax(self: tensor, dim: fixed)": recipes.along_axis,
    "op tril | triu(self: tensor)": recipes.spread,
}


@pytest.mark.parametrize("text", WRONG_RULES)
def test_a_wrong_rule_or_description_is_caught(text, tmp_path):
    path = tmp_path / "wrong.rules"
    path.write_text(f"version 1\n{text}\n")
    assert "values differ" in first_catch(WRONG_RULES[text], [path])


@pytest.mark.parametrize(
    ("owner", "name", "wrong", "recipe", "complaint"),
    [
        (outputs._Outputs, "_needs_own_memory", lambda *_: False, recipes.copies, "shares memory"),
        (outputs._Outputs, "_with_strides", lambda *all: all[-1], recipes.copies, "contiguous"),
        (outputs._Outputs, "_shared_slots", lambda _: {}, recipes.regroup, "no longer a view"),
        (views.Views, "is_legal", lambda *_: True, hazards.flattened_copy, "view size"),
        (CallEmitter, "_as_it_was", lambda _, new, old: new, hazards.oddities, "values differ"),
        (objections, "check_aliased_inputs", lambda _: None, hazards.snapshot, "values differ"),
        (
            gradients,
            "is_writable",
            lambda *_, **how: True,
            hazards.oddities,
            "modified by an inplace",
        ),
        (folding, "_split_in_training", lambda *_: set(), hazards.tied, "values differ"),
        (natures, "written_by", lambda *_: [], hazards.write, "differ|changed"),
        (modules, "private_copies", lambda *_: {}, hazards.write, "caller's model changed"),
        (
            folding,
            "_stored_form",
            lambda t: t.flip(-1).contiguous(),
            recipes.arithmetic,
            "values differ",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_fault_in_the_frontend_is_caught(owner, name, wrong, recipe, complaint, monkeypatch):
    monkeypatch.setattr(owner, name, wrong)
    assert re.search(complaint, first_catch(recipe))
