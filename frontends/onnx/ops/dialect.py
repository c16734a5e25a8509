"""ONNX, as the engine's `Dialect`: names, schemas, and building typed terms."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from rewrite_engine.ir.dialect import REQUIRED, IllTyped, NumberForTensor, Parameter
from rewrite_engine.ir.sizes import Shape, Size, Symbol, product, quotient
from rewrite_engine.ir.terms import (
    Op,
    Term,
    Type,
    Value,
    Written,
    is_symbolic,
    split_operands,
    unary_op,
)
from rewrite_engine.language.as_given import GivenLeaf
from rewrite_engine.language.evaluate import Context, Declined
from rewrite_engine.language.matching import holds_tensor
from rewrite_engine.language.patterns import WILDCARD, Var
from rewrite_engine.language.rule import RuleSet
from rewrite_engine.layouts.permutations import permuted

from ...axes import counted_from_0
from ..graphs import RANDOM
from ..shapes.facts import Call, Fact
from ..shapes.inference import Inference
from ..tensors import Tensor, read
from . import schemas, spelling
from .reshapes import Reshape, reshape


class Results(NamedTuple):
    """A note on an op with several. Their number is no argument of an ONNX node."""

    number: int


def type_of(fact: Fact) -> Type:
    """Nothing is known to rules of an empty tensor, nor of one with a rare element type."""
    shape: Any = fact.shape
    if fact.dtype is None or fact.dtype not in schemas.DTYPES or shape is None or 0 in shape:
        return Type()
    return Type(shape, schemas.DTYPES[fact.dtype])


class OnnxDialect:
    tags = ()
    may_train = False
    can_fold = False
    """Only the conversions of constants are done ahead: a runtime does the rest."""
    setting: Hashable = None
    """Symbols, and what is known of them, are one model's own."""

    def __init__(
        self, rules: RuleSet, opset: int = schemas.NEWEST, inference: Inference | None = None
    ) -> None:
        self.rules = rules
        self.opset = opset
        self.inference = inference or Inference()
        self.nonzero: set[Symbol] = set()
        """Sizes that the graph cannot take as 0."""
        self.stores_weights = True
        self.weights: dict[int, Tensor] = {}
        """Those that can be read, by their place in the lowered graph."""
        self._roles_of = Context(rules, self).roles_of

    def op_name(self, op: object) -> str | None:
        if not isinstance(op, str):
            return None
        name = schemas.SAME_AS.get(op, op)
        return name if name in schemas.ENGINES_OWN or name in schemas.op_names() else None

    def respelled(self, name: str) -> str | None:
        return "view" if name in schemas.VIEWS else None

    def op_names(self, like: str) -> Collection[str]:
        return schemas.op_names() | set(schemas.ENGINES_OWN)

    def overloads(self, name: str) -> Sequence[Sequence[Parameter]]:
        return [schemas.parameters(name)] if self.op_name(name) else []

    def overload_names(self, name: str) -> Sequence[str]:
        return ()

    def has_several_results(self, name: str) -> Collection[bool]:
        if name in schemas.ENGINES_OWN:
            return {False}
        return {schemas.newest(name).min_output > 1, schemas.newest(name).max_output > 1}

    def written(
        self, name: str, overload: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Term:
        term = self.build(self.op_name(name) or name, args, kwargs)
        if name not in schemas.VIEWS or name in schemas.SAME_AS:
            return term
        params = split_operands(_with_types_fitted(name, _bound(name, args, kwargs)))[0]
        note = Written(Op(name, params))
        return Term(
            Op(term.name, term.op.params, term.op.variant, (note,)), term.operands, term.type
        )

    def parameters(self, op: Op) -> Sequence[Parameter]:
        return schemas.parameters(op.name)

    def contents(self, value: Value) -> Any:
        tensor = self.weights.get(value.node.origin) if isinstance(value, GivenLeaf) else None
        return None if tensor is None else read(tensor)

    def has_tag(self, op: Op, tag: str) -> bool:
        return False

    def reshape(self, before: Shape, after: Shape) -> Reshape | None:
        return reshape(before, after, self.opset, self.nonzero)

    def has_own_sizes(self, results: Iterable[Any], operands: Iterable[Any]) -> bool:
        """Whether the results' sizes depend on some node's result, but not through the operands."""
        symbols = self.inference.symbols
        unknown = symbols.unknowns(results) - symbols.unknowns(operands)
        return any(symbols.origins[symbol].value.producer() is not None for symbol in unknown)

    def literal(self, term: Term, name: str, value: Any) -> Any:
        """ONNX has no number among its operands, so one matches a constant of rank 0."""
        if holds_tensor(term[name]):
            return _as_operands(value)
        if type(value) in (int, float, bool) and type(term[name]) in (int, float):
            value = _like(term[name], value)
        return self._normal_axes(term, name, value)

    def normalised(self, term: Term) -> Term:
        """Axes mean what the op's description says. Without one, they stay as they were given."""
        params = {name: self._normal_axes(term, name, v) for name, v in term.op.params.items()}
        return Term(Op(term.name, params, term.op.variant, term.op.notes), term.operands, term.type)

    def _normal_axes(self, term: Term, name: str, value: Any) -> Any:
        description = self._roles_of(term.op)
        role = description and description.roles.get(name)
        if role not in ("axis", "reduced") or not term.operands:
            return value
        rank = term.operands[0].rank
        if value is None and role == "reduced":
            return tuple(range(rank))
        return counted_from_0(value, role, rank)

    def build(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], like: Op | None = None
    ) -> Term:
        """Declines an op that the model's opset lacks, and one whose shape only run time knows."""
        arguments, notes = _bound(name, args, kwargs), like.notes if like else ()
        if name in schemas.ENGINES_OWN:
            return _engines_own(name, arguments, notes)
        if name.startswith(RANDOM):
            raise IllTyped(f"`{name}` is random, so a rule cannot build it")
        arguments = _with_types_fitted(name, arguments)
        operands = split_operands(arguments)[1]
        rank = operands[0].rank if operands else 0
        if not any(isinstance(note, Results) for note in notes):
            notes += tuple([Results(n) for n in [_result_count(name, arguments)] if n > 1])
        count = next((note.number for note in notes if isinstance(note, Results)), 1)
        try:
            arguments = spelling.completed(name, arguments, rank)
            inputs, attributes = spelling.written(name, arguments, self.opset, rank)
            call = Call(name, self.opset, list(map(_fact, inputs)), attributes, count)
            facts = self.inference.results(call)
        except spelling.Unspelled:
            raise Declined from None
        except (IllTyped, TypeError, ValueError) as error:
            raise IllTyped(f"`{name}` cannot take {_shown(arguments)}: {error}") from None
        types = list(map(type_of, facts))
        if not all(type.dtype and None not in type.shape for type in types):
            raise Declined
        if self.has_own_sizes(
            [n for t in types for n in t.shape], [n for x in operands for n in x.shape]
        ):
            raise Declined
        if name in schemas.VIEWS:
            return _engines_own("view", {"self": operands[0], "size": types[0].shape}, notes)
        if name == "Expand":
            arguments["shape"] = types[0].shape
        params, operands = split_operands(arguments)
        return self.normalised(typed(Op(name, params, "", notes), operands, types))


