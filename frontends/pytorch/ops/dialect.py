"""ATen, as the engine's `Dialect`: names, schemas, and building typed terms."""

import functools
import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode

from rewrite_engine.errors import first_line
from rewrite_engine.ir.dialect import IllTyped, NumberForTensor, Parameter
from rewrite_engine.ir.sizes import Size, product
from rewrite_engine.ir.terms import Op, Term, Type, Value, Written, split_operands, unary_op
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.rule import RuleSet

from . import axes, fakes, schemas, spelling
from .ahead import ahead_of_new, with_ahead
from .natures import is_pure
from .symbols import Symbols

_NUMBERS = (bool, int, float, complex, Size)
_SIZES = frozenset([int, Size])


class TorchDialect:
    tags = ("pointwise",)

    def __init__(
        self, rules: RuleSet, symbols: Symbols | None = None, mode: FakeTensorMode | None = None
    ) -> None:
        self.rules = rules
        self._roles_of = Context(rules, self).roles_of
        self.symbols = symbols or Symbols((), {})
        self._mode = mode
        self.can_fold = self.stores_weights = self.prices_constants = True
        """The last is false where the caller or a back end will fold what is left."""
        self.may_train = True
        self.weight_of: Callable[[Any], torch.Tensor | None] = lambda _: None
        """For a leaf of the graph as given."""
        self._types: dict[Any, Type] = {}

    @functools.cached_property
    def mode(self) -> FakeTensorMode:
        return self._mode or FakeTensorMode()

    @functools.cached_property
    def blanks(self) -> fakes.Blanks:
        return fakes.Blanks(self.mode)

    @property
    def setting(self) -> Hashable:
        """What torch knows of a symbolic size is one graph's own."""
        folding = self.can_fold, self.stores_weights, self.prices_constants, self.may_train
        return None if self.symbols.sources else (torch.get_default_dtype(), *folding)

    def op_name(self, op: object) -> str | None:
        if op in ("permute", "view"):
            return str(op)
        name = "getitem" if op is operator.getitem else schemas.find_name(op)
        return name and spelling.plain_name(name)

    def respelled(self, name: str) -> str | None:
        return spelling.RESPELLED.get(name)

    def op_names(self, like: str) -> Collection[str]:
        names = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
        return {name.removeprefix("aten::") for name in names} | set(schemas.PSEUDO_OPS)

    def overloads(self, name: str) -> Sequence[Sequence[Parameter]]:
        if name in schemas.PSEUDO_OPS:
            return [schemas.PSEUDO_OPS[name]]
        return [schemas.parameters(op) for op in schemas.overloads(name)]

    def overload_names(self, name: str) -> Sequence[str]:
        return list(map(schemas.variant_of, schemas.overloads(name)))

    def has_several_results(self, name: str) -> Collection[bool]:
        returns = [op._schema.returns for op in schemas.overloads(name)]
        return {len(own) > 1 or any("List" in str(one.type) for one in own) for own in returns}

    def parameters(self, op: Op) -> Sequence[Parameter]:
        return schemas.PSEUDO_OPS.get(op.name) or schemas.parameters(target_of(op))

    def contents(self, value: Value) -> Any:
        with fakes.for_real(), torch.no_grad():
            tensor = self._contents(value)
            if not isinstance(tensor, torch.Tensor) or not fakes.has_data(tensor):
                return None
            # numpy lacks bfloat16 and the like, and float32 holds them exactly.
            is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
            return (tensor.float() if is_narrow else tensor).numpy(force=True)

    def _contents(self, value: Value) -> Any:
        if not value.constant:
            return None
        if not isinstance(value, Term):
            return self.weight_of(value)
        operands = list(map(self._contents, value.operands))
        is_known = all(operand is not None for operand in operands)
        return run_op(value.op, operands) if is_known and "empty" not in value.name else None

    def has_tag(self, op: Op, tag: str) -> bool:
        return op.name not in schemas.PSEUDO_OPS and torch.Tag.pointwise in target_of(op).tags

    def literal(self, term: Term, name: str, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return schemas.DTYPES[value]
        return axes.normal_axes(term, self._roles_of(term.op), name, value)

    def normalised(self, term: Term) -> Term:
        """Axes mean what the op's description says. Without one, they stay as they were given."""
        return axes.with_normal_axes(term, self._roles_of(term.op))

    def build(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], like: Op | None = None
    ) -> Term:
        notes = tuple([note for note in like.notes if type(note) is not Written]) if like else ()
        if name in ("permute", "view") and len(args) == 2 and not kwargs:
            quick = _conversion(name, args[0], args[1], notes)
            if quick is not None:
                return quick
        if name in schemas.PSEUDO_OPS:
            return _item(name, args, kwargs)
        candidates = schemas.overloads(name)
        if like is not None:
            candidates.sort(key=lambda op: schemas.variant_of(op) != like.variant)
        return self._first_fit(name, candidates, args, kwargs, notes)[0]

    def written(
        self, name: str, overload: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Term:
        known = schemas.overloads(schemas.find_name(name) or name)
        candidates = [op for op in known if overload in ("", schemas.variant_of(op))]
        term, op, arguments = self._first_fit(name, candidates, args, kwargs, ())
        params, operands = split_operands(arguments)
        if operands != term.operands:
            raise IllTyped(f"`{name}` cannot be written as it is, since it reads only a type")
        note = Written(Op(schemas.name_of(op), params, schemas.variant_of(op)))
        return Term(Op(term.name, term.op.params, term.op.variant, (note,)), operands, term.type)

    def _first_fit(
        self,
        name: str,
        candidates: list[OpOverload],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        notes: tuple[Hashable, ...],
    ) -> tuple[Term, OpOverload, dict[str, Any]]:
        bound = [(op, schemas.bind(schemas.parameters(op), args, kwargs)) for op in candidates]
        fitting = [(op, arguments) for op, arguments in bound if arguments is not None]
        for op, arguments in fitting:
            if all(_accepts(op, key, value) for key, value in arguments.items()):
                arguments = {key: plain(value) for key, value in arguments.items()}
                if not is_pure(op, arguments):
                    raise IllTyped(f"`{name}` writes or is random, so a rule cannot build it")
                type = self.infer(op, arguments)
                term = self.normalised(spelling.normal_term(op, arguments, type, notes))
                if term.constant and self.prices_constants:
                    ahead = ahead_of_new(term, self.has_tag(term.op, "pointwise"), self.can_fold)
                    term.type = with_ahead(term.type, ahead)
                return term, op, arguments
        given = ", ".join([*map(repr, args), *(f"{k}={v!r}" for k, v in kwargs.items())])
        lacks_tensor = any(
            p.is_tensor and not split_operands({"": arguments[p.name]})[1]
            for op, arguments in fitting
            for p in schemas.parameters(op)
            if not _accepts(op, p.name, arguments[p.name])
        )
        raise (NumberForTensor if lacks_tensor else IllTyped)(f"`{name}` cannot take ({given})")

    def infer(self, op: OpOverload, arguments: dict[str, Any]) -> Type:
        params, operands = split_operands(arguments)
        key = (op, repr(params), *[operand.type[:3] for operand in operands])
        if key not in self._types:
            args, kwargs = schemas.unbind(op, {k: self._fake(v) for k, v in arguments.items()})
            try:
                with fakes.faking(self.mode), fakes.quiet():
                    self._types[key] = self.symbols.type(op(*args, **kwargs))
            except Exception as error:
                reason = first_line(error)
                raise IllTyped(
                    f"`{op}` cannot take {tuple(arguments.values())}: {reason}"
                ) from None
        return self._types[key]

    def _fake(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._fake, value))
        if isinstance(value, Value):
            return self.fake(value.type)
        return self.symbols.symint(value) if isinstance(value, Size) else value

    def fake(self, type: Type) -> Any:
        """A fresh, contiguous fake value of this type."""
        if type.items:
            return [self.fake(item) for item in type.items]
        shape = [*map(self.symbols.symint, type.shape)] if self.symbols.sources else type.shape
        return self.blanks.contiguous(shape, schemas.TORCH_DTYPES[type.dtype], type.device)


