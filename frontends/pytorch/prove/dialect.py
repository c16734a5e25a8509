"""ATen over unknown sizes: the terms of one path, with their types and their meanings."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn

from torch._ops import OpOverload

from rewrite_engine.ir.dialect import IllTyped
from rewrite_engine.ir.terms import OPERAND, DType, Op, Term, Type, Value, split_operands
from rewrite_engine.language.matching import commutes
from rewrite_engine.language.rule import RuleSet
from rewrite_engine.proofs.facts import Facts
from rewrite_engine.proofs.helpers import Memo
from rewrite_engine.proofs.integers import single, unknown_integer
from rewrite_engine.proofs.meanings import MOVERS, Movement, Symmetry, require
from rewrite_engine.proofs.paths import Path, TooEarly, Unprovable
from rewrite_engine.proofs.unknowns import (
    DTYPES,
    AnyDType,
    Flag,
    OpenShape,
    is_open,
    is_surely_same,
    type_of,
)
from rewrite_engine.rules.aten import movers, shapes
from rewrite_engine.rules.core.symmetry import LEAST_RANKS, Reading

from ..ops import schemas, spelling
from ..ops.dialect import TorchDialect, target_of
from .forms import ProofContext, StandIn, dropped_axes, keeps_rank

INDEX_DTYPES = ("int64", "int32")


class _Untyped:
    def _refuse(self, *_: Any) -> NoReturn:
        raise TooEarly

    __getattr__ = __getitem__ = __eq__ = __hash__ = __bool__ = __repr__ = _refuse


_UNTYPED: Any = _Untyped()


class SymbolicDialect(TorchDialect):
    """It builds terms as `TorchDialect` does, but takes their types from the ops' meanings."""

    def __init__(self, rules: RuleSet, path: Path, highest_rank: int, is_rough: bool) -> None:
        self.rules, self.path, self.facts = rules, path, Facts(path, is_rough)
        self.context = ProofContext(rules, self, Memo(), Memo())  # type: ignore[arg-type]
        self._roles_of = self.context.roles_of
        self.can_fold, self.stores_weights, self.may_train = (Flag(path) for _ in range(3))  # type: ignore[assignment]
        self.prices_constants = False
        self.highest_rank = highest_rank
        self.resolve: Callable[[Value], Value] = lambda value: value
        self.assumed: set[str] = set()
        """What has been taken for granted, in the verdict's words."""
        self._movements: dict[Term, list[Movement] | None] = {}
        self._latest: list[Movement] | None = None
        """Those of the call that is being built."""
        self._symmetries: dict[Term, Symmetry] = {}
        self._unknowns: list[tuple[Callable[[], Any], Any]] = []

    def contents(self, value: Value) -> Any:
        raise Unprovable("it reads the contents of a constant")

    def leaf(self, shape: tuple[Any, ...] | OpenShape) -> Value:
        constant: Any = Flag(self.path)
        stored: Any = Flag(self.path, [constant, Flag(self.path)])
        sealed: Any = Flag(self.path)
        dtype = AnyDType(self.path)
        return Value(type_of(shape, dtype, constant=constant, stored=stored, sealed=sealed))

    def build(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], like: Op | None = None
    ) -> Term:
        if type(name) is not StandIn:
            return self._with_flags(lambda: TorchDialect.build(self, name, args, kwargs, like))
        assert like is not None
        arguments = schemas.bind(self.parameters(like), args, kwargs) or {}
        places = [
            [v is OPERAND for v in own.values()]
            for own in (like.params, split_operands(arguments)[0])
        ]
        if places[0] != places[1]:
            raise Unprovable("it gives an op of a family other kinds of argument")
        return self.call(name, target_of(like), arguments, like.notes)

    def call(
        self, name: str, op: OpOverload, arguments: dict[str, Any], notes: tuple[Hashable, ...]
    ) -> Term:
        """Of this very overload."""

        def term() -> Term:
            if type(name) is not StandIn:
                return spelling.normal_term(op, arguments, self.infer(op, arguments), notes)
            self.assumed.add("no op of a family lies in a group that is quantised by channel")
            type_ = self._described_type(name, op, arguments)
            return spelling.make_term(name, schemas.variant_of(op), arguments, type_, notes)

        return self._with_flags(lambda: self.normalised(term()))

    def normalised(self, term: Term) -> Term:
        """An axis that counts from 0 stays as it is, and so needs no look at the ranks."""
        roles = own.roles if (own := self._roles_of(term.op)) else {}
        axes = [v for k, v in term.op.params.items() if roles.get(k) in ("axis", "reduced")]
        is_normal = all(type(axis) is int and axis >= 0 for axis in axes)
        takes_lists = any(p.is_axis and p.is_list for p in self.parameters(term.op))
        return term if is_normal and not takes_lists else super().normalised(term)

    def untyped(
        self, op: OpOverload, arguments: dict[str, Any], notes: tuple[Hashable, ...]
    ) -> Term:
        """The same call. A look at its type raises `TooEarly`."""
        with self.path.hiding_flags():
            term = self.normalised(spelling.normal_term(op, arguments, _UNTYPED, notes))
        return Term(term.op, term.operands, _UNTYPED)

    def _with_flags(self, build: Callable[[], Term]) -> Term:
        """Whether a term is constant is left open until a rule asks."""
        self._latest = None
        with self.path.hiding_flags():
            term = build()
        if self._latest is not None:
            self._movements[term] = self._latest
        flags = list({id(x.constant): x.constant for x in term.operands}.values())
        constant: Any = Flag(self.path, flags) if flags[1:] else flags[0] if flags else True
        items = tuple([item._replace(constant=constant) for item in term.type.items])
        term.type = term.type._replace(constant=constant, items=items)
        return term

    def infer(self, op: OpOverload, arguments: dict[str, Any]) -> Type:
        name = spelling.plain_name(schemas.name_of(op))
        if name in MOVERS and op._overloadname != "dtype":
            self._latest = _movements(name, arguments)
            dtype = self._moved_dtype(name, arguments)
            types = [Type(movement.shape, dtype, "cpu") for movement in self._latest]
            return (
                types[0] if str(op._schema.returns[0].type) == "Tensor" else Type(items=(*types,))
            )
        x = arguments.get("self")
        if isinstance(x, Value) and spelling.term_name(op) == "permute":
            return Type(_permuted_shape(name, x, arguments), x.dtype, "cpu")
        shape_of = shapes.RESPELLED_SHAPES.get(name)
        if shape_of and isinstance(x, Value) and (shape := shape_of(**arguments)) is not None:
            return Type(shape, x.dtype, "cpu")
        return self._described_type(name, op, arguments)

    def _moved_dtype(self, name: str, arguments: dict[str, Any]) -> DType:
        domains, tensors = MOVERS[name].domains, []
        for key, value in arguments.items():
            for x in split_operands({key: value})[1]:
                if domains.get(key) != "indices":
                    tensors.append(x)
                elif self.facts.is_assuming:
                    self.assumed.update(["no index is a mask"] * (name == "index"))
                    x.dtype.narrow(INDEX_DTYPES.__contains__)
                else:
                    require(x.dtype in INDEX_DTYPES, "an index must be an integer")
        if arguments.get("dtype") is not None or not tensors:
            numbers = [arguments.get(key, 0.0) for key in ("fill_value", "end")]
            is_integer = any(isinstance(number, int) for number in numbers)
            return self._dtype(arguments.get("dtype") or ("int64" if is_integer else "float32"))
        for x in tensors[1:]:
            self.assumed.add("the parts of a concatenation have one rank and one dtype")
            tensors[0].dtype.unite(x.dtype)
        return tensors[0].dtype  # type: ignore[no-any-return]

    def _dtype(self, given: Any) -> DType:
        if type(given) is AnyDType:
            return given
        return AnyDType(self.path, [schemas.DTYPES[schemas.TORCH_DTYPES[given]]])

    def _described_type(self, name: str, op: OpOverload, arguments: dict[str, Any]) -> Type:
        params, operands = split_operands(arguments)
        # Axes are counted among the operands', so for now the result needs none.
        term = self.normalised(Term(Op(name, params, schemas.variant_of(op)), operands, Type()))
        reading, description = self._reading(term), self.context.description(term)
        returns = [str(result.type) for result in op._schema.returns]
        identity = _identity(name), reading.identity()
        count = len(returns)
        if returns == ["List[Tensor]"]:
            count = self._unknown(lambda: (identity, id(term)), lambda: 1 + self.path.choose(2))
        roles = (description and description.results) or ("tensor",) * count
        require(len(roles) == count, "it has other results than its description")
        types = []
        for index, role in enumerate(roles):
            shape = self._result_shape(term, op, reading, (identity, index), role)
            types.append(type_of(shape, self._result_dtype(term, (identity, index))))
        return Type(items=tuple(types)) if returns != ["Tensor"] else types[0]

    def _result_shape(
        self, term: Term, op: OpOverload, reading: Reading, key: Any, role: str
    ) -> tuple[Any, ...] | OpenShape:
        def size(about: Any) -> Any:
            return self._unknown(lambda: (key, about), lambda: unknown_integer(self.facts, 0))

        def any_shape() -> tuple[Any, ...]:
            about = () if role == "fixed" else tuple([x.shape for x in term.operands])
            is_number = self.context.description(term) and not reading.rank and role != "fixed"
            most = 0 if is_number else self.highest_rank
            rank = self._unknown(lambda: (key, about), lambda: self.path.choose(most + 1))
            return tuple([size((about, axis)) for axis in range(rank)])

        if type(term.name) is not StandIn and term.name in shapes.KEEPS_SHAPE:
            return term.operands[0].shape
        if reading.is_opaque or role not in (*LEAST_RANKS, "lost"):
            return OpenShape(any_shape)
        if "keepdim" in term.arguments:
            return tuple(reading.shape(role, not term["keepdim"], True, size))
        options = dropped_axes(op, self.context.description(term))
        drops = self._unknown(lambda: ("drops", key[0][0]), lambda: self.path.pick(options))
        return tuple(reading.shape(role, drops, False, size))

    def _result_dtype(self, term: Term, key: Any) -> DType:
        if isinstance(given := term.arguments.get("dtype"), str) and "::" not in term.name:
            return self._dtype(given)
        dtype: AnyDType = self._unknown(
            lambda: (key, self._promotion(term)), lambda: AnyDType(self.path)
        )
        if self.on_integers(term):
            numbers = [v for v in term.op.params.values() if v is not OPERAND]
            numbers += [x.type.number for x in term.operands]
            has_floats = any(all(map(_is_inexact, x.dtype.options)) for x in term.operands)  # type: ignore[attr-defined]
            if has_floats or any(isinstance(number, float) for number in numbers):
                dtype.narrow(_is_inexact)
            elif all(x.dtype.options == [DTYPES[1]] for x in term.operands):  # type: ignore[attr-defined]
                dtype.narrow(DTYPES[1].__eq__)
        return dtype

    def _promotion(self, term: Term) -> tuple[Any, ...]:
        """What the result's dtype depends on. In a broadcast, rank 0 counts for less."""
        operands: Sequence[Any] = term.operands
        roots = [id(x.dtype.root) for x in operands]
        scalars = [id(x.type[0]) if is_open(x.type) else not x.rank for x in operands]
        matters = len({*roots}) > 1 and len({*scalars}) > 1
        if matters and (description := self.context.description(term)):
            matters = "broadcast" in description.roles.values()
        found = [(root, matters and own) for root, own in zip(roots, scalars, strict=True)]
        return tuple(sorted(found) if term.name in self.rules.commutative else found)

    def _unknown(self, key: Callable[[], Any], make: Callable[[], Any]) -> Any:
        """The value of a function that nothing is known of. Keys change as more is settled."""
        own = key()
        for earlier, value in self._unknowns:
            if is_surely_same(earlier(), own):
                return value
        self._unknowns.append((key, made := make()))
        return made

    def _reading(self, term: Term) -> Reading:
        return Reading(term, self.context.description(term), keeps_rank(term.op, self.context))

    def movements(self, term: Term) -> list[Movement] | None:
        if term not in self._movements:
            is_mover = term.name in MOVERS
            self._movements[term] = _movements(term.name, term.arguments) if is_mover else None
        return self._movements[term]

    def symmetry(self, term: Term) -> Symmetry:
        if term not in self._symmetries:
            name, reading = term.op.name, self._reading(term)
            swaps = getattr(name, "commutes", True) and len(term.operands) > 1
            key = _identity(name), self._promotion(term)
            self._symmetries[term] = reading.symmetry(key, swaps and commutes(term, self.context))
            if not reading.is_opaque:
                self.assumed.add(DESCRIPTIONS)
        return self._symmetries[term]

    def on_integers(self, term: Term) -> Callable[..., Any] | None:
        return None if type(term.name) is StandIn else shapes.ON_INTEGERS.get(term.name)

    def validate(self, value: Value) -> None:
        """Raises `IllTyped` unless each new op can run, and gives what its term's type says.

        A function may make a term itself, and so give it any type.
        """
        if self.resolve(value) is not value or not isinstance(value, Term):
            return
        for operand in value.operands:
            self.validate(operand)
        if value.name == "getitem":
            items = value.operands[0].type.items
            fits = value["index"] < len(items) and items[value["index"]].agrees_with(value.type)
        elif (found := self.movements(value)) is not None:
            dtype = self._moved_dtype(value.name, value.arguments)
            given = [(type.shape, type.dtype) for type in value.type.items or [value.type]]
            fits = given == [(movement.shape, dtype) for movement in found]
        else:
            fits = bool(self.symmetry(value))
        if not fits:
            raise IllTyped(f"`{value.name}` does not give the type that its term has")


DESCRIPTIONS = "each call of an op that computes fits its description, and that is right"


def _movements(name: str, arguments: dict[str, Any]) -> list[Movement]:
    found = MOVERS[name].meaning(**arguments)
    each = found if isinstance(found, list) else [found]
    return [movement._replace(shape=tuple(map(single, movement.shape))) for movement in each]


def _is_inexact(dtype: DType) -> bool:
    return "float" in dtype or "complex" in dtype


def _identity(name: str) -> Hashable:
    return id(name) if type(name) is StandIn else name


def _permuted_shape(name: str, x: Value, arguments: dict[str, Any]) -> tuple[Any, ...]:
    named = [v if isinstance(v, tuple) else (v,) for v in list(arguments.values())[1:]]
    axes = [tuple([movers.counted(axis, x.rank) for axis in own]) for own in named]
    require(len({*map(len, axes)}) < 2 and all(len({*own}) == len(own) for own in axes), "bad axes")
    require((x.rank < 3 or name != "t") and (x.rank > 1 or name != "mT"), "it takes matrices")
    return tuple(movers.permuted(x, spelling.permutation(name, x.rank, arguments)).shape)
