"""Index maps and their spellings, against what numpy does to the elements."""

import itertools
import math

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rewrite_engine.ir.sizes import Size, Symbol
from rewrite_engine.ir.terms import DType, Type
from rewrite_engine.layouts.index_maps import IDENTITY, IndexMap, index_map, inverted, then
from rewrite_engine.layouts.spelling import spellings

FACTORS = [2, 2, 2, 3, 3, 1, 1]
ELEMENTS = np.arange(math.prod(FACTORS))
examples = settings(max_examples=400, deadline=None, derandomize=True)


@st.composite
def shapes(draw):
    factors = draw(st.permutations(FACTORS))
    cuts = [0, *sorted(draw(st.sets(st.integers(1, len(factors) - 1), max_size=4))), len(factors)]
    return tuple([math.prod(factors[a:b]) for a, b in itertools.pairwise(cuts)])


@st.composite
def permutes(draw):
    shape = draw(shapes())
    return shape, tuple(draw(st.permutations(range(len(shape)))))


def moved(elements, shape, p):
    return elements.reshape(shape or -1).transpose(p or 0).ravel()


@examples
@given(permutes(), permutes())
def test_maps_are_equal_exactly_if_they_move_the_elements_alike(a, b):
    assert (moved(ELEMENTS, *index_map(*a)) == moved(ELEMENTS, *a)).all()
    is_alike = (moved(ELEMENTS, *a) == moved(ELEMENTS, *b)).all()
    assert (index_map(*a) == index_map(*b)) == is_alike


@examples
@given(permutes(), permutes())
def test_maps_compose_and_invert(a, b):
    m, n = index_map(*a), index_map(*b)
    assert then(m, inverted(m)) == then(inverted(m), m) == IDENTITY
    if (both := then(m, n)) is not None:
        assert both == index_map(*both)
        assert (moved(ELEMENTS, *both) == moved(moved(ELEMENTS, *a), *b)).all()


@examples
@given(permutes(), st.data())
def test_two_permutes_with_no_view_between_always_compose(a, data):
    shape, p = a
    q = tuple(data.draw(st.permutations(range(len(p)))))
    second = index_map(tuple([shape[axis] for axis in p]), q)
    assert then(index_map(*a), second) == index_map(shape, tuple([p[axis] for axis in q]))


@examples
@given(shapes(), permutes(), shapes())
def test_every_spelling_does_what_its_map_says(source, permute, target):
    found = list(spellings(Type(source, DType("int64", 8)), index_map(*permute), target))
    assert found
    for steps in found:
        array = ELEMENTS.reshape(source)
        for op, (operand,), type in steps:
            assert operand.shape == array.shape
            sizes = op.params.get("size")
            array = array.transpose(op.params["dims"]) if sizes is None else array.reshape(sizes)
            assert type.shape == array.shape
        assert np.array_equal(array, moved(ELEMENTS, *permute).reshape(target))


def test_a_chain_is_not_always_one_map():
    transpose = index_map((2, 3), (1, 0))
    assert then(transpose, transpose) is None


def test_a_symbolic_size_is_never_split():
    n, m = (Size(1, (Symbol(name, 4),)) for name in "nm")
    assert index_map((n, m, 2), (2, 0, 1)) == IndexMap((n * m, 2), (1, 0))
    assert then(index_map((n, m), (1, 0)), index_map((n, m), (1, 0))) is None


def test_a_pixel_shuffle_is_an_index_map():
    x = torch.arange(8 * 3 * 5).reshape(1, 8, 3, 5)
    m = index_map((2, 2, 2, 3, 5), (0, 3, 1, 4, 2))
    assert np.array_equal(moved(x.numpy(), *m), torch.pixel_shuffle(x, 2).flatten())
