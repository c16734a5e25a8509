"""What the checker makes of a call, worked out once for all calls that are written alike."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch._ops import OpOverload

from rewrite_engine.checker.forms import LOST, Form
from rewrite_engine.checker.meanings import MISFITS, NoMeaning
from rewrite_engine.checker.tensors import Malformed

from ..ops import natures, schemas
from .arithmetic import pointwise
from .calls import Call, Computed, Move, as_lists, operands_in
from .memory import may_write
from .moves import MEANINGS, plain_name

ASSERTS = re.compile(r"_assert.*|sym_constrain_range.*|_guards_fn|_check.*")
"""A result may assert other things than its input did. That changes no value."""


@dataclass
class Plan:
    order: Sequence[int]
    """The operands as they were written, in the order in which the move or the form takes them."""
    written: tuple[str, dict[str, Any]]
    move: Move | None = None
    computed: Computed | None = None
    has_effect: bool = False
    excuse: str = ""
    """Why a right call in another layout would not be recognised."""
    is_confirmed: bool = field(default=False, init=False)
    """Whether the move has been seen to give the shape that was recorded."""

    @cached_property
    def opaque(self) -> Form:
        """The call with one layout for each tensor. It stands in wherever nothing more is known."""
        return Form(self.written, [None] * (len(self.order) + self.has_effect))


def opaque_plan(call: Call, has_effect: bool) -> Plan:
    order = [x.index for x in call.tensors]
    for position, x in enumerate(call.tensors):
        x.index = position
    return Plan(order, (call.name, call.arguments), has_effect=has_effect)


def op_plan(op: OpOverload, call: Call, is_contiguous: bool) -> Plan:
    """`is_contiguous` says that of the first operand, for an op that sees its strides."""
    name, writes = call.name, may_write(op) and any(natures.written_by(op, call.arguments))
    is_quiet = writes or natures.is_pure(op, call.arguments) or ASSERTS.fullmatch(name)
    plan = opaque_plan(call, natures.draws(op, call.arguments) or not is_quiet)
    plan.written = name, {key: as_lists(value) for key, value in call.arguments.items()}
    is_pointwise = torch.Tag.pointwise in op.tags
    if writes and name.endswith("_") and (is_pointwise or name[:-1] in MEANINGS):
        call.name = name[:-1]
    elif name == "copy_":
        call.name = "copy"
    elif writes:
        return plan
    call.name = plain_name(call.name)
    is_bitcast = call.name == "view" and schemas.variant_of(op) == "dtype"
    if plan.has_effect or is_bitcast or (call.name == "as_strided" and not is_contiguous):
        return plan
    try:
        if (meaning := MEANINGS.get(call.name, pointwise if is_pointwise else None)) is None:
            raise NoMeaning
        if isinstance(found := meaning(call), Computed):
            _check_ranks(found.form, call.recorded)
            plan.computed = found
        else:
            plan.move = found
    except NoMeaning:
        plan.excuse = f"the checker does not know what this `{name}` does with its axes"
    except MISFITS:
        pass
    return plan


def _check_ranks(form: Form, recorded: Any) -> None:
    for position, result in enumerate(operands_in([recorded])):
        labels = form.result(position)
        if result.kind is None or (
            labels not in (None, LOST) and len(labels or ()) != len(result.shape)
        ):
            raise Malformed
