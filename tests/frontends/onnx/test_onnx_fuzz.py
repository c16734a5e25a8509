"""Random ONNX graphs against their optimized forms. FUZZ_EXAMPLES and FUZZ_SEED make a long run."""

import os
import random
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest
from fuzzing.onnx_graphs import drawn_model
from onnx_models import assert_close, feed_for, interface, is_valid, parsed, session

from rewrite_engine import Limits, certify, optimize
from rewrite_engine.frontends.onnx.ops import spelling
from rewrite_engine.frontends.onnx.shapes.analysis import Analysis
from rewrite_engine.rules.core import moves

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "400")) // 4
SEED = int(os.environ.get("FUZZ_SEED", "0"))
PRICES = Path(__file__).with_name("prices.rules")


def dear_transposes(term):
    """So that rules go to any length, and past the lines that forbid a view."""
    return {"permute": 1e9, "view": 0}.get(term.name)


OPTIONS = [
    {},
    {},
    {"rules": ["layout", "matmul"]},
    {"rules": ["layout", "matmul"], "cost": dear_transposes},
    {"fold_constants": False},
    {"target": PRICES},
    {"limits": Limits(iterations=2)},
]


def try_case(number):
    chance = random.Random(f"{SEED} {number}")
    (model, feeds), options = drawn_model(chance), chance.choice(OPTIONS)
    try:
        result = optimize(model, **options)
        assert is_valid(result.model)
        assert interface(result.model) == interface(model)
        assert result.report.after.cost <= result.report.before.cost * (1 + 1e-9)
        old, new = session(model), session(result.model)
        for feed in feeds:
            assert_close(new.run(None, feed), old.run(None, feed))
        assert all("with itself" in step.reason for step in certify(model, result).trusted)
    except Exception as error:
        error.add_note(f"case {number} with {options}:\n{onnx.printer.to_text(model)}")
        raise
    return result.report


@pytest.mark.fuzz
def test_no_graph_is_changed_for_the_worse():
    reports = list(map(try_case, range(EXAMPLES)))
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
        list(map(try_case, range(300)))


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
