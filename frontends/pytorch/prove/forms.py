"""The kinds of call that a p-node can match. A proof goes through each."""

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode

from rewrite_engine.ir.dialect import REQUIRED
from rewrite_engine.ir.terms import OPERAND, Op, Term
from rewrite_engine.language.evaluate import ANY_TENSOR, Context
from rewrite_engine.language.matching import op_fits
from rewrite_engine.language.patterns import Call, Let, Star, names, walk
from rewrite_engine.language.query import PatternNode, Query
from rewrite_engine.language.rule import Description
from rewrite_engine.proofs.meanings import MOVERS
from rewrite_engine.proofs.paths import Unprovable
from rewrite_engine.rules.core.properties import has, op_name

from ..check.calls import TorchCalls
from ..ops import fakes, schemas, spelling
from ..ops.dialect import takes_numbers

_KNOWS_NO_OP = ("rewrite_engine.rules.core", "rewrite_engine.layouts", "rewrite_engine.language")
_KNOWS_NO_OP += ("rewrite_engine.ir", "_operator")  # type: ignore[assignment]


class StandIn(str):
    """The name of one member of a family, for all that have its roles. No other op is this one."""

    description: Description | None
    commutes: bool


class Form(NamedTuple):
    name: str
    op: OpOverload | None
    """`None` for `getitem`."""
    absent: frozenset[str] = frozenset()
    """The places for a tensor that hold `None` or a number."""


class ProofContext(Context):
    def descriptions(self, op: Op) -> list[Description | None]:
        """Those that may apply to some call. `None` stands for a call that is held in place."""
        found: list[Description | None] = []
        for description in self._known(op).descriptions:
            found.append(description if description.roles else None)
            if not description.clauses:
                break
        return list(dict.fromkeys(found)) or [None]

    def in_conditions(self, op: Op) -> list[str]:
        """The arguments that decide which description applies."""
        own = () if type(op.name) is StandIn else self._known(op).descriptions
        return names(tuple([description.clauses for description in own]))

    def description(self, term: Term) -> Description | None:
        name = term.op.name
        return name.description if type(name) is StandIn else super().description(term)

    def roles_of(self, op: Op) -> Description | None:
        return op.name.description if type(op.name) is StandIn else super().roles_of(op)


def is_looked_into(pnode: PatternNode, query: Query) -> bool:
    """Whether a function that may tell ops apart, or read any argument, may be given this op."""
    clauses = [*query.clauses, *[clause for own in query.pnodes for clause in own.clauses]]
    parts = list(walk((query.rule.output, *clauses)))
    aliases = {pnode.owner}
    for part in parts:
        if isinstance(part, Let) and aliases.intersection(names(part.value)):
            aliases.update(names(part.pattern))
    calls = [part for part in parts if isinstance(part, Call) and aliases & {*names(part)}]
    functions = [*pnode.pattern.properties.values(), *[call.function for call in calls]]
    return (
        query.rule.reads_graph
        or any(
            function in (op_name, has) or not str(function.__module__).startswith(_KNOWS_NO_OP)
            for function in functions
        )
        or any(call.spelling == "{}[{}]" and names(call.args[0]) == [pnode.owner] for call in calls)
    )


def forms_of(
    pnode: PatternNode, query: Query, context: ProofContext, calls: TorchCalls
) -> list[Form]:
    if pnode.pattern.step is not None:
        raise Unprovable("its pattern is a chain of `OpStep`s")
    is_split = any(pnode.owner in s.nested and s.pattern.op == ("getitem",) for s in query.pnodes)
    is_blind = not is_looked_into(pnode, query)
    found: dict[Hashable, Form] = {}
    for spelled in pnode.pattern.op:
        members = calls.members(spelled, context.rules)
        for name in members:
            if name == "getitem" and not is_split:
                found[name] = Form(name, None)
            elif name in schemas.PSEUDO_OPS and not is_split:
                raise Unprovable(f"`{name}` has no meaning given")
            for form in _forms(name, is_split):
                op = bare_op(form)
                if not op_fits(pnode, op, context):
                    continue
                if name in MOVERS or members == [spelled] or not is_blind:
                    found[form] = form
                    continue
                for description in context.descriptions(op):
                    stand_in = StandIn(name)
                    stand_in.description = description
                    stand_in.commutes = name in context.rules.commutative and _has_places(pnode)
                    own = form._replace(name=stand_in)
                    found.setdefault(_likeness(own, pnode, context), own)
    return list(found.values())


