"""What a rule makes of one match."""

import re
from collections.abc import Sequence
from typing import Any

from rewrite_engine.errors import RewriteError, RuleError
from rewrite_engine.ir.dialect import NumberForTensor
from rewrite_engine.ir.sizes import hint
from rewrite_engine.ir.terms import Type, Value
from rewrite_engine.language.evaluate import Context, Declined, items_of
from rewrite_engine.language.query import Query
from rewrite_engine.language.rule import Rule
from rewrite_engine.language.unify import Bindings

ROOTS = "#roots"
"""Of a solution for siblings: all of them."""
_CLASSES = re.compile(r"'(Hole|Matched|Term|Value|GivenTerm|GivenLeaf|Leaf|Computed)'")


class RuleFailed(Exception):
    """A rule misbehaved. The caller knows at which node, and turns this into a `RuleError`."""

    def at(self, rule: Rule, node: str) -> RuleError:
        return rule.error(f"at {node}: {self}")


def failure(error: Exception) -> RuleFailed:
    kind = "" if isinstance(error, RewriteError | RuleFailed) else f"{type(error).__name__}: "
    # Python's own messages name the class of what an operator was given.
    return RuleFailed(_CLASSES.sub("'tensor'", f"{kind}{error}").replace("'tuple'", "'list'"))


def outputs(
    query: Query, bindings: Bindings, roots: Sequence[Type], context: Context
) -> list[tuple[Bindings, tuple[Value, ...]]]:
    """Each solution of the rule's conditions, with the values that the roots then equal."""
    found = []
    try:
        for solution in query.solve(bindings, context):
            try:
                output = query.output(solution, context)
                own = [root.type for root in solution[ROOTS]] if ROOTS in solution else roots
                output = _checked(items_of(output, context) if own[1:] else output, own)
            except (Declined, NumberForTensor):
                continue
            found.append((solution, output))
    except NumberForTensor:
        return []
    except Exception as error:
        raise failure(error) from error
    return found


def _checked(output: Any, roots: Sequence[Type]) -> tuple[Value, ...]:
    values = output if type(output) is tuple else (output,)
    if len(values) != len(roots):
        raise RuleFailed(f"it gave {len(values)} values for {len(roots)} matched")
    for position, root in enumerate(roots):
        if not isinstance(value := values[position], Value):
            raise RuleFailed(f"it gave {value!r}, which is no term, in place of {root}")
        if value.type != root and not value.type.agrees_with(root):
            # Two spellings of a symbolic size may or may not be equal.
            if _at_hints(value.type).agrees_with(_at_hints(root)):
                raise Declined
            raise RuleFailed(f"it gave {value.type} in place of {root}")
    return values


def _at_hints(type: Type) -> Type:
    return type._replace(
        shape=tuple(map(hint, type.shape)), items=tuple(map(_at_hints, type.items))
    )
