"""A target as a user writes one: its lines, its report, and what is refused."""

import json
import math

import pytest
import torch
from graphs import captured, nchw, nhwc
from typer.testing import CliRunner

from rewrite_engine import OptionError, RuleError, explain, optimize
from rewrite_engine.cli.commands import app
from rewrite_engine.layouts.detours import Detours
from rewrite_engine.rules import TARGETS

X = torch.randn(1, 3, 4, 5)


@pytest.fixture
def target(tmp_path):
    def write(text):
        (path := tmp_path / "npu.rules").write_text(text)
        return path

    return write


def permutes(model):
    nodes = [node for node in model.graph.nodes if "permute" in str(node.target)]
    return [tuple(node.meta["val"].shape) for node in nodes]


def test_the_report_counts_partitions_and_says_why_an_op_falls_off(target):
    npu = target("""
        target "An NPU" (unit="cycles", slowdown=10, boundary=1000)
        family on_device = relu | sin | add
        refuse "its table holds 8 bits" sin(x)  if is_float(x)
        cost (relu | sin | cos | add)(...) = 5
    """)
    graph = captured(lambda x: x.relu().sin().relu().cos() + x, X)
    report = optimize(graph, target=npu).report
    after = report.target.after
    assert (report.target.name, report.target.unit) == ("npu", "cycles")
    assert (after.cost, after.partitions) == (3 * 5 + 2 * 1050, 3)
    assert after.peak_memory == 3 * X.nbytes
    assert "1 x sin off the device: its table holds 8 bits" in str(report)
    assert json.loads(report.to_json())["target"]["after"]["off_device"] == [
        {"op": "sin", "reason": "its table holds 8 bits", "count": 1},
        {"op": "cos", "reason": "the device has no such op", "count": 1},
    ]


def test_a_reason_stays_text_in_the_page(target):
    npu = target('refuse "<script>alert(1)</script>" sin(_)')
    page = optimize(captured(torch.sin, X), target=npu).to_html()
    assert "&lt;script&gt;alert(1)" in page and "<script>" not in page


def test_an_op_moves_to_the_form_that_the_device_takes(target):
    npu = target("""
        target "An NPU" (slowdown=100)
        refuse "it scans the last axis only" cumsum(x, d)  if d != rank(x) - 1
    """)
    graph = captured(lambda x: nhwc(x.cumsum(1)[..., :2]), X)
    report = optimize(graph, X, target=npu, verify=True).report
    assert (report.target.before.ops_off_device, report.target.after.ops_off_device) == (1, 0)


def test_one_dear_permute_becomes_cheap_ones(target):
    lines = "cost permute(x, _) = 100 * bytes(x)  if rank(x) > 3\n"
    graph = captured(lambda x: x.permute(1, 3, 0, 2).relu(), x := torch.randn(2, 3, 4, 5))
    assert len(permutes(optimize(graph, target=target(lines)).model)) == 1
    npu = target(f'{lines} target "An NPU" (permutes=2)')
    shapes = permutes(optimize(graph, x, target=npu, verify=True).model)
    assert len(shapes) == 2 and max(map(len, shapes)) <= 3


@pytest.mark.parametrize("rank", [3, 4, 5])
def test_a_permute_of_the_model_comes_down_to_the_targets_rank(target, rank):
    def scramble(x):
        return x.view(2, 3, 4, 5, 6, 7).permute(5, 3, 1, 4, 2, 0).reshape(35, -1)

    npu = target(f'target "An NPU" (rank={rank}, permutes=4)')
    x = torch.randn(24, 210)
    result = optimize(captured(scramble, x), x, target=npu, verify=True)
    assert result.report.before.cost == math.inf and not result.report.forbidden
    assert max(map(len, permutes(result.model))) <= rank


@pytest.mark.parametrize("last", ["", "or p == [2, 0, 1, 4, 3]"], ids=["forbidden", "allowed"])
def test_the_long_search_for_permutes_is_kept_for_a_graph_that_needs_it(target, last, monkeypatch):
    def function(x):
        return x.permute(4, 2, 0, 3, 1).relu().permute(2, 0, 1, 4, 3)

    searched = []
    monkeypatch.setattr(Detours, "_allowed", lambda _, m: searched.append(m))
    line = f"forbid permute(_, p)  if not (p == [4, 2, 0, 3, 1] {last})"
    npu = target(f'target "An NPU" (permutes=2)\n{line}')
    optimize(captured(function, torch.randn(2, 3, 5, 7, 11)), target=npu)
    assert bool(searched) == (not last)


def test_a_file_may_build_on_a_shipped_target_and_explain_knows_its_rules(target):
    npu = target('include "coreml"\nrule even: cos(neg(x)) => cos(x)')
    graph = captured(lambda x: (-x).cos(), X)
    assert explain(graph, rule="even", target=npu).outcome == "kept"


def test_an_include_may_ask_for_a_namespace(target, tmp_path):
    (tmp_path / "stay.rules").write_text("fixed relu")
    graph = captured(lambda x: nchw(nhwc(x).relu()), X)
    for condition, left in (('"tosa::"', 0), ('not "tosa::"', 2)):
        npu = target(f'include "stay.rules" if {condition}')
        assert optimize(graph, target=npu).report.after.permutes == left


def test_target_and_refuse_are_still_names(target):
    npu = target("rule target: add(neg(target), refuse) => sub(refuse, target)")
    report = optimize(captured(lambda x: -x + x.sin(), X), rules=[npu]).report
    assert report.rules["target"].kept and report.target is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('target "a" (rnak=5)', "no option `rnak`; did you mean `rank`"),
        ('target "a" (rank=0)', "`rank` must be an integer from 1 to 64"),
        ('target "a" (permutes=2.5)', "`permutes` must be an integer from 1 to 4"),
        ('target "a" (slowdown=inf)', "`slowdown` must be 1 or more"),
        ('target "a" (unit=cycles)', "`unit` must be a text in quotes"),
        ('target "a" (5)', "written `name=value`"),
        ('target "a" (...)', "written `name=value`"),
        ("target npu", "`target` takes a text in quotes first"),
        ("refuse sin(x)", "`refuse` takes a text in quotes first"),
        ('refuse "a" sin(cos(x))', "for one op"),
        ('include "layout" if "quantized"', 'may ask for "groups"'),
    ],
)
def test_a_bad_line_is_refused_with_its_place(target, text, message):
    with pytest.raises(RuleError, match=message) as caught:
        optimize(captured(torch.sin, X), target=target(f"\n{text}"))
    assert caught.value.location.line == 2


def test_an_unknown_name_gets_the_list():
    with pytest.raises(OptionError, match="did you mean `ethos-u85`") as caught:
        optimize(captured(torch.sin, X), target="ethosu85")
    assert all(name in str(caught.value) for name in TARGETS)


def test_the_command_lists_the_targets_and_takes_one(tmp_path):
    listing = CliRunner().invoke(app, ["targets"]).output.splitlines()
    assert [line.split()[0] for line in listing] == list(TARGETS)
    assert all(len(line.split()) > 2 for line in listing)
    torch.export.save(torch.export.export(torch.nn.ReLU(), (X,)), model := tmp_path / "m.pt2")
    arguments = ["optimize", str(model), "-o", str(model), "--target", "coreml"]
    assert "on coreml, by" in CliRunner().invoke(app, arguments).output
