"""What the engine asks of an IR. A frontend answers; the engine knows no operator by name."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from rewrite_engine.ir.terms import Op, Term, Value

REQUIRED: Any = object()
"""The default of a parameter that has none."""


class Parameter(NamedTuple):
    name: str
    default: Any = REQUIRED
    keyword_only: bool = False
    is_tensor: bool = False
    is_axis: bool = False
    is_list: bool = False


class IllTyped(Exception):
    """An op cannot take the arguments it was given."""


class NumberForTensor(IllTyped):
    """A variable matched a number, and the output needs a tensor there."""


class Dialect(Protocol):
    def op_name(self, spelling: object) -> str | None:
        """The name of the op that a string or one of the IR's own objects stands for."""

    def respelled(self, name: str) -> str | None:
        """The op with other parameters that `name` is lowered to, if it is."""

    def op_names(self, like: str) -> Collection[str]:
        """Known names among which to look for one that was misspelt as `like`."""

    def overloads(self, name: str) -> Sequence[Sequence[Parameter]]: ...

    def overload_names(self, name: str) -> Sequence[str]:
        """In the order of `overloads`."""

    def has_several_results(self, name: str) -> Collection[bool]:
        """What is true of some overload or other."""

    def parameters(self, op: Op) -> Sequence[Parameter]: ...

    @property
    def tags(self) -> Collection[str]:
        """The families of ops that the IR itself defines."""

    @property
    def setting(self) -> Hashable:
        """Equal for graphs in which `build` gives the same. `None` if that is not certain."""

    @property
    def can_fold(self) -> bool:
        """Whether a constant that a rule makes is stored, and not worked out at every run."""

    @property
    def stores_weights(self) -> bool:
        """Whether a weight that a rule has reordered is stored so."""

    @property
    def may_train(self) -> bool:
        """Whether gradients must stay the same too."""

    def contents(self, value: Value) -> Any:
        """A constant's elements, as a numpy array. `None` unless they may be counted on."""

    def has_tag(self, op: Op, tag: str) -> bool: ...

    def normalised(self, term: Term) -> Term:
        """The same call, with its axes in the one form that rules see."""

    def literal(self, term: Term, name: str, value: Any) -> Any:
        """A pattern's literal for an argument of `term`, normalised as that argument was."""

    def build(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], like: Op | None = None
    ) -> Term:
        """A normalised, typed term, with the notes of `like`. Raises `IllTyped`."""

    def written(
        self, name: str, overload: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Term:
        """The same, for a call to be emitted just so. An empty overload is any that fits."""
