"""The `onnxruntime` target, held to the kernels that ONNX Runtime's own optimizer arrives at."""

import numpy as np
import pytest
import torch
from onnx_models import kernels, ops, optimized, parsed

from rewrite_engine import OptionError, optimize

SWAP = "Transpose<perm=[0,2,1]>"
NORM = f"""(float[2,32,48] x) => (float[2,32,48] y) {{
    t = {SWAP}(x)
    mean = ReduceMean<axes=[-1]>(t) d = Sub(t, mean) square = Pow(d, two)
    variance = ReduceMean<axes=[-1]>(square) safe = Add(variance, epsilon) root = Sqrt(safe)
    normal = Div(d, root) scaled = Mul(normal, scale) shifted = Add(scaled, shift)
    back = {SWAP}(shifted) y = Relu(back) }}"""


@pytest.fixture
def prices(tmp_path):
    """The target without its judge."""
    (tmp_path / "prices.rules").write_text('include "onnxruntime" target "Prices" (judge="")')
    return tmp_path / "prices.rules"


def norm():
    return parsed(NORM, two=np.float32(2), epsilon=np.float32(1e-5), scale=(32,), shift=(32,))


def test_a_norm_keeps_the_form_that_is_fused(prices):
    assert ops(optimized(norm()).model)["Transpose"] == 0
    assert optimized(norm(), target=prices).model == norm()


def test_a_weight_stays_on_the_side_on_which_it_is_packed(prices, tmp_path):
    model = parsed(
        f"""(float[64,96,2] x) => (float[64,96,2] y) {{
        t = {SWAP}(x) p = MatMul(t, w) b = Add(p, bias) y = {SWAP}(b) }}""",
        w=(96, 96),
        bias=(96,),
    )
    rules = ["layout", "matmul"]
    assert "Gemm" not in kernels(optimized(model, rules=rules).model, tmp_path)
    assert "Gemm" in kernels(optimized(model, rules=rules, target=prices).model, tmp_path)


def test_a_channel_shuffle_is_still_removed():
    model = parsed(
        """(float[1,8,14,14] a, float[1,8,14,14] b) => (float[1,16,14,14] y) {
        c = Concat<axis=1>(a, b) g = Reshape(c, groups) t = Transpose<perm=[0,2,1,3,4]>(g)
        y = Reshape(t, whole) }""",
        groups=np.int64([1, 2, 8, 14, 14]),
        whole=np.int64([1, 16, 14, 14]),
    )
    result = optimized(model, target="onnxruntime")
    assert "Transpose" not in ops(result.model)
    assert "kernels that move data 2 -> 1" in str(result.report)


def test_the_judge_undoes_a_rewrite_that_breaks_a_fusion(tmp_path):
    (rules := tmp_path / "square.rules").write_text("replace root: Sqrt(x) => Pow(x, 0.5)")
    text = NORM.replace(f"t = {SWAP}(x)", "t = Neg(x)").replace(f"{SWAP}(shifted)", "Neg(shifted)")
    model = parsed(text, two=np.float32(2), epsilon=np.float32(1e-5), scale=(48,), shift=(48,))
    result = optimize(model, target="onnxruntime", rules=[rules])
    assert result.model == model
    assert "the rewrite was undone" in str(result.report)


def test_it_is_not_for_pytorch_models():
    with pytest.raises(OptionError, match="`onnxruntime` is not for PyTorch models"):
        optimize(torch.nn.ReLU(), torch.zeros(2), target="onnxruntime")
