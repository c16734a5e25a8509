"""FX graphs for the checker. It reads both models as they stand, and runs neither."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from rewrite_engine.checker.cases import Conditions, in_each_case
from rewrite_engine.checker.certificate import Certificate, Claims
from rewrite_engine.checker.comparison import Comparison, placements
from rewrite_engine.checker.symbols import Symbols
from rewrite_engine.checker.tensors import permuted
from rewrite_engine.errors import ModelError, VerificationError

from ..lower.propagate import needs_running, run_on
from ..ops import fakes
from ..ops.calls import GUARDS, Annotated, attribute
from .equations import equations_of
from .reading import Reading, Shared
from .sizes import Sizes
from .weights import Recipes, Weights

_AT_THE_EXAMPLE = "the graphs were compared at the sizes of the example inputs only"
_Orders = Mapping[int, tuple[int, ...]]
_Leaves = dict[fx.Node, tuple[Hashable, Any]]


@dataclass
class Record:
    """What the engine says of one graph that it wrote."""

    claims: Claims = field(default_factory=Claims)
    recipes: Recipes | None = None
    bodies: Mapping[str, "Record"] = field(default_factory=dict)
    input_orders: _Orders = field(default_factory=dict)
    output_orders: _Orders = field(default_factory=dict)


def certify(old: Any, annotated: Annotated, new: Any, record: Record) -> Certificate:
    """`old` and `new` are both programs or both modules. `annotated` has the types of `old`."""

    def check(fixed: Mapping[Any, int], symbols: Symbols, conditions: Conditions) -> Certificate:
        certificate = Certificate(caveats=[_AT_THE_EXAMPLE] * bool(fixed))
        with fakes.for_real(), torch.no_grad():
            own = _Check(Shared(Sizes(symbols, fixed)), certificate, old, annotated, new, record)
            try:
                own.run()
            except VerificationError:
                # Not those of a body, which may never run.
                conditions.equations.extend(equations_of(own.old.planned))
                conditions.differences.extend(own.differences)
                raise
        certificate.placements = partial(placements, own.new.values)
        return certificate

    try:
        return in_each_case(partial(check, {}))
    except VerificationError:
        # Such a graph may run only at some sizes, and records nothing of which.
        if not (annotated.sizes_are_guessed and annotated.hints):
            raise
    hints = {symbol: int(size) for symbol, size in annotated.hints.items()}
    return check(hints, Symbols(), Conditions([], []))


class _Model:
    """The leaves of a graph: its inputs in their order, and its attributes by name."""

    def __init__(self, model: Any) -> None:
        is_program = isinstance(model, ExportedProgram)
        self.module: fx.GraphModule = model.graph_module if is_program else model
        graph = self.module.graph
        self.inputs = list(graph.find_nodes(op="placeholder"))
        self.named: dict[fx.Node, tuple[str, Any]] = {}
        self.outputs: list[Any] = []
        """What a program's caller does with each output."""
        for node in graph.find_nodes(op="get_attr"):
            self.named[node] = str(node.target), _attribute(self.module, node)
        if is_program:
            stored, signature = {**model.constants, **model.state_dict}, model.graph_signature
            if len(signature.input_specs) != len(self.inputs):
                raise VerificationError("the program's signature does not fit its graph")
            for node, spec in zip(self.inputs, signature.input_specs, strict=True):
                if spec.target is not None:
                    self.named[node] = spec.target, stored.get(spec.target)
            self.inputs = [node for node in self.inputs if node not in self.named]
            self.outputs = [(spec.kind.name, spec.target) for spec in signature.output_specs]


def _attribute(module: nn.Module, node: fx.Node) -> Any:
    try:
        return attribute(module, node.target)
    except AttributeError:
        raise VerificationError(f"node `{node.name}` names nothing that the model has") from None


