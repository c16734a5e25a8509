"""The quantised groups of a graph: dequantises, an op, and a quantise, which run as one kernel.

The families named here are declared in `rules/targets/common/`. Without them there are no groups.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import fx

from ..ops import schemas, spelling
from ..ops.calls import Call, Described

OPENS, CLOSES = "opens_group", "closes_group"
ARM_MARK = "_arm_annotation_info"
"""The key, in a node's `custom` metadata, at which Arm's quantizer says whether it took the op."""

_VIEWED = "it is a part of a quantised product"
_REQUANTISED = "it stands between two quantisations that are not the same"
_OWN = "it makes a constant for one quantised group"
_UNMARKED = "it is where the part that Arm's quantizer took ends"


def is_marked(node: fx.Node) -> bool:
    return bool(node.meta.get("custom", {}).get(ARM_MARK, {}).get("quantized"))


class Groups:
    """Of an old graph or a new one. A held conversion counts as an op like any other."""

    def __init__(
        self,
        graph: Described,
        families: Mapping[str, Collection[str]],
        held: Collection[fx.Node] = (),
    ) -> None:
        self.calls, self._families = graph.calls, families
        self.names = {node: spelling.term_name(call.op) for node, call in graph.calls.items()}
        self.dequantises, self.quantises = self.members(OPENS), self.members(CLOSES)
        self.conversions = {
            node: None
            for node, call in graph.calls.items()
            if node not in held and self._only_rearranges(node, call, graph.values)
        }
        self._activations = self.members("ends_group")

    def members(self, family: str) -> dict[fx.Node, None]:
        names = set(self._families.get(family, ()))
        return {node: None for node, name in self.names.items() if name in names}

    def _only_rearranges(self, node: fx.Node, call: Call, values: Mapping[fx.Node, Any]) -> bool:
        if (name := self.names[node]) == "expand":
            # As text, since to compare symbolic sizes would add a guard.
            return str(values[node].shape) == str(values[operand(node)].shape)
        return name in ("permute", "view", "clone") and schemas.variant_of(call.op) != "dtype"

    def is_bound(self, node: fx.Node) -> bool:
        return node in self.dequantises or node in self.quantises

    def grid(self, node: fx.Node) -> list[Any]:
        """The scale, zero point, range and type of a quantise or a dequantise."""
        arguments = self.calls[node].arguments
        return [value for name, value in arguments.items() if name not in ("input", "out_dtype")]

    def before(self, node: fx.Node) -> list[fx.Node]:
        """The node and the conversions that lead to it, back to the op or input that they read."""
        chain = [node]
        while chain[-1] in self.conversions:
            chain.append(operand(chain[-1]))
        return chain

    def after(self, node: fx.Node) -> list[fx.Node]:
        """What reads the node, directly or through conversions."""
        found = readers(node)
        for reader in found:
            found += readers(reader) if reader in self.conversions else ()
        return [reader for reader in found if reader not in self.conversions]

    def is_quantised_at_once(self, node: fx.Node) -> bool:
        """Whether only quantises read it, or one activation that is fused with it."""
        users = readers(node)
        if len(users) == 1 and users[0] in self._activations:
            users = readers(users[0])
        return bool(users) and all(user in self.quantises for user in users)

    def is_whole(self, op: fx.Node) -> bool:
        inputs = op.all_input_nodes
        return all(node in self.dequantises for node in inputs) and self.is_quantised_at_once(op)

    def sealed(self) -> set[fx.Node]:
        """The values that lie inside a group, where no conversion may go."""
        inputs = [operand(node) for node in self.quantises]
        inputs += [operand(node) for node in inputs if node in self._activations]
        results = {n for n in inputs if n not in self.conversions and self.is_quantised_at_once(n)}
        return results | {
            n for n in self.dequantises if self.conversions.keys().isdisjoint(n.users)
        }

    def reasons_to_hold(self) -> dict[fx.Node, str]:
        """No quantise or dequantise is among them: a conversion beside one needs it for a group."""
        return (
            dict.fromkeys(self._inside_products(), _VIEWED)
            | dict.fromkeys(self._inside_requantisations(), _REQUANTISED)
            | dict.fromkeys(self._factories(), _OWN)
            | dict.fromkeys(self._beside_marked_part(), _UNMARKED)
        )

    def _inside_products(self) -> Iterable[fx.Node]:
        for product in self.members("has_views_in_group"):
            # The last operand is the weight. Held, its transpose would count as run-time work.
            for *chain, source in map(self.before, product.all_input_nodes[:-1]):
                yield from chain if source in self.dequantises else ()
            for reader in self.after(product):
                if reader in self.quantises or self.is_quantised_at_once(reader):
                    yield from self.before(operand(reader))[:-1]

    def _inside_requantisations(self) -> Iterable[fx.Node]:
        """A back end may skip the change of scale of such a group, but not of a bare pair."""
        for quantise in self.quantises:
            *chain, source = self.before(operand(quantise))
            if source in self.dequantises:
                first = operand(source)
                is_idle = first in self.quantises and (
                    self.grid(first) == self.grid(source) == self.grid(quantise)
                )
                yield from () if is_idle else chain

    def _factories(self) -> Iterable[fx.Node]:
        """Equal ones would be merged, and Arm quantises each by one of its readers."""
        made = map(operand, self.quantises)
        return [node for node in made if node in self.calls and not node.all_input_nodes]

    def _beside_marked_part(self) -> Iterable[fx.Node]:
        if any(map(is_marked, self.calls)):
            neighbours = [*map(operand, self.quantises)]
            neighbours += [reader for node in self.dequantises for reader in readers(node)]
            for node in neighbours:
                if node in self.calls and not self.is_bound(node) and not is_marked(node):
                    yield node


def operand(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def readers(node: fx.Node) -> list[fx.Node]:
    """Its users, less those that only check its type or read a size."""
    ignored = ("_assert_tensor_metadata", "sym_size")
    return [
        user
        for user in node.users
        if not ((op := schemas.unwrap(user.target)) and schemas.name_of(op) in ignored)
    ]
