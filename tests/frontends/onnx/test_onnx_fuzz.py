"""Random ONNX graphs against their optimized forms. FUZZ_EXAMPLES and FUZZ_SEED make a long run."""

import os
import random

import onnx
import onnx_ir as ir
import pytest
from fuzzing.onnx_cases import try_onnx_case
from onnx_models import feed_for, parsed, session

from rewrite_engine.frontends.onnx.ops import spelling
from rewrite_engine.frontends.onnx.shapes.analysis import Analysis
from rewrite_engine.rules.core import moves

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "400")) // 4
SEED = int(os.environ.get("FUZZ_SEED", "0"))


@pytest.mark.fuzz
def test_no_graph_is_changed_for_the_worse():
    reports = [try_onnx_case(SEED, number) for number in range(EXAMPLES)]
    assert sum(r.after.permutes < r.before.permutes for r in reports) > EXAMPLES / 4


def unmoved_axes(value, *_):
    return value


def pads_as_they_are(op, arguments, *rest, written=spelling.written):
    if op == "Pad":
        arguments = arguments | {"pads": arguments["pads"][::-1]}
    return written(op, arguments, *rest)


@pytest.mark.parametrize(
    ("module", "name", "fault"),
    [(moves, "_renamed", unmoved_axes), (spelling, "written", pads_as_they_are)],
    ids=["axes", "pads"],
)
def test_a_seeded_fault_is_found(monkeypatch, module, name, fault):
    monkeypatch.setattr(module, name, fault)
    with pytest.raises(Exception, match="case "):
        for number in range(300):
            try_onnx_case(SEED, number)


def drawn_window(chance):
    """An op whose result's size ONNX's inference and its runtime each work out in their way."""
    op = chance.choice(["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"])
    kernel, has_weight = chance.randint(1, 4), op.startswith("Conv")
    options = [f"kernel_shape=[{kernel}]", f"strides=[{chance.randint(1, 4)}]"]
    paddings = [f'auto_pad="{word}"' for word in ("SAME_UPPER", "SAME_LOWER", "VALID")]
    options += [chance.choice([*paddings, *[f"pads={chance.choices(range(kernel), k=2)}"] * 3])]
    options += [f"dilations=[{chance.choice([1, 1, 2])}]"]
    options += [] if has_weight else [f"ceil_mode={chance.randrange(2)}"]
    options += [f"output_padding=[{chance.randrange(2)}]"] * (op == "ConvTranspose")
    call = f"{op}<{', '.join(options)}>(x{', w' * has_weight})"
    text = f"(float[1,1,{chance.randint(1, 9)}] x) => (float[?,?,?] y) {{ y = {call} }}"
    return parsed(text, chance.choice([19, 22]), w=(1, 1, kernel))


@pytest.mark.fuzz
def test_a_windows_size_is_that_of_the_runtime_or_is_left_open():
    known = 0
    for number in range(2 * EXAMPLES):
        model = drawn_window(random.Random(f"{SEED} {number}"))
        try:
            (result,) = session(model).run(None, feed_for(model))
        except Exception:
            continue
        own = ir.from_proto(model)
        if type(size := (Analysis(own, {}).facts[own.graph.outputs[0]].shape or [None])[-1]) is int:
            known += 1
            assert size == result.shape[-1], onnx.printer.to_text(model.graph)
    assert known > EXAMPLES
