"""Answering a key: the rule's conditions and output run, and the e-graph is told the outcome."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from rewrite_engine.ir.terms import MOVED, Signature, Term, Value
from rewrite_engine.language.applying import RuleFailed, outputs
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.query import Query
from rewrite_engine.language.replacing import MAX_GENERATIONS, endless, is_done, once
from rewrite_engine.limits import StopReason
from rewrite_engine.search.encoding import Encoder
from rewrite_engine.search.index import Index
from rewrite_engine.search.joins import variable
from rewrite_engine.search.outlines import Outline, Outliner
from rewrite_engine.search.saturated import Saturated

_SPARE_AXES = 1
"""Two permutes within the rank limit may meet only in a form past it, which is never extracted."""


@dataclass(eq=False, slots=True)
class _Output:
    """One of those that a rule gives for a key. It holds in any e-graph."""

    rank: int
    actions: list[Outline]
    removed: list[int]
    """The roots, by p-node, in whose place it computes nothing."""
    built: list[tuple[int, Signature]]
    """What it computes in place of the others, moved ops aside."""


class Applier:
    def __init__(
        self,
        result: Saturated,
        index: Index,
        encoder: Encoder,
        context: Context,
        rank_limit: int,
        place: Callable[[int], str],
    ) -> None:
        self.result = result
        self.index = index
        self.encoder = encoder
        self.context = context
        self.rank_limit = rank_limit
        self.place = place
        self.signatures = index.signatures
        self.given_count = len(self.signatures)
        self._hidden = encoder.rearrangements.hidden if encoder.rearrangements else ()
        self._outliner = Outliner(self._hidden)
        self._generations: dict[int, int] = {}
        self._encoded: dict[tuple[Query, tuple[Value, ...]], _Output] = {}
        self._numbered: dict[_Output, list[tuple[str, list[int]]]] = {}
        """All operands of a long `cat` are answered with one output, which is gone over once."""

    def answer(self, query: Query, question: tuple[int, ...]) -> None:
        rule, result, memo = query.rule.name, self.result, self.context.memo
        keys = list(map(self.index.keys.__getitem__, question[1:]))
        matched = [key[0] for key in keys]
        known = query, self._hidden, *[id(key[2]) for key in keys]
        if known not in memo:
            # The entry holds the matches, so that their addresses stay theirs.
            memo[known] = self._outputs(query, question[1:], matched), keys
        if (found := memo[known][0]) is None:
            return
        result.calls[rule] += 1
        first_new = len(self.signatures)
        for output in found:
            if output.rank > self.rank_limit + _SPARE_AXES and output.rank > self._highest(matched):
                result.stop_reason = result.stop_reason.joined(StopReason.RANK_LIMIT)
                continue
            result.answered[rule] = None
            for text, integers in self._numbered.get(output) or self._number(output, rule):
                self.encoder.add(query, question, text, integers)
            if self.encoder.rearrangements:
                self.encoder.rearrangements.name_shapes(*matched)
            for position in output.removed:
                result.removers.setdefault(matched[position], rule)
            for position, built in output.built:
                if (number := self.signatures.number(built)) < self.given_count:
                    result.mergers.setdefault((matched[position], number), rule)
        for number in range(first_new, len(self.signatures)):
            result.makers[number] = self._makers(number, rule, matched)
        if query.rule.replace:
            self._count_generation(query, matched, range(first_new, len(self.signatures)))

    def _count_generation(self, query: Query, matched: list[int], made: range) -> None:
        generation = 1 + max([self._generations.get(number, 0) for number in matched])
        self._generations |= dict.fromkeys(made, generation)
        if generation > MAX_GENERATIONS:
            raise endless(query.rule)

    def _number(self, output: _Output, rule: str) -> list[tuple[str, list[int]]]:
        actions = [(text, self.encoder.integers(blanks)) for text, blanks in output.actions]
        self._numbered[output] = actions
        for number in [self.signatures.number(built) for _, built in output.built]:
            if number < self.given_count:
                self.result.makers.setdefault(number, (rule,))
        return actions

    def _outputs(
        self, query: Query, key: Sequence[int], matched: list[int]
    ) -> list[_Output] | None:
        """`None` if the p-nodes disagree about a variable."""
        if (bindings := self.index.bindings(query, key)) is None:
            return None
        roots = [
            bindings[root] if position is None else self.index.term(matched[position], root)
            for root, position in query.placed_roots
        ]
        if query.rule.replace and is_done(query.rule, roots):
            return None
        try:
            found = outputs(query, bindings, [root.type for root in roots], self.context)
        except RuleFailed as error:
            raise error.at(query.rule, self.place(matched[0])) from error.__cause__
        encoded = []
        for _, values in found:
            if query.rule.replace:
                owners = [pnode.owner for pnode in query.pnodes]
                terms = dict(zip(owners, map(self.index.term, matched, owners), strict=True))
                values = once([(query, terms)], values)
            if (known := (query, (*roots, *values))) not in self._encoded:
                self._encoded[known] = self._encode(query, roots, values)
            encoded.append(self._encoded[known])
        return encoded

    def _encode(self, query: Query, roots: list[Value], values: Sequence[Value]) -> _Output:
        output = _Output(_highest_rank(values, self._hidden), [], [], [])
        for root, value, (name, position) in zip(roots, values, query.placed_roots, strict=True):
            output.actions.append(self._outliner.equality(root, value))
            if position is None or not isinstance(root, Term):
                continue
            if query.rule.replace and value is not root:
                mark = f"(set (replaced {{}} {variable('o', name)}) ())"
                output.actions.append((mark, (root.signature(),)))
            while type(value) is Term and value.op.name in self.context.rules.conversions:
                value = value.operands[0]
            if type(value) is not Term:
                output.removed.append(position)
            elif MOVED not in value.op.notes:
                output.built.append((position, value.signature()))
        return output

    def _highest(self, matched: list[int]) -> int:
        signatures = map(self.signatures.__getitem__, matched)
        return max(len(type.shape) for s in signatures for type in (s.type, *s.operands))

    def _makers(self, number: int, rule: str, matched: Sequence[int]) -> tuple[str, ...]:
        """A new op is the work of this rule, and of those that made the matched op of its name."""
        signatures, makers = self.signatures, self.result.makers
        name = signatures[number].op.name
        if name in self.context.rules.conversions:
            return (rule,)
        earlier = [m for s in matched if signatures[s].op.name == name for m in makers.get(s, ())]
        return tuple(dict.fromkeys([*earlier, rule]))


def _highest_rank(outputs: Sequence[Value], hidden: Container[str]) -> int:
    """Of the terms that a rule built. An edge has no rank until extraction spells it."""
    terms = [value for value in outputs if type(value) is Term]
    seen = set(terms)
    for term in terms:
        for operand in term.operands:
            if type(operand) is Term and operand not in seen:
                seen.add(operand)
                terms.append(operand)
    forms = [term for term in terms if term.op.name not in hidden]
    return max([len(x.type.shape) for term in forms for x in (term, *term.operands)], default=0)
