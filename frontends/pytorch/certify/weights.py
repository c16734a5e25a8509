"""Each weight of a result is the input's of that name, or is what a recipe makes of the input's."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from rewrite_engine.checker.certificate import NOT_COMPARED, Certificate
from rewrite_engine.errors import VerificationError, first_line

from ..ops.calls import Annotated, attribute
from .constants import Constants, has_contents, same_bits
from .reading import Reading, Shared


class Recipes(NamedTuple):
    graph: Annotated
    """Its placeholders' targets name weights of the input."""
    results: Mapping[str, fx.Node]
    """By the name under which each is stored."""


class Weights:
    def __init__(self, shared: Shared, certificate: Certificate, recipes: Recipes | None) -> None:
        self.shared, self.certificate, self.recipes = shared, certificate, recipes
        self.held: dict[str, Any] = {}
        """The input's, by name."""
        self.changing: Collection[Any] = ()
        """The names of those that a call of the model writes. The result has its own."""
        self._values: dict[str, Any] = {}
        self._cooking: Reading | None = None

    def add(self, name: str, held: Any, recorded: Any) -> Any:
        if name not in self._values:
            like = held if recorded is None and torch.is_tensor(held) else recorded
            self.held[name], self._values[name] = held, self.shared.sizes.fresh(like, name)
        return self._values[name]

    def value(self, node: fx.Node, name: str, held: Any, constants: Constants) -> Any:
        """Of a leaf of the result, whose `constants` learn its contents."""
        constants.stored[node] = held
        if self.recipes and name in self.recipes.results:
            cooking, made = self._read_recipes(self.recipes), self.recipes.results[name]
            try:
                expected = cooking.constants.contents(made, {})
            except RuntimeError as error:
                message = f"what node `{node.name}` was folded from cannot run: {first_line(error)}"
                raise VerificationError(message) from error
            self._compare(node, held, expected, "what its recipe makes of the input's weights")
            if not has_contents(held) and not held.is_floating_point():
                constants.stored[node] = cooking.constants.indices(made)
            return cooking.values[made]
        if name not in self._values:
            return self.shared.sizes.fresh(held, name)
        if not isinstance(held, fx.GraphModule) or not isinstance(self.held[name], fx.GraphModule):
            self._compare(node, held, self.held[name], "the input's", name not in self.changing)
        return self._values[name]

    def compare_modules(self, node: fx.Node, old_root: nn.Module, new_root: nn.Module) -> None:
        """Those that a node calls. Their buffers may have changed if they train."""
        try:
            old, new = attribute(old_root, node.target), attribute(new_root, node.target)
        except AttributeError:
            return  # Then no call of the input is like this one.
        states = [dict(m.named_parameters()) | dict(m.named_buffers()) for m in (old, new)]
        if repr(old) != repr(new) or states[0].keys() != states[1].keys():
            raise VerificationError(f"node `{node.name}` calls another module than the input's")
        for name, tensor in states[1].items():
            is_fixed = isinstance(tensor, nn.Parameter) or not new.training
            self._compare(node, tensor, states[0][name], "the input's", is_fixed)

    def _read_recipes(self, recipes: Recipes) -> Reading:
        if self._cooking is None:
            self._cooking, leaves = Reading(self.shared, recipes.graph), {}
            for node in recipes.graph.placeholders:
                if (name := str(node.target)) not in self.held or name in self.changing:
                    raise VerificationError(f"`{name}` was folded, but is no constant of the input")
                leaves[node] = name, self._values[name]
                self._cooking.constants.stored[node] = self.held[name].detach()
            self._cooking.read(leaves)
        return self._cooking

    def _compare(self, node: fx.Node, a: Any, b: Any, what: str, is_fixed: bool = True) -> None:
        if not (torch.is_tensor(a) and torch.is_tensor(b)):
            is_same = a is b or repr(a) == repr(b)
        elif is_same := a is b or (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device):
            if not (has_contents(a) and has_contents(b)):
                self.certificate.note(NOT_COMPARED)
            elif is_fixed and a is not b:
                is_same = same_bits(a, b)
        if not is_same:
            raise VerificationError(f"the weight of node `{node.name}` is not {what}")
