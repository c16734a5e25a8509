"""One random call of an op that is meant to fit one p-node of a pattern."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from random import Random
from typing import Any

import torch
from torch._ops import OpOverload

from rewrite_engine.ir.dialect import REQUIRED, IllTyped
from rewrite_engine.ir.sizes import hint
from rewrite_engine.ir.terms import Value
from rewrite_engine.language.patterns import WILDCARD, OpPattern, Star, Var
from rewrite_engine.language.rule import RuleSet

from ...checking.calls import Scene, members
from ..ops import schemas, spelling
from ..ops.dialect import TorchDialect, plain, takes_numbers
from .arguments import ArgumentSource, Style
from .running import Computed, Leaf, computed
from .upstream import UpstreamSource

_KEEP_EARLIER = 0.9


@functools.cache
def _tagged_pointwise() -> list[str]:
    found = set()
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, variant = full_name.removeprefix("aten::").partition(".")
        if "::" not in name and not name.endswith("_") and "out" not in variant:
            op = getattr(schemas.packet(name), variant or "default", None)
            if op is not None and torch.Tag.pointwise in op.tags:
                found.add(name)
    return sorted(found)


@functools.cache
def _overloads(name: str) -> list[OpOverload]:
    # The overloads that are lowered to another op would never match under this name.
    return [op for op in schemas.overloads(name) if (name, op._overloadname) != ("view", "dtype")]


@functools.cache
def may_have_several_results(name: str) -> bool:
    returns = [op._schema.returns for op in _overloads(name)]
    return any(len(found) > 1 or "List" in str(found[0].type) for found in returns if found)


@functools.cache
def _kinds(op: OpOverload) -> dict[str, str]:
    return {
        key: "Operand" if takes_numbers(op) and kind == "Tensor" and key != "self" else kind
        for key, kind in schemas.kinds(op).items()
    }


class TorchCalls:
    def __init__(self, dialect: TorchDialect) -> None:
        self.dialect = dialect

    @staticmethod
    def members(name: str, rules: RuleSet) -> list[str]:
        return members(name, rules, {"pointwise": _tagged_pointwise})

    def may_have_several_results(self, name: str) -> bool:
        return may_have_several_results(name)

    def style(self, random: Random, is_small: bool, literals: Iterable[Any]) -> Style:
        return Style.draw(random, is_small, literals)

    def make(self, name: str, pattern: OpPattern, scene: Scene, has_past: bool) -> Computed:
        kind = UpstreamSource if has_past else ArgumentSource
        source = kind(scene.random, scene.style, scene.suggested, scene.shapes)
        builder = CallBuilder(source, scene.values, scene.aliases, scene.earlier)
        may_swap = name in self.dialect.rules.commutative and source.chance(0.2)
        made = builder.make(name, pattern, may_swap)
        return Computed(self.dialect.normalised(made), made.data)


class CallBuilder:
    """`values` holds what the pattern's variables stand for so far, and gains the new ones.

    `aliases` maps a variable to another that must have the same value. `earlier` is a call that
    served at this p-node before; most of its arguments are then kept.
    """

    def __init__(
        self,
        source: ArgumentSource,
        values: dict[str, Any],
        aliases: Mapping[str, str],
        earlier: Computed | None,
    ) -> None:
        self.source = source
        self.values = values
        self.aliases = aliases
        self.earlier = earlier

    def make(self, name: str, pattern: OpPattern, may_swap: bool) -> Computed:
        if name == "getitem":
            return self._item(pattern)
        if name in schemas.PSEUDO_OPS or not _overloads(name):
            raise IllTyped("torch cannot run it")
        overloads = _overloads(name)
        if self.earlier is not None:
            overloads = [o for o in overloads if schemas.variant_of(o) == self.earlier.op.variant]
        overloads = overloads or _overloads(name)
        shuffled = self.source.random.sample(overloads, len(overloads))
        fitting = (
            (op, found) for op in shuffled if (found := self._wanted(op, pattern)) is not None
        )
        op, wanted = next(fitting, (None, {}))
        if op is None:
            raise IllTyped("no overload takes these arguments")
        parameters = schemas.parameters(op)
        for part in wanted.values():
            self.source.operands += [tuple(map(hint, v.shape)) for v in self._known_tensors(part)]
        arguments = {}
        # Tensors come first, since the other arguments speak of their axes.
        for key, default, *_ in sorted(parameters, key=lambda parameter: not parameter.is_tensor):
            if key in wanted:
                arguments[key] = self._filled(wanted[key], name, key, _kinds(op)[key], default)
            elif default is REQUIRED or pattern.is_open:
                arguments[key] = self._drawn(name, key, _kinds(op)[key], default, None)
            else:
                arguments[key] = default
        keys = [parameter.name for parameter in parameters]
        ordered = [arguments[key] for key in keys]
        if may_swap and len(ordered) > 1 and all(isinstance(v, Value) for v in ordered[:2]):
            ordered[:2] = ordered[1::-1]
        return computed(op, dict(zip(keys, ordered, strict=True)))

    def _item(self, pattern: OpPattern) -> Computed:
        given = dict(zip(("self", "index"), pattern.args, strict=False)) | pattern.kwargs
        whole = next(self._known_tensors(given.get("self")), None)
        if not isinstance(whole, Computed) or not whole.type.items:
            raise IllTyped("its operand is not an op with several results")
        count = len(whole.type.items)
        index = given.get("index")
        index = self.values.get(index.name) if isinstance(index, Var) else index
        index = index % count if isinstance(index, int) else self.source.random.randrange(count)
        arguments = {"self": whole, "index": index}
        term = spelling.make_term("getitem", "", arguments, whole.type.items[index])
        return Computed(term, whole.data[index])

    def _wanted(self, op: OpOverload, pattern: OpPattern) -> dict[str, Any] | None:
        """What the pattern says of each argument, by name; `None` if the overload cannot fit."""
        parameters = schemas.parameters(op)
        keys = [parameter.name for parameter in parameters]
        given = pattern.args
        if pattern.step is not None:
            keys = [p.name for p in parameters if not p.keyword_only][pattern.step.arg_index :]
        elif Star in map(type, given):
            given = tuple([part for part in given if not isinstance(part, Star)])
            tensors = [p.name for p in parameters if p.is_tensor]
            if tensors and "List" in _kinds(op)[tensors[0]]:
                given, keys = (pattern.args,), tensors
            else:
                chosen = self.source.random.sample(tensors, min(len(given), len(tensors)))
                keys = sorted(chosen, key=tensors.index)
        wanted = dict(zip(keys, given, strict=False)) | pattern.kwargs
        plain_parts = tuple([wanted.get(p.name) for p in parameters if not p.is_tensor])
        return None if len(given) > len(keys) or any(self._known_tensors(plain_parts)) else wanted

    def _key(self, variable: Var) -> str:
        name = variable.name
        for _ in self.aliases:
            name = self.aliases.get(name, name)
        return name

    def _known_tensors(self, part: Any) -> Iterator[Value]:
        part = part.item if isinstance(part, Star) else part
        part = self.values.get(self._key(part)) if isinstance(part, Var) else part
        if isinstance(part, Value):
            yield part
        elif isinstance(part, tuple):
            for item in part:
                yield from self._known_tensors(item)

    def _filled(self, part: Any, op: str, key: str, kind: str, default: Any = REQUIRED) -> Any:
        if isinstance(part, Var):
            name = self._key(part)
            if name not in self.values or name == WILDCARD:
                self.values[name] = self._drawn(op, key, kind, default, part)
            return self.values[name]
        if not isinstance(part, tuple):
            return plain(part)
        item_kind = kind.removeprefix("Optional[").removeprefix("List[")
        item_kind = item_kind[: len(item_kind) - item_kind.count("]") + item_kind.count("[")]
        items: list[Any] = []
        for item in part:
            if not isinstance(item, Star):
                items.append(self._filled(item, op, key, item_kind))
                continue
            name = self._key(item.item)
            if name not in self.values or name == WILDCARD:
                count = self.source.random.choice([0, 1, 1, 2])
                drawn = [self.source.argument(op, key, item_kind) for _ in range(count)]
                self.values[name] = tuple(drawn)
            items += self.values[name]
        return tuple(items)

    def _drawn(self, op: str, key: str, kind: str, default: Any, variable: Var | None) -> Any:
        source = self.source
        if (
            self.earlier is not None
            and key in self.earlier.arguments
            and source.chance(_KEEP_EARLIER)
        ):
            old = self.earlier[key]
            if isinstance(old, Leaf) and old.type.number is None:
                dtype = source.style.dtype if "float" in old.dtype else old.dtype
                return source.leaf(tuple(old.data.shape), dtype, old.constant)
            if ("List" in kind) == isinstance(old, tuple) and not isinstance(old, Computed):
                return old
        if default is not REQUIRED and source.chance(0.6 if variable is None else 0.3):
            return default
        drawn = source.argument(op, key, kind, variable)
        is_weight = isinstance(drawn, Leaf) and source.suggested.reads_contents
        return self._telling(drawn) if is_weight and source.chance(0.6) else drawn

    def _telling(self, leaf: Leaf) -> Leaf:
        """A weight whose contents a condition may be waiting for."""
        random = self.source.random
        others = [v.data for v in self.values.values() if isinstance(v, Leaf) and v.constant]
        if others and self.source.chance(0.7):
            return Leaf(random.choice(others).clone(), True)
        numbers = [n for n in self.source.suggested.numbers if n in (0, 1) or "float" in leaf.dtype]
        return Leaf(random.choice([leaf.data, *[leaf.data * 0 + n for n in [0, *numbers]]]), True)
