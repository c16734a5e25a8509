"""A case with the solver's numbers in it, as real tensors."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from rewrite_engine.ir.dialect import IllTyped
from rewrite_engine.ir.terms import Op, Term, Value, split_operands
from rewrite_engine.proofs.integers import Integer, polynomial
from rewrite_engine.proofs.meanings import MOVERS
from rewrite_engine.proofs.polynomials import Polynomial, value_of, variables
from rewrite_engine.proofs.unknowns import AnyDType, Flag, Opaque, is_open

from ...checking.calls import Suggestions
from ...checking.instances import Instance
from ..check.running import MAX_ELEMENTS, Computed, Leaf, computed
from ..ops import schemas, spelling
from ..ops.dialect import TorchDialect, target_of
from .cases import Case


class Replay:
    """Raises `IllTyped` where torch does not take the instance."""

    def __init__(self, case: Case, solution: Mapping[int, int], dialect: TorchDialect) -> None:
        self._case, self._solution, self._dialect = case, solution, dialect
        self._made: dict[int, Any] = {}
        self._random = torch.Generator().manual_seed(0)
        self._indices = {x for term in case.instance.terms.values() for x in _index_inputs(term)}

    def instance(self) -> Instance:
        symbolic = self._case.instance
        terms, values = (
            {name: self._real(value) for name, value in own.items()}
            for own in (symbolic.terms, symbolic.values)
        )
        return Instance(Suggestions(), terms, values)

    def _number(self, p: Polynomial) -> int:
        p = self._case.dialect.facts.normal(p)
        return value_of(p, {variable: self._solution.get(variable, 1) for variable in variables(p)})

    def _real(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._real, value))
        if type(value) is Integer:
            return self._number(polynomial(value))
        if type(value) is Opaque:
            return value.root.example
        if type(value) is AnyDType:
            return self._once(value.root, self._dtype)
        if not isinstance(value, Value):
            return value
        return self._once(value, self._term if isinstance(value, Term) else self._leaf)

    def _once(self, value: Any, make: Any) -> Any:
        if id(value) not in self._made:
            self._made[id(value)] = make(value)
        return self._made[id(value)]

    def _dtype(self, dtype: AnyDType) -> Any:
        taken = [self._made.get(id(other)) for other in dtype.unlike]
        return next((option for option in dtype.options if option not in taken), dtype.options[0])

    def _leaf(self, leaf: Value) -> Leaf:
        shape = () if is_open(leaf.type) else self._real(leaf.shape)
        dtype = schemas.TORCH_DTYPES[self._real(leaf.dtype)]
        if (count := torch.Size(shape).numel()) > MAX_ELEMENTS:
            raise IllTyped(f"a tensor of shape {list(shape)} is too large to run")
        if leaf.type.number is not None:
            data = torch.tensor(self._real(leaf.type.number))
        elif leaf in self._indices:
            data = torch.zeros(count)
            for source, offset, index in self._case.comparison.indices:
                if source is leaf:
                    data[self._number(offset)] = self._real(index)
        else:
            data = torch.randperm(count, generator=self._random) + 1
            if dtype.is_floating_point or dtype.is_complex:
                data = (data - torch.rand((), generator=self._random)) / count * 6 - 2
            data = data % 2 if dtype is torch.bool else data + len(self._made) * (count < 2)
        real = Leaf(data.to(dtype).reshape(shape), _is_set(leaf.constant))
        flags = {key: _is_set(getattr(leaf.type, key)) for key in ("stored", "sealed")}
        number = None if leaf.type.number is None else real.type.number
        real.type = real.type._replace(**flags, number=number)  # type: ignore[arg-type]
        return real

    def _term(self, term: Term) -> Computed:
        arguments = {name: self._real(value) for name, value in term.arguments.items()}
        if term.name == "getitem":
            whole, index = arguments["self"], arguments["index"]
            if index >= len(whole.type.items):
                raise IllTyped("it has fewer results")
            item = spelling.make_term("getitem", "", arguments, whole.type.items[index])
            return Computed(item, whole.data[index])
        made = computed(target_of(term.op), arguments)
        real = Computed(self._dialect.normalised(made), made.data)
        real.op = Op(real.name, real.op.params, real.op.variant, term.op.notes)
        return real


def _index_inputs(value: Value, is_index: bool = False) -> Iterator[Value]:
    if not isinstance(value, Term):
        yield from [value] * is_index
        return
    domains = MOVERS[value.name].domains if value.name in MOVERS else {}
    for key, argument in value.arguments.items():
        for operand in split_operands({key: argument})[1]:
            yield from _index_inputs(operand, is_index or domains.get(key) == "indices")


def _is_set(flag: Any) -> bool:
    return bool(flag.value if type(flag) is Flag else flag)
