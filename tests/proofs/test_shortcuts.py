"""A proof calls some functions by a shortcut, which must leave out none of their answers."""

import itertools

import pytest

pytest.importorskip("z3")

from rewrite_engine.frontends.pytorch.prove.shortcuts import SHORTCUTS
from rewrite_engine.ir.terms import Type, Value
from rewrite_engine.layouts.spelling import view
from rewrite_engine.proofs import solver
from rewrite_engine.proofs.broadcasts import common_size
from rewrite_engine.proofs.facts import Facts
from rewrite_engine.proofs.helpers import adapted
from rewrite_engine.proofs.integers import polynomial, unknown_integer
from rewrite_engine.proofs.paths import Impossible, all_paths
from rewrite_engine.proofs.polynomials import minus
from rewrite_engine.proofs.shortcuts import CASE
from rewrite_engine.rules.core.extents import broadcasts_to, first_long, same_sizes


@pytest.fixture(autouse=True)
def without_caches():
    """As in a proof. An unknown that got into one would meet later tests."""
    with adapted({}):
        yield


def is_reached(run, sizes, answer):
    """Whether `run`, on unknowns, has a path for these sizes that gives this answer."""
    for path in all_paths():
        before = CASE.set(facts := Facts(path, is_rough=True))
        try:
            unknowns = [unknown_integer(facts, 0) for _ in sizes]
            pairs = zip([*unknowns, run(facts, *unknowns)], [*sizes, answer], strict=True)
            facts.catch_up()
        except Impossible:
            continue
        finally:
            CASE.reset(before)
        gaps = [minus(polynomial(a), polynomial(b)) for a, b in pairs]
        claims = [solver.Statement(solver.ZERO, (gap,)) for gap in gaps]
        if solver.ask([*facts.everything(), *claims]) is solver.Answer.SOME:
            return True
    return False


@pytest.mark.parametrize("sizes", itertools.product(range(2), repeat=4))
def test_shapes_in_one_question(sizes):
    def run(_, *own):
        return SHORTCUTS[same_sizes](own[:2], own[2:])

    answer = same_sizes(sizes[:2], sizes[2:])
    assert is_reached(run, sizes, answer) and not is_reached(run, sizes, not answer)


@pytest.mark.parametrize("sizes", itertools.product(range(2), repeat=3))
def test_a_view_is_left_out_just_where_it_would_be(sizes):
    def is_idle(function, a, b, c):
        x = Value(Type((a, b)))
        made = function(x, (c, a))
        assert type(made.shape) is tuple
        return made is x

    answer = is_idle(view, *sizes)
    for wanted in (False, True):
        found = is_reached(lambda _, *own: is_idle(SHORTCUTS[view], *own), sizes, wanted)
        assert found == (wanted == answer)


@pytest.mark.parametrize("sizes", itertools.product(range(3), repeat=2))
def test_a_rough_answer_may_be_the_true_one(sizes):
    assert is_reached(lambda _, *own: SHORTCUTS[first_long](own), sizes, first_long(sizes))


@pytest.mark.parametrize("is_asked", [False, True])
@pytest.mark.parametrize("sizes", itertools.product(range(3), repeat=3))
def test_open_broadcasts_are_all_that_there_are(sizes, is_asked):
    def run(facts, *own):
        facts.is_assuming = True
        whole = common_size((), own)
        facts.is_assuming = False
        assert all(SHORTCUTS[broadcasts_to](size, whole) for size in own)
        return first_long(own) if is_asked else whole

    whole = first_long(sizes)
    assert is_reached(run, sizes, whole) == all(broadcasts_to(size, whole) for size in sizes)
