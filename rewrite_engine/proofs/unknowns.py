"""Dtypes, flags and other parameters that stay open until code asks about them."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

from rewrite_engine.ir.terms import DType, Type
from rewrite_engine.proofs.integers import ONLY_LOOK_UP, Integer, Spelling
from rewrite_engine.proofs.paths import Impossible, Path, Unprovable

_SIZES = {"float32": 4, "int64": 8, "float64": 8, "int32": 4, "float16": 2, "bfloat16": 2}
_SIZES |= {"int16": 2, "int8": 1, "uint8": 1, "bool": 1, "complex64": 8, "complex128": 16}
DTYPES = tuple([DType(name, size) for name, size in _SIZES.items()])
"""Those in which a difference shows best come first."""


def _is_looked_up() -> bool:
    """Whether the caller's caller wants a hash only to rule out a logic variable."""
    return bool(sys._getframe(2).f_globals.get("__name__", "").startswith(ONLY_LOOK_UP))


class Flag:
    """A truth value: whether all its `parts` hold, or a choice if it has none."""

    def __init__(self, path: Path, parts: Sequence[Any] = ()) -> None:
        self._path, self._parts = path, parts
        self.value: bool | None = None

    def __bool__(self) -> bool:
        if self.value is None and not self._path.hides_flags:
            self.value = all(self._parts) if self._parts else bool(self._path.choose(2))
        return bool(self.value)

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, int | Flag) and bool(self) == other)

    def __hash__(self) -> int:
        return hash(bool(self))

    def __index__(self) -> int:
        return int(bool(self))

    def __repr__(self) -> str:
        return repr(bool(self))


class AnyDType(DType):
    """Each question parts its options by their answers."""

    _path: Path
    _options: Sequence[DType]
    _same_as: AnyDType | None
    _unlike: list[AnyDType]

    def __new__(cls, path: Path, options: Sequence[DType] = DTYPES) -> AnyDType:
        dtype = str.__new__(cls, "any")
        dtype._path, dtype._options, dtype._same_as, dtype._unlike = path, options, None, []
        return dtype

    @property
    def root(self) -> AnyDType:
        """The one that stands for all that have been found equal."""
        return self if self._same_as is None else self._same_as.root

    @property
    def options(self) -> Sequence[DType]:
        return self.root._options

    @property
    def unlike(self) -> list[AnyDType]:
        return [other.root for other in self.root._unlike]

    def narrow(self, test: Callable[[DType], object]) -> None:
        self.root._options = [*filter(test, self.options)]
        if not self.options:
            raise Impossible

    def unite(self, other: AnyDType) -> None:
        if (root := self.root) is not other.root:
            if any(root is unlike for unlike in other.unlike):
                raise Impossible
            self.narrow(other.options.__contains__)
            root._unlike += other.unlike
            other.root._same_as = root

    def _ask(self, question: Callable[[DType], Any]) -> Any:
        answers = [*map(question, self.options)]
        answer = self._path.pick([a for i, a in enumerate(answers) if a not in answers[:i]])
        self.narrow(lambda option: question(option) == answer)
        return answer

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, AnyDType):
            return isinstance(other, str) and bool(self._ask(lambda option: option == other))
        if self.root is other.root:
            return True
        if any(self.root is unlike for unlike in other.unlike):
            return False
        if not {*self.options} & {*other.options}:
            return False
        if len(self.options) + len(other.options) == 2 or self._path.choose(2):
            self.unite(other)
            return True
        self.root._unlike.append(other)
        other.root._unlike.append(self)
        return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        return True

    def __hash__(self) -> int:
        return 0 if _is_looked_up() else int(self._ask(hash))

    def __repr__(self) -> str:
        return Spelling("a dtype", self)

    def is_spelled(self, text: str) -> bool:
        if type(text) is Spelling:
            return bool(self == text.unknown)
        return bool(self._ask(lambda option: repr(option) == text))

    @property
    def itemsize(self) -> int:  # type: ignore[override]
        return int(self._ask(lambda option: option.itemsize))


def _asking(name: str) -> Callable[..., Any]:
    def method(self: AnyDType, *args: Any) -> Any:
        return self._ask(lambda option: getattr(str(option), name)(*args))

    return method


for _name in [name for name in dir(str) if not name.startswith("_")] + [
    f"__{name}__" for name in ["contains", "getitem", "len", "str", "format", "add", "lt", "gt"]
]:
    setattr(AnyDType, _name, _asking(_name))


