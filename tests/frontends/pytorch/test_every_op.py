"""Every OpInfo op through `optimize`, described or not. FUZZ_EXAMPLES makes it all of them."""

import os
from random import Random

import pytest
import torch
from opinfo_pairs import calls_by_op, family_of, makes_dense, try_family
from opinfo_samples import Call
from torch.testing._internal.common_methods_invocations import op_db

from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.frontends.pytorch.ops import axes, natures, schemas

pytestmark = pytest.mark.fuzz

IS_LONG = "FUZZ_EXAMPLES" in os.environ
INFOS = {info.full_name: info for info in op_db if "jiterator" not in info.name}
CHOSEN = sorted(INFOS) if IS_LONG else Random(0).sample(sorted(INFOS), 12)
CALLS_PER_OP = 4 if IS_LONG else 1

KEEPS_GAPS = rule_set(None).families["keeps_gaps"]

_tried = set()


def orders(rank):
    """A cycle of all the axes, and the one that makes a channels-last tensor."""
    cycle, last = [*range(1, rank), 0][:rank], [0, *range(2, rank), 1]
    return [cycle, last] if rank > 3 else [cycle]


@pytest.mark.parametrize("name", CHOSEN)
def test_calls_on_the_same_tensors_keep_their_own_results(name):
    for op, calls in calls_by_op(INFOS[name]).items():
        # The calls of the highest rank have the most ways to go wrong.
        calls.sort(key=lambda call: -max([t.dim() for t in call.tensors if t.numel()], default=0))
        for call in calls[:CALLS_PER_OP]:
            rank = max([tensor.dim() for tensor in call.tensors], default=0)
            # Most ops are parts of many others.
            kind = op, rank, [op.name().partition("::")[2].partition(".")[0] in name and str(call)]
            if str(kind) not in _tried and (family := family_of(call, calls)):
                _tried.add(str(kind))
                may_keep = natures.aliased_arguments(op) or schemas.name_of(op) in KEEPS_GAPS
                assert may_keep or makes_dense(call), call
                for order in orders(rank):
                    try:
                        try_family(family, order)
                    except Exception as error:
                        error.add_note(f"permuted by {order}: {', '.join(map(str, family))}")
                        raise


def test_calls_that_are_taken_for_one_are_caught(monkeypatch):
    def as_a_set(term, _):
        params = {**term.op.params, "dim": tuple(sorted(term.op.params.get("dim", ())))}
        is_norm = term.name == "linalg_matrix_norm"
        op = type(term.op)(term.name, params, term.op.variant) if is_norm else term.op
        return type(term)(op, term.operands, term.type)

    call = Call(torch.ops.aten.linalg_matrix_norm.default, (torch.randn(3, 3), 1, [0, 1]), {})
    try_family(family_of(call, []), [1, 0])
    monkeypatch.setattr(axes, "with_normal_axes", as_a_set)
    with pytest.raises(AssertionError, match="not close"):
        try_family(family_of(call, []), [1, 0])
