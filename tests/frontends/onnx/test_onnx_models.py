"""What `optimize` makes of ONNX models, held to ONNX Runtime and the checker."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx_models import assert_close, feed_for, kernels, nodes, ops, optimized, parsed, session

from benchmarks.models.converted import channels_last_cnn
from rewrite_engine import ModelError, OptionError, VerificationError, optimize

FIRST, LAST = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"
OPSETS = [11, 12, 13, 17, 18, 21, 23]
SIZES = {"n": 2, "s": 5}, {"n": 1, "s": 1}, {"n": 3, "s": 2}


def around(body, result="float[?,?,?,?]", opset=17, shape="2,3,4,5", **weights):
    """`body` reads `a` and makes `b`, with their channels first."""
    text = f"(float[{shape}] x) => ({result} y) {{ a = {FIRST}(x) {body} y = {LAST}(b) }}"
    return parsed(text, opset, **weights)


def ints(*numbers):
    return np.array(numbers, np.int64)


def test_a_proto_and_an_ir_model_come_back_as_their_kind_with_a_report():
    proto = around("b = Relu(a)")
    result = optimized(proto)
    assert ops(result.model) == {"Relu": 1}
    before, after = result.report.before, result.report.after
    assert (before.permutes, before.permuted_bytes, before.nodes) == (2, 2 * 120 * 4, 3)
    assert (after.permutes, after.moved_bytes, after.nodes) == (0, 0, 1)
    assert "Relu" in result.to_html() and "Relu" in result.egraph_json()
    model = ir.from_proto(proto)
    assert ir.to_proto(optimize(model).model) == result.model
    assert [node.op_type for node in model.graph] == ["Transpose", "Relu", "Transpose"]


def test_a_second_run_changes_nothing():
    once = optimized(channels_last_cnn(32), {"batch": 1}, {"batch": 2})
    assert (once.report.before.permutes, ops(once.model)["Transpose"]) == (74, 2)
    assert optimize(once.model).model == once.model
    sides = [(left.producer, left.consumers) for left in once.report.remaining]
    assert sides == [("input", ("Conv",)), ("Conv", ("output",))]
    assert "Conv needs the channels second" in str(once.report)


def test_names_and_metadata_stay():
    model = around("[the_relu] b = Relu(a)", shape="n,3,s,5", result="float[n,3,s,5]")
    model.doc_string, model.producer_name, model.graph.doc_string = "über", "me", "a graph"
    model.graph.output[0].doc_string = "logits"
    for owner in (model, model.graph, model.graph.node[1], model.graph.output[0]):
        owner.metadata_props.add(key="k", value="v")
    new = optimized(model, *SIZES).model
    assert (new.doc_string, new.producer_name, new.graph.doc_string) == ("über", "me", "a graph")
    assert (new.ir_version, new.graph.name, new.graph.node[0].name) == (10, "main", "the_relu")
    for owner in (new, new.graph, new.graph.node[0]):
        assert [(entry.key, entry.value) for entry in owner.metadata_props] == [("k", "v")]


def test_outputs_that_become_one_value_or_an_input_keep_their_names():
    model = parsed(
        """(float[2,3] x)
        => (float[2,3] p, float[2,3] q, float[2,3] r, float[3,2] t, float[3,2] t) {
        t = Transpose(x) p = Transpose(t) u = Neg(t) q = Transpose(u) r = Neg(x) }"""
    )
    assert ops(optimized(model).model) == {"Transpose": 1, "Neg": 1, "Identity": 2}


@pytest.mark.parametrize("opset", OPSETS)
def test_axes_are_written_as_the_opset_has_them(opset):
    mean = "ReduceMean(a, two)" if opset >= 18 else "ReduceMean<axes=[2]>(a)"
    total = "ReduceSum(m, last)" if opset >= 13 else "ReduceSum<axes=[-1]>(m)"
    split = "Split<axis=1>(t, parts)" if opset >= 13 else "Split<axis=1, split=[1,4]>(t)"
    weights = {"two": ints(2), "last": ints(-1), "parts": ints(1, 4)}
    body = f"m = {mean} t = {total} u, v = {split} w = Add(u, v) b = Pad(w, pads)"
    model = around(body, opset=opset, pads=ints(0, 1, 0, 2, 0, 0, 3, 0), **weights)
    assert "Transpose" not in ops(optimized(model).model)


@pytest.mark.parametrize(("opset", "axis", "left"), [(11, 1, 2), (11, 3, 2), (13, 1, 0)])
def test_an_old_softmax_flattens_and_so_stays(opset, axis, left):
    model = around(f"b = Softmax<axis={axis}>(a)", opset=opset)
    assert ops(optimized(model).model)["Transpose"] == left


HEADS = """(float[n,s,8] x) => (float[n,s,8] y) {
    t = Transpose<perm=[1,0,2]>(x)
    size = Shape(t) steps = Gather(size, zero) batch = Gather(size, one)
    target = Concat<axis=0>(steps, batch, heads)
    h = Reshape(t, target) e = Softmax<axis=3>(h)
    back = Reshape(e, size)
    y = Transpose<perm=[1,0,2]>(back) }"""


@pytest.mark.parametrize("opset", [11, 17])
def test_a_shape_keeps_no_transposed_value_alive(opset):
    model = parsed(HEADS, opset, zero=ints(0), one=ints(1), heads=ints(2, 4))
    assert ops(optimized(model, *SIZES).model) == {"Reshape": 2, "Softmax": 1}


def test_a_size_that_is_read_as_data_is_worked_out_anew():
    model = parsed(
        f"""(float[n,s,6,3] x) => (float[?,?,?,?] y, int64[4] size, int32 half) {{
        a = {FIRST}(x) b = Slice(a, one, huge, two) size = Shape(b) y = {LAST}(b)
        rows = Gather(size, axis) halved = Div(rows, axis) half = Cast<to=6>(halved) }}""",
        one=ints(1),
        huge=ints(2**62),
        two=ints(2),
        axis=np.int64(2),
    )
    assert "Transpose" not in ops(optimized(model, *SIZES).model)


def test_a_size_that_only_run_time_knows_is_read_where_it_arises():
    model = parsed(
        """(float[6,4] x) => (float[?,2] y, int64[2] size) {
        where = NonZero(x) real = Cast<to=1>(where) t = Transpose(real) size = Shape(t)
        u = Transpose(t) v = Neg(u) y = Transpose(v) }"""
    )
    assert ops(optimized(model).model)["Transpose"] == 1


@pytest.mark.parametrize("cost", [None, lambda term: {"view": 0, "permute": 1e9}.get(term.name)])
@pytest.mark.parametrize("opset", [11, 13, 14])
def test_a_new_reshape_is_right_for_a_size_of_0(opset, cost):
    model = parsed(
        "(float[1,n,1,s] x) => (float[n,1,s,1] y) { y = Transpose<perm=[1,0,3,2]>(x) }", opset
    )
    empty = [{"n": 0, "s": 2}, {"n": 2, "s": 0}, {"n": 0, "s": 0}]
    left = ops(optimized(model, *SIZES, *empty, cost=cost).model)["Transpose"]
    assert left == (opset < 14 and cost is None)


def test_a_size_of_0_that_the_models_own_reshape_takes_is_still_taken():
    model = parsed(
        """(float[s,n,4] x) => (float[?,?] flat, float[?,?,?,?] y) {
        size = Shape(x) rows = Gather(size, zero) columns = Gather(size, one)
        wide = Mul(columns, four) target = Concat<axis=0>(rows, wide) flat = Reshape(x, target)
        t = Transpose(flat) u = Transpose(t) r = Reshape(u, halves) y = Unsqueeze(r, zero) }""",
        zero=ints(0),
        one=ints(1),
        four=ints(4),
        halves=ints(0, 2, -1),
    )
    assert "Transpose" not in ops(optimized(model, *SIZES, {"n": 0, "s": 2}).model)


def test_one_name_for_two_axes_does_not_make_an_image_square():
    model = parsed(
        """(float[side,side] x) => (int64[2] size, float[?,?] y) {
        t = Transpose(x) size = Shape(t) u = Neg(t) y = Transpose(u) }"""
    )
    size, _ = session(optimize(model).model).run(None, {"x": np.zeros((2, 3), np.float32)})
    assert size.tolist() == [3, 2]


def test_stale_shapes_of_inner_values_are_not_believed():
    model = parsed(
        """(float[n,1,4] x) => (float[?,?,?] y) <float[1,1,4] r> {
        r = Relu(x) y = Transpose<perm=[2,1,0]>(r) }"""
    )
    assert ops(optimized(model, *SIZES).model)["Transpose"] == 1


def test_an_initializer_that_is_an_input_can_still_be_overridden():
    model = parsed(
        "(float[2,3] x, float[3,2] w) => (float[2,3] y) { t = Transpose(w) y = Add(x, t) }",
        w=(3, 2),
    )
    assert ops(optimized(model).model)["Transpose"] == 1


@pytest.mark.parametrize("folds", [True, False])
def test_weights_are_folded_if_that_is_asked(folds):
    model = around("b = Mul(a, w)", w=(5, 3, 4))
    new = optimized(model, fold_constants=folds).model
    assert ops(new)["Transpose"] == (not folds)
    assert ("w" in [weight.name for weight in new.graph.initializer]) == (not folds)


def test_a_large_tied_weight_is_not_stored_twice():
    model = parsed(
        """(int64[4] ids) => (float[4,300] y) {
        e = Gather(table, ids) t = Transpose(table) y = MatMul(e, t) }""",
        table=(300, 64),
    )
    assert optimized(model).model.ByteSize() < 1.1 * model.ByteSize()


def test_a_transpose_before_a_dense_layer_goes_into_its_weight():
    text = f"""(float[n,5,3,4] x) => (float[n,7] y) {{
        t = {LAST}(x) f = Flatten(t) y = Gemm(f, w, b) }}"""
    assert "Transpose" not in ops(optimized(parsed(text, w=(60, 7), b=(7,)), *SIZES).model)


def test_scales_for_each_channel_follow_their_axis():
    body = "q = QuantizeLinear(a, scale, zero) b = DequantizeLinear(q, scale, zero)"
    scale, zero = np.float32([0.01, 0.02, 0.03, 0.04, 0.05]), np.uint8([120, 125, 130, 135, 140])
    new = optimized(around(body, scale=scale, zero=zero)).model
    assert [(node.op_type, node.attribute[0].i) for node in new.graph.node] == [
        ("QuantizeLinear", 3),
        ("DequantizeLinear", 3),
    ]


def test_quantised_ops_stay_fused(tmp_path):
    def requantised(name, value):
        return f"{name}q = QuantizeLinear({value}, s, z) {name} = DequantizeLinear({name}q, s, z)"

    steps = [
        requantised("a", "x"),
        f"t = {FIRST}(a)",
        requantised("b", "t"),
        "w = DequantizeLinear<axis=0>(wq, ws, wz) c = Conv(b, w)",
        requantised("d", "c"),
        f"u = {LAST}(d)",
        requantised("e", "u"),
        "f = Add(e, a)",
        requantised("y", "f"),
    ]
    weights = {"wq": np.arange(16, dtype=np.int8).reshape(4, 4, 1, 1), "wz": np.zeros(4, np.int8)}
    weights |= {
        "ws": np.float32([0.01, 0.02, 0.03, 0.04]),
        "s": np.float32(0.05),
        "z": np.uint8(128),
    }
    model = parsed(f"(float[1,6,5,4] x) => (float[1,6,5,4] y) {{ {' '.join(steps)} }}", **weights)
    result = optimized(model)
    assert result.report.after.permuted_bytes == result.report.before.permuted_bytes / 4
    assert {"QLinearConv", "QLinearAdd"} <= set(kernels(result.model, tmp_path))


def test_branches_are_rewritten_and_keep_what_they_read():
    model = parsed(
        """(float[n,s] x, bool c) => (float[?,?] y) {
        t = Transpose(x) u = Neg(t) outer = Transpose(u)
        y = If(c) <
            then_branch = a () => (float[?,?] p) {
                k = Transpose(outer) l = Abs(k) p = Transpose(l) },
            else_branch = b () => (float[?,?] q) { m = Transpose(w) q = Mul(outer, m) }> }""",
        w=(1, 1),
    )
    new = optimized(model, *SIZES).model
    assert "Transpose" not in ops(new)
    feed = feed_for(model, n=2, s=3) | {"c": np.array(False)}
    assert_close(session(new).run(None, feed), session(model).run(None, feed))


def test_a_value_that_grows_in_a_loop_is_not_taken_at_its_first_size():
    model = parsed(
        """(float[1,3] x) => (float[?,?] y, float[?,?] last) {
        y, last = Loop(three, , x, x) <body = b (int64 i, bool c, float[] v, float[] unused)
            => (bool go, float[] longer, float[] t) {
            go = Identity(c) t = Transpose(v) u = Neg(t) w = Transpose(u)
            longer = Concat<axis=0>(v, w)
        }> }""",
        three=np.int64(3),
    )
    assert ops(optimized(model).model)["Transpose"] == 1


def test_a_scan_is_rewritten():
    model = parsed(
        """(float[2,3] start, float[n,2,3] x) => (float[2,3] end, float[n,2,3] y) {
        end, y = Scan(start, x) <num_scan_inputs = 1, body = b (float[2,3] v, float[2,3] e)
            => (float[2,3] next, float[2,3] out) {
            p = Transpose(v) q = Transpose(e) r = Add(p, q) next = Transpose(r)
            out = Neg(next) }> }"""
    )
    assert "Transpose" not in ops(optimized(model, *SIZES).model)


def test_a_function_is_rewritten_for_all_its_calls():
    functions = """<domain: "own", opset_import: ["": 17]> F <slope> (v) => (r, leaky) {
        t = Transpose<perm=[1,2,0]>(v) k = Constant<value=float[2,1,1] {2, 3}>() m = Mul(t, k)
        r = Transpose<perm=[2,0,1]>(m) leaky = LeakyRelu<alpha: float = @slope>(v) }"""
    model = parsed(
        """(float[1,2,4] x, float[n,2,5] z) => (float[?,?,?] a, float[?,?,?] b, float[?,?,?] c) {
        a, b = own.F<slope=0.5>(x) c, d = own.F<slope=0.25>(z) }""",
        functions=functions,
    )
    new = optimized(model, *SIZES).model
    assert (len(new.functions), ops(new)["F"], ops(new)["Transpose"]) == (1, 2, 0)


def test_an_unknown_op_stays_and_the_rest_is_rewritten():
    model = parsed(
        f"""(float[2,3,4,5] x) => (float[2,3,4,5] y) {{
        g = com.microsoft.Gelu(x) a = {FIRST}(g) b = Relu(a) y = {LAST}(b)
        unread = com.microsoft.QuickGelu<alpha=2.0>(x) }}"""
    )
    new = optimized(model).model
    assert ops(new) == {"Gelu": 1, "QuickGelu": 1, "Relu": 1}
    assert model.graph.node[-1] in new.graph.node


def test_equal_nodes_that_no_rule_sees_are_one():
    model = parsed(
        """(float[6,4] x) => (int64[?,2] y, int64[?,2] z) {
        a = Relu(x) b = Relu(x) p = NonZero(a) q = NonZero(b) y = Transpose(p) z = Transpose(q) }"""
    )
    assert ops(optimized(model).model) == {"Relu": 1, "NonZero": 1, "Transpose": 1, "Identity": 1}


def test_two_random_draws_stay_two():
    model = parsed(
        """(float[2,3] x) => (float[2,3] y) {
        a = RandomUniformLike(x) b = RandomUniformLike(x)
        p = Transpose(a) q = Transpose(b) d = Sub(p, q) y = Transpose(d) }"""
    )
    assert ops(optimize(model).model) == {"RandomUniformLike": 2, "Sub": 1}


def test_nodes_may_come_in_any_order():
    model = around("b = Relu(a)")
    model.graph.node.reverse()
    assert ops(optimize(model).model) == {"Relu": 1}
    assert ops(ir.to_proto(optimize(ir.from_proto(model)).model)) == {"Relu": 1}


def test_what_onnx_ir_cannot_hold_is_left_whole():
    model = around("b = Relu(a)")
    sparse = model.graph.sparse_initializer.add(dims=[4])
    sparse.values.CopyFrom(onnx.numpy_helper.from_array(np.float32([1]), "sparse"))
    sparse.indices.CopyFrom(onnx.numpy_helper.from_array(ints(2)))
    result = optimize(model, verify=True)
    assert result.model == model
    assert "sparse tensors" in str(result.report) and result.report.after.permutes == 2


def test_an_opset_that_rules_do_not_take_is_left_and_the_report_says_so():
    model = around("b = Relu(a)", opset=onnx.defs.onnx_opset_version() + 1)
    result = optimize(model)
    assert result.model == model
    assert "its opset is" in str(result.report)


def test_layouts_can_be_freed():
    model = around("b = Conv(a, w)", shape="n,s,4,5", result="float[n,s,4,2]", w=(2, 5, 1, 1))
    result = optimize(model, free_inputs=[0], free_outputs=[0], verify=True)
    assert ops(result.model) == {"Conv": 1}
    assert result.input_orders == result.output_orders == {0: (0, 3, 1, 2)}
    assert "float[n,5,s,4] x) => (float[n,2,s,4] y" in onnx.printer.to_text(result.model.graph)


def test_verify_finds_a_wrong_rule(tmp_path):
    (tmp_path / "wrong.rules").write_text("replace swap: Tanh(x) => Sigmoid(x)")
    model = around("b = Tanh(a)", shape="n,3,s,5")
    assert "verify" in optimize(model, verify=True).report.seconds
    with pytest.raises(VerificationError, match=r"(?s)example inputs: output `y` is .*swap"):
        optimize(model, feed_for(model, n=1, s=2), rules=[tmp_path / "wrong.rules"], verify=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"example_inputs": {"z": 1}}, ModelError, r"takes the inputs \['x'\]"),
        ({"example_inputs": np.zeros((2, 3, 4, 5))}, ModelError, "its example is float64"),
        ({"example_inputs": ()}, ModelError, "takes 1 inputs, but has 0"),
        ({"rules": ["fusion"]}, OptionError, "`fusion` is not for ONNX models; .* layout, matmul"),
        ({"target": "xnnpack"}, OptionError, "`xnnpack` is not for ONNX models; .* onnxruntime"),
        ({"free_inputs": [1]}, OptionError, "the model has 1 inputs"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        optimize(around("b = Relu(a)"), **options)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("b = Relu(nowhere)", "nothing gives `nowhere`"),
        ("b = Add(a, y)", "cycle"),
        ("b = Relu(a) b = Neg(a)", "b"),
        ("b = Rulu(a)", "No Op registered for Rulu"),
        ("b = Relu<alpha=1>(a)", "Unrecognized attribute: alpha"),
        ("b = Cast<to=0>(a)", "data type 0"),
        ("b = MatMul(a, x)", "Incompatible dimensions"),
        ("b = Transpose<perm=[0,0,1,2]>(a)", "perm"),
    ],
)
def test_an_invalid_model_is_refused(body, message):
    with pytest.raises(ModelError, match=f"the model is not valid: .*{message}"):
        optimize(around(body))


def test_other_things_of_onnx_are_no_models():
    with pytest.raises(ModelError, match="not GraphProto"):
        optimize(around("b = Relu(a)").graph)
    with pytest.raises(ModelError, match="lacks a graph"):
        optimize(onnx.ModelProto())
    with pytest.raises(ModelError, match="a path is no model"):
        optimize("model.onnx")


def test_every_node_has_a_name_of_its_own():
    new = optimized(channels_last_cnn(32), {"batch": 1}).model
    names = [node.name for node in nodes(new.graph)]
    assert len(set(names)) == len(names)