def _forms(name: str, is_split: bool) -> Iterator[Form]:
    for op in [] if name in schemas.PSEUDO_OPS else schemas.overloads(name):
        results = [str(result.type) for result in op._schema.returns]
        is_several = len(results) > 1 or results == ["List[Tensor]"]
        if not results or not all("Tensor" in result for result in results):
            continue
        if spelling.term_name(op) != name or op._overloadname == "dtype" or op._schema.is_mutable:
            continue
        optional = [
            key
            for key, kind in schemas.kinds(op).items()
            if kind == "Optional[Tensor]"
            or (kind == "Tensor" and takes_numbers(op) and key != "self")
        ]
        for count in range(len(optional) + 1 if is_several or not is_split else 0):
            for absent in itertools.combinations(optional, count):
                yield Form(name, op, frozenset(absent))


def bare_op(form: Form) -> Op:
    assert form.op is not None
    return Op(form.name, {"self": OPERAND}, schemas.variant_of(form.op))


def _has_places(pnode: PatternNode) -> bool:
    return bool(pnode.pattern.args) and Star not in map(type, pnode.pattern.args)


def _likeness(form: Form, pnode: PatternNode, context: ProofContext) -> Hashable:
    """Equal for calls that neither the pattern nor the layout functions can tell apart."""
    assert form.op is not None and type(form.name) is StandIn
    description, kinds, pattern = form.name.description, schemas.kinds(form.op), pnode.pattern
    roles = description.roles if description else {}
    placed, others = [], []
    for place, parameter in enumerate(schemas.parameters(form.op)):
        name, kind = parameter.name, kinds[parameter.name]
        is_tensor = parameter.is_tensor and name not in form.absent
        role = roles.get(name, roles.get(ANY_TENSOR, "") if is_tensor else "")
        entry = is_tensor, role, "List" in kind, "Optional" in kind and not is_tensor
        if name in pattern.kwargs or (_has_places(pnode) and place < len(pattern.args)):
            placed.append((name in pattern.kwargs and name, entry, kind))
        elif is_tensor or role not in ("", "fixed") or not pattern.is_open:
            is_needed = parameter.default is REQUIRED and not pattern.is_open
            others += [(entry, is_needed)] * bool(is_tensor or role or is_needed)
    weights = sorted({role for role in roles.values() if "_by_" in role or role == "per_feature"})
    results = [str(result.type) for result in form.op._schema.returns]
    return repr((
        (placed, sorted(others), weights, "spatial" in roles.values(), form.name.commutes),
        "::" in form.name,
        (results, description and description.results, keeps_rank(bare_op(form), context)),
        _names_axes(roles) and ("keepdim" in kinds, dropped_axes(form.op, description)),
    ))  # fmt: skip


def _names_axes(roles: Any) -> bool:
    return not {"axis", "reduced"}.isdisjoint(roles.values())


def keeps_rank(op: Op, context: Context) -> bool:
    families = context.names_of(op)
    return "keeps_rank" in families or ("::" in op.name and "any_rank" not in families)


@functools.cache
def dropped_axes(op: OpOverload, description: Description | None) -> Sequence[bool]:
    """Whether the results lack the axes that the op names: one call says so, or either may be."""
    roles = description.roles if description else {}
    if "keepdim" in (kinds := schemas.kinds(op)) or not _names_axes(roles):
        return (False,)
    for text in ("sum", "add"):
        with contextlib.suppress(Exception), fakes.faking(FakeTensorMode()), fakes.quiet():
            arguments: dict[str, Any] = {}
            for name, default, *_ in schemas.parameters(op):
                if roles.get(name) in ("axis", "reduced"):
                    arguments[name] = (0,) if "List" in kinds[name] else 0
                elif default is REQUIRED:
                    arguments[name] = _any_argument(name, kinds[name], text)
            args, kwargs = schemas.unbind(op, arguments)
            result = op(*args, **kwargs)
            results = result if isinstance(result, list | tuple) else [result]
            return tuple({tensor.dim() < 2 for tensor in results})
    return False, True


def _any_argument(name: str, kind: str, text: str) -> Any:
    if "Tensor" in kind:
        tensor = torch.empty(2, 2, dtype=torch.int64 if "index" in name else torch.float32)
        return (tensor,) if "List" in kind else tensor
    return {"bool": False, "float": 1.0, "str": text}.get(kind, (1,) if "List" in kind else 1)
