"""Which nodes of the new graph may share memory, and which of the old graph surely did."""

from torch import fx

from rewrite_engine.frontends.fx import fakes, schemas
from rewrite_engine.frontends.fx.builder import Builder, Style
from rewrite_engine.frontends.fx.calls import nodes_in
from rewrite_engine.frontends.fx.effects import aliased_arguments, is_item

_COPY_IF_NEEDED = {"reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"}


class Memory:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.annotated = builder.lowered.annotated
        self.sources: dict[fx.Node, fx.Node] = {}
        """For a new node, the old one that it is a copy of."""
        self.untouched: dict[fx.Node, fx.Node] = {}
        """The same, for those that nothing before them has changed for."""
        self._same_strides: set[fx.Node] = set()

    def record(self, new: fx.Node, source: fx.Node, is_intact: bool, is_untouched: bool) -> None:
        self.sources[new] = source
        if is_intact:
            self._same_strides.add(new)
        if is_untouched:
            self.untouched[new] = source

    def viewed(self, new: fx.Node) -> list[fx.Node]:
        """The operands whose memory a new node may share."""
        values, found = self.builder.values, self._may_view(new)
        if self._depends_on_input(new) or is_item(new, values) or new in self._same_strides:
            return found
        # This node's fake value is new, so it shares storage exactly where the real one will.
        return [node for node in found if _storages(values[node]) & _storages(values[new])]

    def _depends_on_input(self, node: fx.Node) -> bool:
        """Whether only the strides of run time tell if the node copies."""
        name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
        return self.builder.style is Style.PYTHON and name in _COPY_IF_NEEDED

    def _may_view(self, new: fx.Node) -> list[fx.Node]:
        if op := schemas.unwrap(new.target):
            arguments = schemas.bind(schemas.parameters(op), new.args, new.kwargs) or {}
            return nodes_in([arguments.get(name) for name in aliased_arguments(op)])
        if not new.op.startswith("call") or (new.op, new.target) == ("call_method", "clone"):
            return []
        source = self.sources.get(new, new)
        if observed := self.annotated.observed.get(source):
            return new.all_input_nodes if observed.aliases else []
        call = self.annotated.calls.get(source)
        return [] if call and not aliased_arguments(call.op) else new.all_input_nodes

    def is_fresh(self, new: fx.Node) -> bool:
        return new.op.startswith("call") and not self.viewed(new)

    def owners(self, new: fx.Node) -> tuple[set[fx.Node], bool]:
        """The nodes that make the memory of a new node, and whether the way there is as it was."""
        owners, is_intact = set(), True
        pending, seen = [new], {new}
        while pending:
            node = pending.pop()
            viewed = self.viewed(node)
            is_intact &= node in self._same_strides and all(
                self.sources.get(v) in self.sources[node].all_input_nodes for v in viewed
            )
            if not viewed or (is_item(node, self.builder.values) and self.is_fresh(viewed[0])):
                owners.add(node)
            else:
                pending += [v for v in viewed if v not in seen]
                seen.update(viewed)
        return owners, is_intact

    def old_owner(self, old: fx.Node) -> fx.Node:
        while (viewed := self._surely_viewed(old)) is not None:
            old = viewed
        return old

    def _surely_viewed(self, old: fx.Node) -> fx.Node | None:
        values = self.annotated.values
        if self._depends_on_input(old):
            return None
        if is_item(old, values):
            whole = old.all_input_nodes[0]
            return whole if self._surely_viewed(whole) else None
        call = self.annotated.calls.get(old)
        if call and any(result.alias_info for result in call.op._schema.returns):
            found = nodes_in([call.arguments[name] for name in aliased_arguments(call.op)])
            if found and schemas.name_of(call.op) not in _COPY_IF_NEEDED:
                return found[0]
        own = _storages(values.get(old))
        return next((n for n in old.all_input_nodes if own & _storages(values.get(n))), None)


def _storages(value: object) -> set[int | None]:
    tensors = value if isinstance(value, list | tuple) else [value]
    return set(map(fakes.storage_of, tensors)) - {None}
