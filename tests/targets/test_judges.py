"""A target's judge decides whether a rewrite stands."""

import pytest
import torch
from graphs import captured
from optimizing import Function, calls, export
from rule_helpers import write

from rewrite_engine import RuleError, optimize, register


def function(x):
    return x.permute(1, 2, 0).relu().permute(2, 0, 1)


def permutes(program):
    return calls(program).count("permute")


def refusing(count):
    def judge(program):
        if permutes(program) in count:
            raise ValueError("no such kernel")
        return {"ops": 1}

    return judge


@pytest.fixture
def judged_by(own_registry, tmp_path):
    def target(judge):
        register(name="my_judge")(judge)
        return write(tmp_path, 'target "mine" (judge="my_judge")')

    return target


@pytest.mark.parametrize(
    ("judge", "is_kept", "words"),
    [
        (lambda p: {"permutes": permutes(p)}, True, "permutes 2 -> 0"),
        (lambda p: {"permutes": permutes(p), "stalls": 5 - permutes(p)}, False, "stalls 3 -> 5"),
        (refusing([0]), False, "only as it was: no such kernel"),
        (refusing([2]), True, "only as it is rewritten"),
        (refusing([0, 2]), True, "neither model"),
    ],
)
def test_verdicts(judge, is_kept, words, judged_by):
    x = torch.randn(2, 3, 4)
    result = optimize(Function(lambda _, x: function(x)), x, target=judged_by(judge), verify=True)
    assert permutes(result.model) == result.report.after.permutes == (0 if is_kept else 2)
    assert result.report.before.permutes == 2
    assert result.report.to_dict()["target"]["verdicts"][0]["is_kept"] == is_kept
    assert words in str(result.report)


def test_an_undone_rewrite_frees_no_layout(judged_by):
    program = export(Function(lambda _, x: x.permute(1, 2, 0).relu()), torch.randn(2, 3, 4))
    result = optimize(program, target=judged_by(refusing([0])), free_inputs=[0], free_outputs=[0])
    assert result.input_orders == result.output_orders == {0: (0, 1, 2)}


def test_a_pass_that_is_undone_has_modified_nothing(judged_by):
    from executorch.exir import to_edge

    from rewrite_engine.frontends.executorch import RewritePass

    edge = to_edge(export(Function(lambda _, x: function(x)), torch.randn(2, 3, 4)))
    assert not RewritePass(target=judged_by(refusing([0])))(edge.exported_program()).modified


def test_a_graph_module_is_left_to_the_costs(judged_by):
    result = optimize(captured(function, torch.randn(2, 3, 4)), target=judged_by(refusing([0])))
    assert result.report.after.permutes == 0
    assert "takes only exported programs" in str(result.report)


def test_an_unknown_judge_is_refused(tmp_path):
    with pytest.raises(RuleError, match="no function `nobody` is registered"):
        optimize(
            torch.nn.ReLU(), torch.ones(1), target=write(tmp_path, 'target "t" (judge="nobody")')
        )