class _Check:
    def __init__(
        self,
        shared: Shared,
        certificate: Certificate,
        old: Any,
        annotated: Annotated,
        new: Any,
        record: Record,
    ) -> None:
        self.shared, self.certificate, self.record = shared, certificate, record
        self.old_model, self.new_model = _Model(old), _Model(new)
        counts = [len(model.inputs) for model in (self.new_model, self.old_model)]
        if counts[0] != counts[1] or self.old_model.outputs != self.new_model.outputs:
            raise VerificationError("the result has other inputs or outputs than the input")
        graph = Annotated.as_recorded(self.new_model.module)
        if was_run := annotated.sizes_are_guessed or needs_running(graph):
            graph = self._run(annotated)
        self.old = Reading(shared, annotated, is_old=True)
        self.new = Reading(shared, graph, was_run=was_run)
        sides = self.old.side, self.new.side
        self.comparison = Comparison(*sides, record.claims, certificate, shared.ledger)
        self.new.comparison = self.comparison
        self.weights = Weights(shared, certificate, record.recipes)
        self.differences: list[int] = []

    def _run(self, old: Annotated) -> Annotated:
        """On fake tensors, to learn which ops its Python calls come to."""
        inputs = {
            n: n.meta.get("val") for n in self.new_model.module.graph.find_nodes(op="placeholder")
        }
        given = [old.values[node] for node in self.old_model.inputs]
        try:
            for position, order in self.record.input_orders.items():
                with fakes.faking(given[position].fake_mode):
                    given[position] = given[position].permute(order).contiguous()
            inputs.update(zip(self.new_model.inputs, given, strict=True))
            return run_on(self.new_model.module, list(inputs.values()))
        except ModelError as error:
            raise VerificationError(f"in the result, {error}") from error

    def run(self) -> None:
        old, new = self.old_model, self.new_model
        fresh, recorded = self.shared.sizes.fresh, self.old.graph.values
        inputs = [fresh(recorded[node], node.name) for node in old.inputs]
        leaves: _Leaves = dict(zip(old.inputs, enumerate(inputs), strict=True))
        for node, (name, held) in old.named.items():
            leaves[node] = name, self.weights.add(name, held, recorded.get(node))
            self.old.constants.stored[node] = held
        self.old.read(leaves)
        self.differences += self.shared.sizes.differences
        self.weights.changing = {target for kind, target in old.outputs if "MUTATION" in kind}
        self.weights.changing |= _written(self.old).keys()

        for position, order in self.record.input_orders.items():
            inputs[position] = permuted(inputs[position], order)
        leaves = dict(zip(new.inputs, enumerate(inputs), strict=True))
        for node, (name, held) in new.named.items():
            if isinstance(held, fx.GraphModule):
                self._check_body(name, held)
            leaves[node] = name, self.weights.value(node, name, held, self.new.constants)
        for node in new.module.graph.find_nodes(op="call_module", sort=False):
            if node.target != GUARDS and node not in self.new.graph.calls:
                self.weights.compare_modules(node, old.module, new.module)
        self.new.read(leaves)
        self._compare_outputs()
        self._compare_effects()

    def _check_body(self, name: str, body: fx.GraphModule) -> None:
        if not isinstance(old := self.weights.held.get(name), fx.GraphModule) or old is body:
            return
        if not needs_running(annotated := Annotated.as_recorded(old)):
            record = self.record.bodies.get(name, Record())
            _Check(self.shared, self.certificate, old, annotated, body, record).run()
        elif str(old.graph) != str(body.graph):
            raise VerificationError(f"the graph `{name}` has changed, and its types are not known")

    def _compare_outputs(self) -> None:
        slots: list[list[Any]] = [[], []]
        for side, found in zip((self.old, self.new), slots, strict=True):
            fx.node.map_aggregate(side.graph.nodes[-1].args, found.append)
        if len(slots[0]) != len(slots[1]):
            raise VerificationError("the result has other outputs than the input")
        kinds = [kind for kind, _ in self.old_model.outputs]
        own = [i for i, kind in enumerate(kinds) if kind == "USER_OUTPUT"]
        own = own if kinds else [i for i, slot in enumerate(slots[0]) if isinstance(slot, fx.Node)]
        orders = {own[position]: order for position, order in self.record.output_orders.items()}
        for position, (old, new) in enumerate(zip(*slots, strict=True)):
            expected = self.old.now(old) if isinstance(old, fx.Node) else old
            value = self.new.now(new) if isinstance(new, fx.Node) else new
            expected = permuted(expected, orders[position]) if position in orders else expected
            old, new = (node if isinstance(node, fx.Node) else None for node in (old, new))
            self.comparison.require(f"output {position}", new, value, old, expected)

    def _compare_effects(self) -> None:
        require = self.comparison.require
        require("the order of draws and effects", *self.new.effects, *self.old.effects)
        before, after = _written(self.old), _written(self.new)
        for key in before | after:
            what = f"input {key}" if isinstance(key, int) else f"`{key}`"
            none = None, None
            require(f"what is written to {what}", *after.get(key, none), *before.get(key, none))


def _written(reading: Reading) -> dict[Any, tuple[fx.Node | None, Any]]:
    outer = reading.memory.outer if reading.memory else {}
    return {
        key: (storage.writer, storage.writes) for key, storage in outer.items() if storage.writes
    }