class OpenShape:
    """It is made, rank and all, when it is first looked at."""

    def __init__(self, make: Callable[[], tuple[Any, ...]]) -> None:
        self._make = make
        self.sizes: tuple[Any, ...] | None = None

    def opened(self) -> tuple[Any, ...]:
        if self.sizes is None:
            self.sizes = self._make()
        return self.sizes

    def __eq__(self, other: object) -> bool:
        return self.opened() == other

    def __hash__(self) -> int:
        return hash(self.opened())

    def __bool__(self) -> bool:
        return bool(self.opened())


class OpenType(Type):
    """One whose first field may be an `OpenShape`."""

    @property
    def shape(self) -> tuple[Any, ...]:
        shape: Any = self[0]
        return shape.opened() if type(shape) is OpenShape else shape


def type_of(shape: Any, dtype: DType, **fields: Any) -> Type:
    return (OpenType if type(shape) is OpenShape else Type)(shape, dtype, "cpu", **fields)


def is_open(type_: Type) -> bool:
    """Whether nothing has looked at its shape."""
    shape: Any = type_[0]
    return type(shape) is OpenShape and shape.sizes is None


class Opaque:
    """A float, a text, or whatever a rule only hands on. It can be compared, and no more."""

    def __init__(self, path: Path, kind: type, example: Any) -> None:
        self._path, self._kind = path, kind
        self._answers: dict[Hashable, bool] = {}
        self._same_as: Opaque | None = None
        self.example = example
        """What stands for it when an instance is run."""
        self.is_known = False
        """Whether it has been found to equal its example."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    @property
    def root(self) -> Opaque:
        return self if self._same_as is None else self._same_as.root

    def _ask(self, *question: Hashable) -> bool:
        """Answers may contradict each other. That adds paths, and loses none."""
        if question not in self._answers:
            self._answers[question] = bool(self._path.choose(2))
        return self._answers[question]

    def __eq__(self, other: Any) -> Any:
        root = self.root
        if type(other) is Integer:
            self._refuse()
        if type(other) is Opaque:
            if root is other.root or root.is_known:
                return root is other.root or other == root.example
            if root._ask("==", id(other.root)):
                root._same_as = other.root
            return root._same_as is not None
        if root.is_known:
            return root.example == other
        if root._ask("==", repr(other)):
            root.example, root.is_known = other, True
        return root.is_known

    def is_spelled(self, text: str) -> bool:
        if type(text) is Spelling:
            return bool(self == text.unknown) and (
                self is text.unknown or self._ask("is", id(text.unknown))
            )
        try:
            value = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            value = float(text) if text.lstrip("-") in ("inf", "nan") else Ellipsis
        if value is Ellipsis or value != value:
            return self._ask("is", text)
        # `1`, `1.0` and `True` are equal, and yet not the same.
        return bool(self == value) and self.root._ask("is", text)

    def __bool__(self) -> bool:
        return self.root._ask("is true") if self._kind is not float else self != 0

    def __lt__(self, other: Any) -> bool:
        return self.root._ask("<", repr(other))

    def __gt__(self, other: Any) -> bool:
        return self.root._ask(">", repr(other))

    def __le__(self, other: Any) -> bool:
        return self.root._ask("<=", repr(other))

    def __ge__(self, other: Any) -> bool:
        return self.root._ask(">=", repr(other))

    def __hash__(self) -> int:
        return 0 if _is_looked_up() else self._refuse()

    def __repr__(self) -> str:
        return Spelling("a value", self)

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unprovable("it computes with a parameter that is no integer")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._kind, name):
            raise AttributeError(name)
        self._refuse()


for _name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow"]:
    setattr(Opaque, f"__{_name}__", Opaque._refuse)
    setattr(Opaque, f"__r{_name}__", Opaque._refuse)
for _name in ["neg", "pos", "abs", "int", "float", "round", "str", "len", "contains", "getitem"]:
    setattr(Opaque, f"__{_name}__", Opaque._refuse)
Opaque.__name__ = "float"


def is_surely_same(a: Any, b: Any) -> bool:
    """Whether two parameters are one, as far as that is settled. It makes no choice."""
    if type(a) is tuple or type(b) is tuple:
        return type(a) is type(b) and len(a) == len(b) and all(map(is_surely_same, a, b))
    return a is b or _settled(a) == _settled(b)


def _settled(value: Any) -> Hashable:
    if type(value) is AnyDType:
        return repr(value.options[0]) if len(value.options) == 1 else id(value.root)
    if type(value) is Opaque:
        return repr(value.root.example) if value.root.is_known else id(value.root)
    return str.__str__(repr(value))
