"""The built-in functions that a proof calls by a shortcut."""

import copy
from typing import Any

from rewrite_engine.language.patterns import Call
from rewrite_engine.layouts.spelling import view
from rewrite_engine.proofs import shortcuts
from rewrite_engine.proofs.integers import unknown_integer
from rewrite_engine.rules.core.extents import broadcasts_to, first_long, same_sizes
from rewrite_engine.rules.core.movement import has_fewer_axes

SHORTCUTS: dict[Any, Any] = {
    same_sizes: shortcuts.in_one_question(same_sizes),
    view: shortcuts.comparing_in_one_question(view),
    broadcasts_to: shortcuts.knowing_stretches(broadcasts_to),
    first_long: shortcuts.loosened(first_long, lambda facts: unknown_integer(facts, 0)),
    has_fewer_axes: shortcuts.loosened(has_fewer_axes, lambda facts: facts.path.choose(2)),
}


def by_shortcut(part: Any) -> Any:
    """A part of a rule's output."""
    for function, shortcut in SHORTCUTS.items():
        if isinstance(part, Call) and part.function is function:
            part = copy.copy(part)
            part.function = shortcut
    return part