def typed(op: Op, operands: tuple[Value, ...], results: Sequence[Type]) -> Term:
    """It is a constant if its operands are, and no size that it needs is symbolic."""
    is_constant = all(x.constant for x in operands) and not is_symbolic((*op.params.values(),))
    types = tuple([type._replace(constant=is_constant) for type in results])
    return Term(op, operands, Type(constant=is_constant, items=types) if types[1:] else types[0])


def _bound(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    parameters = schemas.parameters(name)
    given = dict(zip([p.name for p in parameters], args, strict=False)) | dict(kwargs)
    arguments = {p.name: given.get(p.name, p.default) for p in parameters}
    is_lacking = any(value is REQUIRED for value in arguments.values())
    if is_lacking or len(args) > len(parameters) or not given.keys() <= arguments.keys():
        raise IllTyped(f"`{name}` takes ({', '.join(arguments)}), not {_shown(given)}")
    return arguments


def _shown(arguments: Mapping[str, Any]) -> str:
    return f"({', '.join(f'{k}={v!r}' for k, v in arguments.items() if v is not None)})"


def _engines_own(name: str, arguments: dict[str, Any], notes: tuple[Hashable, ...]) -> Term:
    values: list[Any] = [*arguments.values(), None]
    x, second = values[:2]
    is_tensor = isinstance(x, Value) and bool(x.dtype) and type(second) is tuple
    if name == "permute" and is_tensor and sorted(second) == list(range(x.rank)):
        shape = permuted(x.shape, second)
        return Term(unary_op(name, "dims", second, notes), (x,), x.type.with_shape(shape))
    if name == "view" and is_tensor and all(isinstance(n, int | Size) for n in second):
        rest = quotient(product(x.shape), product([n for n in second if n != -1]))
        shape = tuple([rest or 0 if n == -1 else n for n in second])
        if second.count(-1) < 2 and product(shape) == product(x.shape):
            return Term(unary_op(name, "size", shape, notes), (x,), x.type.with_shape(shape))
    count = len(x.type.items) if isinstance(x, Value) else 0
    if name == "getitem" and type(second) is int and -count <= second < count:
        return item(x, second % count)
    if name == "Constant" and second in schemas.DATA_TYPES and type(x) in (int, float, bool):
        return _constant(x, second)
    raise IllTyped(f"`{name}` cannot take {_shown(arguments)}")


def item(whole: Value, index: int) -> Term:
    params, operands = split_operands({"self": whole, "index": index})
    return Term(Op("getitem", params), operands, whole.type.items[index])


def _constant(number: float, dtype: str) -> Term:
    kind = schemas.DATA_TYPES[dtype]
    if not kind or ("float" not in dtype and not _fits(number, kind)):
        raise NumberForTensor(f"{number!r} is no {dtype}")
    with np.errstate(over="ignore"):
        number = np.array(number).astype(kind.numpy()).item()
    type = Type((), schemas.DTYPES[kind], constant=True, number=number, stored=True)
    return Term(Op("Constant", {"value": number, "dtype": str(dtype)}), (), type)


def _fits(number: float, dtype: ir.DataType) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(np.array(number).astype(dtype.numpy()).item() == number)


def _as_operands(pattern: Any) -> Any:
    if type(pattern) in (int, float):
        return Var(WILDCARD, where=lambda found: _is_constant(found, pattern))
    return tuple(map(_as_operands, pattern)) if type(pattern) is tuple else pattern


def _is_constant(found: Any, number: float) -> bool:
    """Whether it is what the number becomes in its element type."""
    if not isinstance(found, Value) or found.type.number is None:
        return False
    if "float" not in found.dtype:
        return found.type.number == number
    return repr(found.type.number) == repr(_constant(number, found.dtype).type.number)


def _like(parameter: float, literal: float) -> Any:
    if isinstance(parameter, float):
        return schemas.plain(float(literal))
    return int(literal) if isinstance(literal, bool) else literal


def _with_types_fitted(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """A number among the operands becomes a constant of the element type of its fellows."""
    schema, fitted = schemas.newest(name), dict(arguments)
    kinds = {formal.name: formal.type_str for formal in schema.inputs}
    dtypes = {k: [x.dtype for x in split_operands({"": arguments[k]})[1]] for k in kinds}

    def operand(value: Any, key: str) -> Any:
        if type(value) is tuple and schemas.is_variadic(name):
            return tuple([operand(part, key) for part in value])
        if type(value) is tuple and name in schemas.VIEWS:
            return np.array(value, np.int64)
        if type(value) not in (int, float, bool):
            return value
        fellows = [dtype for k in kinds if kinds[k] == kinds[key] for dtype in dtypes[k]]
        own = {int: "int64", float: "float32", bool: "bool"}[type(value)]
        return _constant(value, fellows[0] if fellows else own)

    for parameter in schemas.parameters(name):
        value, formal = arguments[parameter.name], schema.attributes.get(parameter.name)
        if parameter.is_tensor:
            fitted[parameter.name] = operand(value, parameter.name)
        elif formal is not None and type(value) in (int, float, bool):
            is_float = schemas.kind_of(formal) == ir.AttributeType.FLOAT
            fitted[parameter.name] = _like(0.0 if is_float else 0, value)
    return fitted


def _result_count(name: str, arguments: Mapping[str, Any]) -> int:
    if name == "Split":
        return len(arguments["split"] or ()) or arguments["num_outputs"] or 1
    return max(schemas.newest(name).min_output, 1)


def _fact(value: Any) -> Fact | None:
    if isinstance(value, np.ndarray):
        own = ir.DataType.INT64 if value.dtype == object else ir.DataType.from_numpy(value.dtype)
        return Fact(own, value.shape, value)
    if not isinstance(value, Value):
        if value is not None:
            raise IllTyped(f"{value!r} is no tensor")
        return None
    dtype, number = schemas.DATA_TYPES.get(value.dtype), value.type.number
    content = None if number is None or not dtype else np.array(number, dtype.numpy())
    return Fact(dtype, value.shape, content)
