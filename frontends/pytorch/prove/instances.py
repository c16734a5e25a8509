"""The instance of a query on one path: all paths together give every one within the bounds."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch._ops import OpOverload

from rewrite_engine.ir.dialect import REQUIRED, IllTyped, Parameter
from rewrite_engine.ir.terms import Term, Value, split_operands
from rewrite_engine.language.evaluate import ANY_TENSOR, Context, evaluator
from rewrite_engine.language.matching import Matched, exported, join, match_pnode
from rewrite_engine.language.patterns import (
    WILDCARD,
    Call,
    OpPattern,
    Star,
    Var,
    mapped,
    names,
    walk,
)
from rewrite_engine.language.query import PatternNode, Query
from rewrite_engine.language.unify import Bindings
from rewrite_engine.layouts.spelling import PERMUTE, VIEW
from rewrite_engine.proofs.meanings import LONGEST_LIST, MOVERS, ListTooLong
from rewrite_engine.proofs.paths import Impossible, TooEarly, Unprovable
from rewrite_engine.proofs.shortcuts import loosened
from rewrite_engine.proofs.unknowns import is_open
from rewrite_engine.rules.core.symmetry import LEAST_RANKS

from ...checking.calls import Suggestions
from ...checking.instances import NOTES, Instance, bottom_up
from ..ops import schemas
from ..ops.dialect import plain
from ..ops.natures import is_pure
from .arguments import Arguments
from .dialect import SymbolicDialect
from .forms import Form, StandIn, bare_op, is_looked_into
from .shortcuts import by_shortcut

_ANY = Var(WILDCARD)
_PLAIN_PARTS = (Var, Star, tuple, int, float, str, type(None))


class Outline:
    """What all the paths of one query have in common."""

    def __init__(self, query: Query) -> None:
        self.query = query
        self.pnodes = bottom_up(query.pnodes)
        self.aliases = {alias: name for pnode in query.pnodes for name, alias in pnode.twins}
        self.looked_into = {pnode for pnode in query.pnodes if is_looked_into(pnode, query)}
        rule = query.rule
        query.output = evaluator(mapped(rule.output, by_shortcut))
        parts = list(walk((rule.roots, rule.given, rule.output, *rule.clauses)))
        self.functions = [part.function for part in parts if isinstance(part, Call)]
        self.functions += [f for p in query.pnodes for f in p.pattern.properties.values()]
        self.functions += [p.where for p in parts if isinstance(p, Var) and p.where]
        constrained = {part.name for part in parts if isinstance(part, Var) and part.is_constrained}
        self.has_own_functions = not all(
            str(function.__module__).startswith(("rewrite_engine.", "_operator", "builtins"))
            for function in self.functions
        )
        self.reads_numbers = self.has_own_functions or bool(constrained)
        self.reads_numbers |= any(getattr(f, "__name__", "") == "number" for f in self.functions)
        self.read = {*names((rule.output, *rule.clauses)), *constrained, *self.aliases.values()}
        self.read.update(*[pnode.linked for pnode in query.pnodes])
        """The variables whose values may matter."""
        for pnode in query.pnodes:
            for part in walk((pnode.pattern.args, (*pnode.pattern.kwargs.values(),))):
                if not isinstance(part, _PLAIN_PARTS) and type(plain(part)) is type(part):
                    raise Unprovable("its pattern has a list of patterns, or another object")


class InstanceMaker:
    def __init__(self, outline: Outline, forms: Sequence[Form], dialect: SymbolicDialect) -> None:
        self._outline, self._forms, self._dialect = outline, forms, dialect
        self._path = dialect.path
        self.arguments = Arguments(dialect, outline.reads_numbers)
        self.instance = Instance(Suggestions())
        self._values = self.instance.values
        dialect.resolve = self.instance.resolve

    def build(self, pnode: PatternNode, form: Form) -> None:
        """Adds the p-node's call to the instance."""
        facts = self._dialect.facts
        facts.is_assuming = True
        try:
            if pnode.pattern.takes_any_shape:
                term = self._rearrangement(pnode.pattern)
            else:
                term = self._item(pnode.pattern) if form.op is None else self._call(pnode, form)
        except (IllTyped, ListTooLong):
            raise Impossible from None
        finally:
            facts.is_assuming = False
        if not pnode.pattern.takes_any_shape:
            highest, types = self._dialect.highest_rank, term.type.items or [term.type]
            rank = max([highest if is_open(type) else len(type.shape) for type in types])
            if rank > highest:
                raise Impossible
            self.arguments.level = max(self.arguments.level, rank)
        self.arguments.has_lists |= bool(term.type.items) and term.name in MOVERS
        self.instance.terms[pnode.owner] = self._values[pnode.owner] = term

    def _rearrangement(self, pattern: OpPattern) -> Term:
        """As the search holds one: a permute of its atoms."""
        atoms, order = self.arguments.index_map()
        name = self._name(pattern.args[0])
        if name not in self._values:
            self._values[name] = self._dialect.leaf(atoms)
        x = self._values[name]
        if not isinstance(x, Value) or x.type.items:
            raise Impossible
        viewed = self._dialect.build(VIEW, (x, atoms), {})
        return self._dialect.build(PERMUTE, (viewed, order), {})

    def _item(self, pattern: OpPattern) -> Term:
        given = dict(zip(("self", "index"), pattern.args, strict=False)) | pattern.kwargs
        whole = self._values.get(self._name(given.get("self", _ANY)))
        if not isinstance(whole, Value):
            raise Unprovable("it takes an item of an op that it does not name")
        return self._dialect.build("getitem", (whole, self._path.choose(len(whole.type.items))), {})

    def _name(self, part: Any) -> str:
        if not isinstance(part, Var):
            raise Impossible
        if part.name == WILDCARD:
            return f"{WILDCARD}#{len(self._values)}"
        return self._outline.aliases.get(part.name, part.name)

    def _call(self, pnode: PatternNode, form: Form) -> Term:
        assert form.op is not None
        pattern, parameters = pnode.pattern, schemas.parameters(form.op)
        kinds, wanted = schemas.kinds(form.op), self._wanted(pattern, form)
        description = self._dialect.context.roles_of(bare_op(form))
        roles = dict(description.roles) if description else {}
        mover = MOVERS.get(form.name)
        meanings = {k: role for k, role in roles.items() if not mover or role == "axis"}
        meanings |= mover.domains if mover else {}
        asked_about = self._dialect.context.in_conditions(bare_op(form))
        is_read = pnode in self._outline.looked_into
        arguments: dict[str, Any] = {}
        rank = 0
        # The other arguments speak of the tensors' axes, and some of the axes that are named.
        for parameter in sorted(parameters, key=lambda p: (not p.is_tensor, not p.is_axis)):
            key, kind = parameter.name, kinds[parameter.name]
            if key not in wanted and not pattern.is_open and parameter.default is not REQUIRED:
                arguments[key] = parameter.default
            elif parameter.is_tensor and key not in form.absent:
                arguments[key] = self._tensors(wanted.get(key, _ANY), kind)
                if mover or roles.get(key, roles.get(ANY_TENSOR)) in LEAST_RANKS:
                    tensors = split_operands({key: arguments[key]})[1]
                    rank = max([rank, *[x.rank for x in tensors if meanings.get(key) != "indices"]])
            elif kind == "Optional[Tensor]":
                arguments[key] = self._bound(wanted.get(key, _ANY), lambda: None)
            else:
                is_needed = is_read or key in asked_about or (bool(mover) and "nt" in kind)
                is_needed |= key == "keepdim"
                facts = parameter, kind, meanings.get(key, ""), arguments, rank
                arguments[key] = self._parameter(wanted.get(key, _ANY), is_needed, *facts)
        arguments = {parameter.name: arguments[parameter.name] for parameter in parameters}
        if type(form.name) is not StandIn and not is_pure(form.op, arguments):
            raise Impossible
        asked = [notes for key, notes in NOTES.items() if pattern.kwargs.get(key) is True]
        notes = max(asked, key=len, default=())
        if pnode.clauses and form.name in MOVERS:
            self._match_untyped(pnode, form.op, arguments, notes)
        return self._dialect.call(form.name, form.op, arguments, notes)

    def _match_untyped(
        self, pnode: PatternNode, op: OpOverload, arguments: dict[str, Any], notes: tuple[str, ...]
    ) -> None:
        """A result's type takes many cases, and the conditions may fail whatever it is."""
        context, self._dialect.facts.is_assuming = self._dialect.context, False
        # What goes wrong here will again, unless the op refuses these arguments.
        with contextlib.suppress(Exception, TooEarly, Unprovable):
            term = self._dialect.untyped(op, arguments, notes)
            if not match_pnode(pnode, Matched(term.signature(), pnode.owner), context):
                raise Impossible
        self._dialect.facts.is_assuming = True

    def _wanted(self, pattern: OpPattern, form: Form) -> dict[str, Any]:
        """What the pattern says of each argument, by name."""
        assert form.op is not None
        keys, kinds = [p.name for p in schemas.parameters(form.op)], schemas.kinds(form.op)
        named = {key: part for key, part in pattern.kwargs.items() if key in keys}
        if Star not in map(type, pattern.args):
            if len(pattern.args) > len(keys):
                raise Impossible
            return dict(zip(keys, pattern.args, strict=False)) | named
        keys = [key for key in keys if "Tensor" in kinds[key] and key not in form.absent]
        places = [self._places(kinds[key]) for key in keys]
        items = iter(self._spread(pattern.args, sum(map(sum, places))))
        for key, are_taken in zip(keys, places, strict=True):
            own = [next(items) if is_taken else None for is_taken in are_taken]
            named[key] = _Tensors(own) if "List" in kinds[key] else own[0]
        return named

    def _places(self, kind: str) -> list[bool]:
        """For each item of an argument, whether it is a tensor."""
        if "List" not in kind:
            return [True]
        may_skip = "Optional" in kind
        length = self.arguments.length(1, is_by_axis=may_skip)
        return [not (may_skip and self._path.choose(2)) for _ in range(length)]

    def _spread(self, parts: Sequence[Any], length: int) -> list[Any]:
        """The items of a list of this length, with as many for each star as it may take."""
        spare = length - sum(type(part) is not Star for part in parts)
        stars = [place for place, part in enumerate(parts) if type(part) is Star]
        if spare < 0 or (spare and not stars):
            raise Impossible
        items: list[Any] = []
        for place, part in enumerate(parts):
            if place not in stars:
                items.append(part)
                continue
            count = spare if place == stars[-1] else self._path.choose(spare + 1)
            spare -= count
            items += [_ANY] * count
        return items

    def _bound(self, part: Any, make: Any) -> Any:
        if not isinstance(part, Var):
            return plain(part)
        if (name := self._name(part)) not in self._values:
            self._values[name] = make()
        return self._values[name]

    def _tensors(self, part: Any, kind: str) -> Any:
        if not kind.startswith("List["):
            found = self._bound(part, self.arguments.tensor)
            if not isinstance(found, Value) or found.type.items:
                raise Impossible
            return found
        if isinstance(part, Var):
            return self._bound(part, lambda: self._tensors((Star(_ANY),), kind))
        if not isinstance(part, tuple):
            raise Impossible
        may_skip = "Optional" in kind and type(part) is not _Tensors
        if Star in map(type, part):
            for star in (item.item for item in part if type(item) is Star):
                if star.name in self._outline.aliases or self._is_linked(star.name):
                    raise Unprovable("its pattern has one run of tensors in two places")
            fixed = sum(type(item) is not Star for item in part)
            spare = self.arguments.length(int(not fixed), fixed, may_skip)
            part = self._spread(part, fixed + spare)
        found = tuple([self._list_item(item, may_skip) for item in part])
        tensors = [item for item in found if item is not None]
        if len(tensors) > LONGEST_LIST if "Optional" in kind else len(tensors) < len(found):
            raise Impossible
        return found

    def _is_linked(self, name: str) -> bool:
        return any(name in pnode.linked for pnode in self._outline.pnodes)

    def _list_item(self, part: Any, may_skip: bool) -> Any:
        def make() -> Value | None:
            return None if may_skip and self._path.choose(2) else self.arguments.tensor()

        found = self._bound(part, make)
        if found is not None and (not isinstance(found, Value) or found.type.items):
            raise Impossible
        return found

    def _parameter(
        self,
        part: Any,
        is_read: bool,
        parameter: Parameter,
        kind: str,
        meaning: str,
        given: dict[str, Any],
        rank: int,
    ) -> Any:
        """Where the pattern has a list of variables, any list is made: the matcher has the say."""
        is_list = type(part) is tuple and bool(names(part) or _ANY in walk(part))
        length = len(part) if is_list and Star not in map(type, part) else None
        is_read = is_read or is_list or (isinstance(part, Var) and part.name in self._outline.read)

        def make() -> Any:
            return self.arguments.parameter(parameter, kind, meaning, given, rank, length, is_read)

        found = make() if is_list else self._bound(part, make)
        if split_operands({"": found})[1] or not _may_be(found, kind):
            raise Impossible
        return found