def target_of(op: Op) -> OpOverload:
    return schemas.overload(op.name.partition(".")[0], op.variant)


def run_op(op: Op, operands: Sequence[Any]) -> Any:
    if op.name == "view":
        return operands[0].reshape(op.params["size"])
    if op.name == "getitem":
        return operands[0][op.params["index"]]
    args, kwargs = schemas.unbind(target_of(op), op.arguments(operands))
    return target_of(op)(*args, **kwargs)


def plain(value: Any) -> Any:
    """A parameter as terms hold it."""
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    return schemas.DTYPES[value] if isinstance(value, torch.dtype) else value


def _conversion(name: str, x: Any, sizes: Any, notes: tuple[Any, ...]) -> Term | None:
    """Most terms are permutes and views in normal form, which need no help from torch."""
    if not isinstance(x, Value) or not x.dtype or type(sizes) is not tuple:
        return None
    if not _SIZES.issuperset(map(type, sizes)):
        return None
    shape = x.type.shape
    if name == "permute":
        if set(sizes) != set(range(len(shape))) or len(sizes) != len(shape):
            return None
        parameter, shape = "dims", tuple([shape[axis] for axis in sizes])
    elif -1 not in sizes and product(sizes) == product(shape):
        parameter, shape = "size", sizes
    else:
        return None
    return Term(unary_op(name, parameter, sizes, notes), (x,), x.type.with_shape(shape))


def _item(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Term:
    arguments = schemas.bind(schemas.PSEUDO_OPS[name], args, kwargs) or {}
    whole, index = arguments.get("self"), arguments.get("index")
    items = whole.type.items if isinstance(whole, Value) else ()
    if not isinstance(index, int) or not -len(items) <= index < len(items):
        raise IllTyped(f"`{name}` cannot take {tuple(arguments.values())}")
    return spelling.make_term(name, "", {"self": whole, "index": index % len(items)}, items[index])


def _accepts(op: OpOverload, name: str, value: Any) -> bool:
    return _is_of_kind(schemas.kinds(op)[name], value, takes_numbers(op) and name != "self")


@functools.cache
def takes_numbers(op: OpOverload) -> bool:
    """Export writes `add(x, 1)` with the overload for two tensors."""
    return op.namespace == "aten" and torch._C._should_allow_numbers_as_tensors(schemas.name_of(op))


def _is_of_kind(kind: str, value: Any, or_number: bool) -> bool:
    if kind.startswith("Optional["):
        return value is None or _is_of_kind(kind[9:-1], value, or_number)
    if kind.startswith("List["):
        items = value if isinstance(value, tuple) else (value,) if "ensor" not in kind else None
        return items is not None and all(_is_of_kind(kind[5:-1], item, False) for item in items)
    if kind == "Tensor":
        return isinstance(value, Value) or (or_number and isinstance(value, _NUMBERS))
    if kind in ("int", "SymInt"):
        return isinstance(value, int | Size) and not isinstance(value, bool)
    if kind in ("number", "float", "bool"):
        return isinstance(value, bool if kind == "bool" else _NUMBERS)
    if kind == "ScalarType":
        return isinstance(value, torch.dtype) or value in schemas.TORCH_DTYPES
    return isinstance(value, str) if kind == "str" else not isinstance(value, Value | tuple | None)
