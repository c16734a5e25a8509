"""A `Dialect` whose ops a user declares. Its terms all have one type."""

import numbers
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from rewrite_engine.ir.dialect import REQUIRED, IllTyped, Parameter
from rewrite_engine.ir.terms import DType, Op, Term, Type, Value, split_operands

TERM = Type((), DType("term"))
ANY_OP = "any_op"


class DeclaredDialect:
    tags = (ANY_OP,)
    setting: Hashable = None
    can_fold = stores_weights = may_train = False

    def __init__(self) -> None:
        self.ops: dict[str, tuple[Parameter, ...]] = {}

    def op_name(self, spelling: object) -> str | None:
        name = getattr(spelling, "__name__", spelling)
        return name if isinstance(name, str) and name in self.ops else None

    def respelled(self, name: str) -> str | None:
        return None

    def op_names(self, like: str) -> Collection[str]:
        return self.ops

    def overloads(self, name: str) -> Sequence[Sequence[Parameter]]:
        return [self.ops[name]]

    def overload_names(self, name: str) -> Sequence[str]:
        return ()

    def has_several_results(self, name: str) -> Collection[bool]:
        return {False}

    def parameters(self, op: Op) -> Sequence[Parameter]:
        return self.ops.get(op.name, ())

    def contents(self, value: Value) -> Any:
        return None

    def has_tag(self, op: Op, tag: str) -> bool:
        return op.name in self.ops

    def normalised(self, term: Term) -> Term:
        return term

    def literal(self, term: Term, name: str, value: Any) -> Any:
        return value

    def build(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], like: Op | None = None
    ) -> Term:
        defaults = {parameter.name: parameter.default for parameter in self.ops[name]}
        given = dict(zip(defaults, args, strict=False))
        arguments = defaults | given | dict(kwargs)
        is_misfit = (
            len(given) < len(args) or len(arguments) > len(defaults) or given.keys() & kwargs
        )
        if is_misfit or any(value is REQUIRED for value in arguments.values()):
            raise IllTyped(f"`{name}` takes ({', '.join(defaults)})")
        for parameter in self.ops[name]:
            _check(name, parameter, arguments[parameter.name])
        params, operands = split_operands(arguments)
        return Term(Op(name, params), operands, TERM)

    def written(
        self, name: str, overload: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Term:
        return self.build(name, args, kwargs)


def _check(op: str, parameter: Parameter, value: Any) -> None:
    place, is_list = f"`{parameter.name}` of `{op}`", isinstance(value, list | tuple)
    if not parameter.is_tensor:
        if not _is_literal(value):
            raise IllTyped(f"{place} is a number, a text, None or a list of those, not {value!r}")
    elif is_list != parameter.is_list:
        raise IllTyped(
            f"{place} is a {'list of terms' if parameter.is_list else 'term'}, not {value!r}"
        )
    elif not all(isinstance(item, Value) for item in (value if is_list else [value])):
        raise IllTyped(f"{place} takes a term, not {value!r}")


def _is_literal(value: Any) -> bool:
    """Ops are told apart by how their parameters print."""
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    return value is None or isinstance(value, str | numbers.Number)
