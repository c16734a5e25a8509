"""The checker on ONNX models. The differential tests give it many more that are right."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx_models import nodes, parsed
from rule_helpers import write
from typer.testing import CliRunner

from rewrite_engine import VerificationError, certify, optimize
from rewrite_engine.cli.commands import app

STEPS = """t = Transpose<perm=[0,2,1]>(x) u = Sub(t, w) v = Softmax<axis=1>(u)
    y = Transpose<perm=[0,2,1]>(v)"""
ENDS = "(float[n,4,4] x, bool c) => (float[n,4,4] z)"
BRANCH = f"a() => (float[n,4,4] y) {{ {STEPS} }}"
FUNCTION = f'<domain: "own", opset_import: ["": 17]> f (x, w) => (y) {{ {STEPS} }}'
PLACES = {
    "graph": (f"{STEPS} z = Neg(y)", ""),
    "branch": (
        f"z = If<then_branch={BRANCH}, else_branch=b() => (float[n,4,4] e) {{ e = Neg(x) }}>(c)",
        "",
    ),
    "function": ("z = own.f(x, w)", FUNCTION),
}


def model_with(place="graph"):
    text, functions = PLACES[place]
    return parsed(f"{ENDS} {{ {text} }}", functions=functions, w=(4, 4))


def only(model, op):
    (found,) = [n for g in (model.graph, *model.functions) for n in nodes(g) if n.op_type == op]
    return found


@pytest.mark.parametrize("place", PLACES)
def test_a_wrong_axis_is_caught_wherever_it_is(place):
    result = optimize(model := model_with(place), certify=True)
    assert result.report.certified and result.report.after.permutes < 2
    softmax = only(result.model, "Softmax")
    softmax.attribute[0].i = 1
    with pytest.raises(VerificationError, match=f"node `{softmax.output[0]}`"):
        certify(model, result)


def test_a_folded_weight_is_compared():
    result = optimize(model := model_with())
    result.model.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data
    with pytest.raises(VerificationError, match="w_rearranged"):
        certify(model, result)


def test_a_large_weight_that_changes_is_caught():
    model = parsed("(float[2,99] x) => (float[2,99] y) { y = Add(x, w) }", w=(99,))
    result = optimize(model, certify=True)
    assert result.report.certified
    result.model.graph.initializer[0].raw_data = np.zeros(99, np.float32).tobytes()
    with pytest.raises(VerificationError, match="node `y`"):
        certify(model, result)


def test_two_draws_are_not_one():
    text = "a = RandomNormalLike(x) b = RandomNormalLike(x) d = Sub(a, b) z = Identity(d)"
    result = optimize(model := parsed(f"{ENDS} {{ {text} }}"), certify=True)
    assert result.report.certified
    only(result.model, "Sub").input[1] = "a"
    with pytest.raises(VerificationError):
        certify(model, result)


def test_freed_layouts_of_an_onnx_ir_model():
    model = ir.from_proto(parsed(f"{ENDS} {{ z = Transpose<perm=[0,2,1]>(x) }}"))
    result = optimize(model, free_inputs=[0])
    assert result.input_orders == {0: (0, 2, 1)} and certify(model, result).certified
    result.input_orders[0] = 0, 1, 2
    with pytest.raises(VerificationError):
        certify(model, result)


def test_a_users_rule_is_trusted_but_an_edit_beside_it_is_not(tmp_path):
    mine = write(tmp_path, "replace mine: Softmax(x, a) => LogSoftmax(x, a)")
    result = optimize(model := model_with(), rules=["layout", mine], certify=True)
    assert not result.report.certified and "mine" in result.report.trusted[0].rules
    assert certify(model, result).trusted == result.report.trusted
    only(result.model, "LogSoftmax").attribute[0].i = 0
    with pytest.raises(VerificationError, match="changed after `optimize`"):
        certify(model, result)


def test_the_command_line_certifies_a_model_with_external_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model_with(), "in.onnx", save_as_external_data=True, size_threshold=0)
    done = CliRunner().invoke(app, ["optimize", "in.onnx", "-o", "out.onnx", "--certify", "--json"])
    assert json.loads(done.stdout)["certified"] is True


def test_a_rank_that_only_a_transpose_told():
    text = "g = com.microsoft.Gelu(x) t = Transpose<perm=[0,2,1]>(g) r = Relu(t)"
    model = parsed(f"{ENDS} {{ {text} z = Transpose<perm=[0,2,1]>(r) }}")
    report = optimize(model, certify=True).report
    assert report.certified and report.after.permutes == 0


def test_a_view_that_guards_against_a_size_of_0():
    model = parsed(
        "(float[1,n,1,s] x) => (float[n,1,s,1] y) { y = Transpose<perm=[1,0,3,2]>(x) }", 13
    )
    result = optimize(model, cost=lambda term: {"view": 0}.get(term.name), certify=True)
    assert result.report.certified
    where = next(node for node in result.model.graph.node if node.op_type == "Where")
    where.input[1:] = where.input[:0:-1]
    with pytest.raises(VerificationError):
        certify(model, result)


def test_a_product_of_symmetric_products_is_trusted_for_that_reason():
    text = """t = Transpose<perm=[0,1,3,2]>(x) p = MatMul(t, x) a = Tanh(p)
        b = Transpose<perm=[0,1,3,2]>(a) q = MatMul(b, a) r = Transpose<perm=[1,0,3,2]>(q)
        s = Neg(r) y = Transpose<perm=[1,0,3,2]>(s)"""
    model = parsed(f"(float[2,5,1,2] x) => (float[2,5,2,2] y) {{ {text} }}")
    report = optimize(model, rules=["layout", "matmul"], certify=True).report
    assert report.trusted and all("with itself" in step.reason for step in report.trusted)


def test_an_unknown_size_that_is_broadcast_against_a_number():
    text = "t = Transpose<perm=[1,0]>(x) u = Sub(w, t) y = Transpose<perm=[1,0]>(u)"
    model = parsed(f"(float[n,3] x) => (float[2,3] y) {{ {text} }}", w=(3, 2))
    report = optimize(model, certify=True).report
    assert report.certified and report.after.permutes == 0


def test_an_unknown_size_that_a_product_fixes():
    text = "t = Transpose<perm=[1,2,0]>(x) y = MatMul(t, w)"
    model = parsed(f"(float[n,m,4] x) => (float[m,4,5] y) {{ {text} }}", w=(3, 5))
    report = optimize(model, rules=["layout", "matmul"], certify=True).report
    assert report.certified and report.after.permutes == 0


@pytest.mark.parametrize("always_runs", [True, False])
def test_only_a_product_that_always_runs_fixes_a_size(always_runs):
    branches = """then_branch=a() => (float[2,3] q) { q = MatMul(w, x) },
        else_branch=b() => (float[2,3] e) { e = Neg(v) }"""
    product = "p = MatMul(w, x)" if always_runs else f"p = If<{branches}>(c)"
    ends = "(float[n,3] x, bool c) => (float[2,3] p, float[3,n] y)"
    model = parsed(f"{ends} {{ {product} y = Transpose(x) }}", w=(2, 1), v=(2, 3))
    result = optimize(model)
    # That is right only where n is 1.
    result.model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([3, -1]), "shape"))
    only(result.model, "Transpose").CopyFrom(onnx.parser.parse_node("y = Reshape(x, shape)"))
    if always_runs:
        assert certify(model, result).certified
    else:
        with pytest.raises(VerificationError, match="node `y`"):
            certify(model, result)