class _Tensors(tuple[Any, ...]):
    """A list whose stars have been given their lengths."""


def _may_be(value: Any, kind: str) -> bool:
    if value is None:
        return kind.startswith("Optional[")
    if "ScalarType" in kind:
        return isinstance(value, str)
    return "List" in kind or not isinstance(value, tuple)


def fits_of(pnode: PatternNode, instance: Instance, context: Context) -> list[Bindings]:
    """The engine's matches of the p-node, less those in which a tensor is not the instance's."""
    term, found = instance.terms[pnode.owner], []
    for fit, links in match_pnode(_bare(pnode), Matched(term.signature(), pnode.owner), context):
        for (place, index), operand in () if pnode.pattern.takes_any_shape else links:
            known = instance.values.get(pnode.linked[place])
            if known is None or (index is not None and type(known) is not tuple):
                raise Unprovable("its pattern has one run of tensors in two places")
            if (known if index is None else known[index]) is not term.operands[operand]:
                break
        else:
            found += [exported(pnode, solution) for solution in pnode.solve(fit, context)]
    return found


@functools.lru_cache(maxsize=64)
def _bare(pnode: PatternNode) -> PatternNode:
    """Without its conditions, which would take cases for matches that are not the instance's."""
    # A property that must be false mostly only spares the search work.
    properties = {
        name: loosened(test, lambda _: False) if pnode.pattern.kwargs.get(name) is False else test
        for name, test in pnode.pattern.properties.items()
    }
    return replace(pnode, pattern=pnode.pattern.changed(properties=properties), clauses=[])


def matches(fits: Mapping[PatternNode, list[Bindings]], query: Query) -> Iterator[Bindings]:
    for parts in itertools.product(*map(fits.__getitem__, query.pnodes)):
        if (bindings := join(parts)) is not None:
            yield bindings
