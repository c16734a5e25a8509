"""The whole trial of one random ONNX graph."""

import random
from pathlib import Path

import onnx
from onnx_models import assert_close, interface, is_valid, session

from fuzzing.onnx_graphs import drawn_model
from rewrite_engine import Limits, certify, optimize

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


def try_onnx_case(seed, number):
    chance = random.Random(f"{seed} {number}")
    (model, feeds), options = drawn_model(chance), chance.choice(OPTIONS)
    try:
        result = optimize(model, **options)
        assert is_valid(result.model)
        assert interface(result.model) == interface(model)
        assert result.report.after.cost <= result.report.before.cost * (1 + 1e-9)
        old, new = session(model), session(result.model)
        for feed in feeds:
            assert_close(new.run(None, feed), old.run(None, feed))
        reasons = [step.reason for step in certify(model, result).trusted]
        if not any("with itself" in reason for reason in reasons):
            assert all("chooses between sizes" in reason for reason in reasons), reasons
    except Exception as error:
        error.add_note(f"case {number} with {options}:\n{onnx.printer.to_text(model)}")
        raise
    return result.report
