"""`walk_back` on plain FX graphs."""

import operator
import random
import sys
from unittest.mock import MagicMock

import pytest
import torch
from torch import fx

from rewrite_engine.errors import RuleError
from rewrite_engine.frontends.pytorch.chains import walk_back
from rewrite_engine.language.steps import OpStep

aten = torch.ops.aten
RELU, NEG, MUL = aten.relu.default, aten.neg.default, aten.mul.Tensor


def chain(*links):
    """The nodes of `x -> links[0] -> links[1] ...`; a link is an op or `(op, *more_args)`."""
    graph = fx.Graph()
    nodes = [graph.placeholder("x")]
    for link in links:
        op, *rest = link if isinstance(link, tuple) else (link,)
        nodes.append(graph.call_function(op, (nodes[-1], *rest)))
    graph.output(nodes[-1])
    return nodes


def test_entries_come_in_the_order_of_the_steps():
    x, neg, relu = chain(NEG, RELU)
    assert walk_back(relu, [OpStep(RELU), OpStep(NEG)]) == (x, [relu, neg])
    assert walk_back(relu, [OpStep(NEG), OpStep(RELU)]) is None
    assert walk_back(relu, []) == (relu, [])


def test_optional_and_repeated_steps():
    x, first, second = chain(RELU, RELU)
    steps = [OpStep(NEG, optional=True), OpStep(RELU, repeat=True), OpStep(NEG, repeat=True)]
    assert walk_back(second, steps) == (x, [None, [second, first], []])


@pytest.mark.parametrize("greedy", [{"repeat": True}, {"optional": True}])
def test_a_step_never_gives_a_node_back(greedy):
    _, relu = chain(RELU)
    assert walk_back(relu, [OpStep(RELU, **greedy), OpStep(RELU)]) is None


def test_a_single_user_is_required_by_default():
    x, neg, relu = chain(NEG, RELU)
    relu.graph.call_function(RELU, (neg,))
    assert walk_back(neg, [OpStep(NEG)]) is None
    assert walk_back(neg, [OpStep(NEG, require_single_user=False)]) == (x, [neg])


@pytest.mark.parametrize(
    ("nargs", "fits"), [(1, True), (2, True), (3, False), ((1, 1), False), ((2, 3), True)]
)
def test_nargs_is_a_minimum_or_a_range(nargs, fits):
    _, mul = chain((MUL, 2))
    assert (walk_back(mul, [OpStep(MUL, nargs=nargs)]) is not None) == fits


def test_arg_index_must_lead_to_a_node():
    x, mul = chain((MUL, 2))
    assert walk_back(mul, [OpStep(MUL, arg_index=1)]) is None
    assert walk_back(mul, [OpStep(MUL, arg_index=1), OpStep(NEG, optional=True)]) is None
    assert walk_back(mul, [OpStep(MUL, arg_index=2)]) is None
    mul.args = (2, x)
    assert walk_back(mul, [OpStep(MUL, arg_index=1)]) == (x, [mul])


def test_keywords_must_be_declared():
    x, cast = chain(aten._to_copy.default)
    cast.kwargs = {"dtype": torch.half}
    assert walk_back(cast, [OpStep(cast.target)]) is None
    assert walk_back(cast, [OpStep(cast.target, kwargs={"dtype", "device"})]) == (x, [cast])


def test_a_predicate_stands_in_for_the_op():
    x, relu = chain(RELU)
    assert walk_back(relu, [OpStep(predicate=lambda node: node is relu)]) == (x, [relu])
    assert walk_back(relu, [OpStep(predicate=lambda node: False)]) is None
    assert walk_back(relu, [OpStep()]) is None


