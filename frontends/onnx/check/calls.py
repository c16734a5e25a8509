"""One random call of an ONNX op that is meant to fit one p-node of a pattern."""

import math
from collections.abc import Iterable
from random import Random
from typing import Any, NamedTuple

from rewrite_engine.ir.dialect import REQUIRED, IllTyped, Parameter
from rewrite_engine.ir.terms import Term, Type, split_operands
from rewrite_engine.language.evaluate import Declined
from rewrite_engine.language.patterns import WILDCARD, OpPattern, Star, Var
from rewrite_engine.language.rule import RuleSet

from ...checking.calls import Scene, Sizes, members
from ..ops import schemas
from ..ops.dialect import OnnxDialect
from .arguments import Arguments

_MOST_ELEMENTS = 1 << 16


class Style(NamedTuple):
    dtype: str
    extents: Sizes
    rank: int


class OnnxCalls:
    def __init__(self, dialect: OnnxDialect) -> None:
        self.dialect = dialect

    def members(self, name: str, rules: RuleSet) -> list[str]:
        return list(filter(self.dialect.op_name, members(name, rules, {})))

    def may_have_several_results(self, name: str) -> bool:
        return name == "Split" or (
            name in schemas.op_names() and schemas.newest(name).min_output > 1
        )

    def style(self, random: Random, is_small: bool, literals: Iterable[Any]) -> Style:
        # Equal extents hide shape errors and so show silent ones; distinct ones do the opposite.
        extents = [(2,), (3,), (2, 3, 4, 5), (2, 3, 4, 5), (4,), (2, 4, 6), (1, 2, 3), (1, 2, 4)]
        return Style(
            random.choice(["float32"] * 8 + ["float64", "int32", "int64"]),
            random.choice([(2,), (1, 2), (2, 3)] if is_small else extents),
            random.choice([1, 2, 2, 3] if is_small else [0, 1, 2, 2, 3, 3, 3, 4, 4, 4, 5]),
        )

    def make(self, name: str, pattern: OpPattern, scene: Scene, has_past: bool) -> Term:
        parameters = schemas.parameters(name)
        wanted, source = _wanted(name, pattern, scene.random), Arguments(name, scene)
        for key, part in wanted.items():
            known = _known(part, scene)
            source.given |= {key: known} if split_operands({key: known})[1] else {}
        # Tensors come first, since the other arguments speak of their axes.
        for parameter in sorted(parameters, key=lambda parameter: not parameter.is_tensor):
            if parameter.name in wanted:
                value = _filled(wanted[parameter.name], parameter, source)
            elif parameter.default is REQUIRED or pattern.is_open:
                value = source.draw(parameter)
            else:
                value = parameter.default
            source.given[parameter.name] = value
        try:
            term = self.dialect.build(name, (), source.given)
        except Declined:
            raise IllTyped("its shape is not known before it runs") from None
        types: tuple[Type, ...] = term.type.items or (term.type,)
        if any(math.prod(map(int, type.shape)) > _MOST_ELEMENTS for type in types):  # type: ignore[arg-type]
            raise IllTyped("its result is too large")
        return term


def _wanted(name: str, pattern: OpPattern, random: Random) -> dict[str, Any]:
    """What the pattern says of each argument, by name."""
    parameters, given = schemas.parameters(name), pattern.args
    keys = [parameter.name for parameter in parameters]
    named = {key: part for key, part in pattern.kwargs.items() if key in keys}
    if pattern.step is not None:
        keys = keys[pattern.step.arg_index :]
    elif Star in map(type, given):
        keys = [parameter.name for parameter in parameters if parameter.is_tensor]
        if _is_variadic(name):
            given = (given,)
        else:
            given = tuple([part for part in given if not isinstance(part, Star)])
            keys = sorted(random.sample(keys, min(len(given), len(keys))), key=keys.index)
    return dict(zip(keys, given, strict=False)) | named


def _is_variadic(name: str) -> bool:
    return name not in schemas.ENGINES_OWN and schemas.is_variadic(name)


def _key(variable: Var, scene: Scene) -> str:
    name = variable.name
    while name in scene.aliases:
        name = scene.aliases[name]
    return name


def _known(part: Any, scene: Scene) -> Any:
    if isinstance(part, tuple):
        return tuple([_known(item, scene) for item in part])
    part = part.item if isinstance(part, Star) else part
    is_bound = isinstance(part, Var) and part.name != WILDCARD
    return scene.values.get(_key(part, scene)) if is_bound else None


def _filled(part: Any, parameter: Parameter, source: Arguments, is_item: bool = False) -> Any:
    scene = source.scene
    if isinstance(part, Var | Star):
        variable = part.item if isinstance(part, Star) else part
        if (name := _key(variable, scene)) not in scene.values or name == WILDCARD:
            count = scene.random.choice([0, 1, 1, 2]) if isinstance(part, Star) else 1
            drawn = [
                source.item(parameter, variable) if is_item else source.draw(parameter, variable)
                for _ in range(count)
            ]
            scene.values[name] = tuple(drawn) if isinstance(part, Star) else drawn[0]
        return scene.values[name]
    if not isinstance(part, tuple):
        return part
    items: list[Any] = []
    for item in part:
        value = _filled(item, parameter, source, True)
        items += value if isinstance(item, Star) else [value]
        source.given[parameter.name] = (*source.given.get(parameter.name, ()), value)
    return tuple(items)
