"""A replacement's output may hold what it replaces, or something that it would match again."""

from collections.abc import Sequence
from typing import NamedTuple

from rewrite_engine.errors import RuleError
from rewrite_engine.ir.terms import Op, Replaced, Term, Value
from rewrite_engine.language.matching import Matched
from rewrite_engine.language.query import Query
from rewrite_engine.language.rule import Rule
from rewrite_engine.language.unify import Bindings

MAX_GENERATIONS = 256


def endless(rule: Rule) -> RuleError:
    message = f"it has replaced {MAX_GENERATIONS} outputs of replacements in a row"
    return rule.error(f"{message}; add a condition that ends this")


def is_done(rule: Rule, roots: Sequence[Value]) -> bool:
    note = Replaced(rule.name)
    return any(isinstance(root, Term) and note in root.op.notes for root in roots)


class _Match(NamedTuple):
    query: Query
    terms: Bindings
    """Has the op of each p-node."""

    def is_repeated_by(self, value: Value) -> bool:
        return any(self._repeats(value, p.owner) for p in self.query.pnodes if p.is_root)

    def _repeats(self, value: Value, owner: str) -> bool:
        old = self.terms[owner]
        if isinstance(value, Matched) or not isinstance(value, Term) or not isinstance(old, Term):
            return value is old or (isinstance(value, Matched) and value.owner == owner)
        types = [[x.type[:3] for x in (term, *term.operands)] for term in (value, old)]
        nested = next(pnode.nested for pnode in self.query.pnodes if pnode.owner == owner)
        return (
            value.op.same_call(old.op)
            and types[0] == types[1]
            and all(
                any(self._repeats(x, inner) or x in old.operands for x in value.operands)
                for inner in nested
            )
        )


def once(matches: Sequence[tuple[Query, Bindings]], values: Sequence[Value]) -> tuple[Value, ...]:
    """The outputs, with a note on each op that would be one of the matches all over again.

    The note also keeps the op apart from the one that it wraps.
    """
    note, known = Replaced(matches[0][0].rule.name), dict[Value, Value]()

    def noted(value: Value, is_inside: bool) -> Value:
        if not isinstance(value, Term) or (isinstance(value, Matched) and not is_inside):
            return value
        if value not in known:
            op, operands = value.op, value.operands
            if any(_Match(*match).is_repeated_by(value) for match in matches):
                op = Op(op.name, op.params, op.variant, (*op.notes, note))
            if not isinstance(value, Matched):
                operands = tuple([noted(operand, True) for operand in operands])
            is_same = op is value.op and operands == value.operands
            known[value] = value if is_same else Term(op, operands, value.type)
        return known[value]

    return tuple([noted(value, False) for value in values])