@pytest.mark.parametrize(
    ("target", "op", "matches"),
    [
        (aten.permute_copy.default, aten.permute.default, True),
        (aten.permute_copy.default, aten.permute_copy.default, True),
        (aten.select_copy.int, aten.select.int, True),
        (aten.squeeze_copy.dims, aten.squeeze.dim, False),
        (aten.permute_copy.default, "permute", True),
        (aten.index_copy.default, "index", False),
        (MUL, "aten::mul", True),
        (MUL, "mul.Tensor", True),
        (MUL, "mul.Scalar", False),
        (operator.mul, "mul", True),
        (torch.ops.prims.neg.default, "prims::neg", True),
        (torch.ops.prims.neg.default, "neg", False),
    ],
)
def test_spellings_of_an_op(target, op, matches):
    _, node = chain(target)
    assert (walk_back(node, [OpStep(op)]) is not None) == matches


def test_a_name_matches_a_method_call():
    x, relu, _ = fx.symbolic_trace(lambda x: x.relu()).graph.nodes
    assert walk_back(relu, [OpStep("relu")]) == (x, [relu])


def test_debug_says_why_a_step_failed(capsys):
    *_, relu = chain(NEG, RELU)
    steps = [OpStep(RELU), OpStep(MUL)]
    walk_back(relu, steps)
    assert capsys.readouterr().out == ""
    walk_back(relu, steps, debug=True)
    assert capsys.readouterr().out.splitlines() == [
        "walk_back: step 0: took relu_default",
        "walk_back: step 1: neg_default is aten.neg.default, expected aten.mul.Tensor",
    ]


def test_steps_are_values():
    assert {OpStep(RELU, kwargs={"a"})} == {OpStep(RELU, kwargs=["a"])}


@pytest.mark.parametrize(
    ("field", "value"),
    [("nargs", (1, 2, 3)), ("kwargs", "dtype"), ("arg_index", "0"), ("predicate", 1)],
)
def test_a_malformed_step_is_refused(field, value):
    with pytest.raises(RuleError, match=field):
        OpStep(RELU, **{field: value})


def test_agrees_with_executorch_on_random_chains(monkeypatch):
    # Wheels built without MLX lack its generated schema, which `walk_back` does not use.
    for part in ("", ".mlx_graph_schema", ".mlx_graph_serialize"):
        name = f"executorch.backends.mlx.serialization{part}"
        monkeypatch.setitem(sys.modules, name, MagicMock())
    theirs = pytest.importorskip("executorch.backends.mlx.pattern_utils")
    edge = pytest.importorskip("executorch.exir.dialects._ops").ops.edge.aten
    spellings = {
        RELU: [RELU, edge.relu.default],
        MUL: [MUL, edge.mul.Tensor],
        aten.view.default: [aten.view.default, aten.view_copy.default, edge.view_copy.default],
    }
    ops = list(spellings)
    rng = random.Random(0)

    def random_node(graph, nodes):
        args = [nodes[-1], *rng.choices([2, nodes[-1], rng.choice(nodes)], k=rng.randrange(3))]
        kwargs = {"dtype": torch.half} if rng.random() < 0.15 else {}
        return graph.call_function(rng.choice(spellings[rng.choice(ops)]), tuple(args), kwargs)

    def random_fields():
        return {
            "op": rng.choice([*ops, None]),
            "predicate": rng.choice([None, lambda node: len(node.args) != 2]),
            "optional": rng.random() < 0.4,
            "repeat": rng.random() < 0.3,
            "require_single_user": rng.random() < 0.6,
            "nargs": rng.choice([0, 1, 1, 2, (1, 2), (2, 3)]),
            "kwargs": rng.choice([set(), {"dtype"}]),
            "arg_index": rng.choice([0, 0, 0, 1, 2]),
        }

    moved = failed = 0
    for _ in range(4000):
        graph = fx.Graph()
        nodes = [graph.placeholder("x")]
        for _ in range(5):
            nodes.append(random_node(graph, nodes))
        graph.output(nodes[-1])
        steps = [random_fields() for _ in range(rng.randint(1, 3))]
        expected = theirs.walk_back(nodes[-1], [theirs.OpStep(**fields) for fields in steps])
        assert walk_back(nodes[-1], [OpStep(**fields) for fields in steps]) == expected
        failed += expected is None
        moved += expected is not None and expected[0] is not nodes[-1]
    assert min(moved, failed) > 200
