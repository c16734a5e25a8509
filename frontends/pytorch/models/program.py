"""An `ExportedProgram`, whose weights are placeholders that its signature explains."""

import copy
import dataclasses
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx
from torch._export import verifier
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.exported_program import _common_getitem_elimination_pass
from torch.export.graph_signature import (
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils import _pytree as pytree

from rewrite_engine.errors import ModelError
from rewrite_engine.frontend import Options, Orders, Outcome

from ..emit.emitting import Emitted
from ..emit.modules import like_source, root_for
from ..emit.nesting import place_in_modules
from ..lower.boundary import Boundary
from ..lower.propagate import needs_running, propagate
from ..ops import fakes
from ..ops.calls import Annotated, is_made_by_tool
from ..ops.shells import private_copies, shell_of
from .inputs import chosen
from .part import FxPart

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_OF_NO_WEIGHT = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(""), "constant")
_UPDATES = ("BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION")


class ProgramModel:
    def __init__(self, program: ExportedProgram, options: Options, boundary: Boundary) -> None:
        annotated, specs = annotate_program(program)
        self.program, self.specs = program, specs
        signature = program.graph_signature
        user_inputs = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
        returned = pytree.tree_leaves(
            annotated.nodes[-1].args[0], is_leaf=lambda leaf: leaf is None
        )
        # Slots count the outputs that are nodes; positions count the outputs that are the user's.
        slots = iter(range(len(returned)))
        slot_of = [next(slots) if isinstance(value, fx.Node) else None for value in returned]
        kinds = list(zip(slot_of, [spec.kind for spec in signature.output_specs], strict=True))
        user_slots = [slot for slot, kind in kinds if kind == OutputKind.USER_OUTPUT]
        self.free_inputs = chosen(user_inputs, options.free_inputs, "input")
        self.free_outputs = chosen(user_slots, options.free_outputs, "output")
        if None in self.free_outputs.values():
            raise ModelError("only an output that is a tensor has a layout to free")
        recorded = {
            argument.name
            for entry in program.module_call_graph
            if entry.signature
            for argument in (*entry.signature.inputs, *entry.signature.outputs)
        }
        trained = {spec.target for spec in signature.output_specs if "GRADIENT" in spec.kind.name}
        boundary = dataclasses.replace(
            boundary,
            updates=_updates(zip(slot_of, signature.output_specs, strict=True), annotated, specs),
            variables=boundary.shared_buffers(annotated)
            | {n for n in specs if specs[n].target in trained},
            watched=[node for node in annotated.nodes if node.name in recorded],
            first_input=next(iter(user_inputs), None),
            free_inputs=set(self.free_inputs.values()),
            free_outputs={slot for slot in self.free_outputs.values() if slot is not None},
        )
        self.part = FxPart(annotated, boundary)

    def assemble(self) -> Outcome:
        input_orders, orders = (
            self.part.input_orders(self.free_inputs),
            self.part.emitted.output_orders,
        )
        output_orders = {
            position: orders[slot or 0] for position, slot in self.free_outputs.items()
        }
        result = _assemble(self.program, self.part, self.specs, input_orders)
        return Outcome(result, input_orders, output_orders)


def annotate_program(program: ExportedProgram) -> tuple[Annotated, dict[fx.Node, InputSpec]]:
    annotated = Annotated.as_recorded(program.graph_module)
    if needs_running(annotated):
        annotated = propagate(program.graph_module, None)
    specs = dict(zip(annotated.placeholders, program.graph_signature.input_specs, strict=True))
    weights = {**program.constants, **program.state_dict}
    for node, spec in specs.items():
        if spec.kind in _STORED:
            annotated.stored[node] = weights[str(spec.target)]
            if spec.kind == InputKind.CONSTANT_TENSOR or is_made_by_tool(spec.target):
                annotated.literals.add(node)
    return annotated, specs


def _updates(
    outputs: Iterable[tuple[int | None, OutputSpec]],
    annotated: Annotated,
    specs: dict[fx.Node, InputSpec],
) -> dict[int, set[fx.Node]]:
    """For each slot that updates an input: that one, and the weights in the same memory."""
    targets = {s: out.target for s, out in outputs if s is not None and out.kind.name in _UPDATES}
    named: dict[str | None, set[fx.Node]] = {}
    sharing: dict[Any, set[fx.Node]] = {}
    for node, spec in specs.items() if targets else ():
        own = sharing.setdefault(fakes.storage_of(annotated.stored.get(node)) or node, set())
        own.add(node)
        named[spec.target or node.name] = own
    return {slot: named.get(target, set()) for slot, target in targets.items()}


def _assemble(
    program: ExportedProgram, part: FxPart, specs: dict[fx.Node, InputSpec], input_orders: Orders
) -> ExportedProgram:
    emitted, stored, boundary = part.emitted, part.annotated.stored, part.boundary
    state_dict, constants = copy.copy(program.state_dict), dict(program.constants)

    def store_of(spec: InputSpec) -> dict[str, Any]:
        return state_dict if spec.target in program.state_dict else constants

    _drop_ties(emitted, stored)
    new_specs = {new: _own(specs[old]) for old, new in emitted.inputs.items()}
    changing = stored.keys() & {*boundary.changing, *part.lowered.effects.written}
    copies = private_copies([stored[old] for old in changing], stored.values())
    for old, tensor in stored.items() if copies else ():
        if id(tensor) in copies:
            store_of(specs[old])[str(specs[old].target)] = copies[id(tensor)]
    names = [name.split(".") for name in (*state_dict, *constants)] if emitted.constants else []
    taken = {".".join(parts[: end + 1]) for parts in names for end in range(len(parts))}
    for constant in emitted.constants:
        spec = specs[constant.source] if constant.source else _OF_NO_WEIGHT
        if spec.kind == InputKind.CONSTANT_TENSOR and part.lowered.dialect.can_fold:
            # ExecuTorch fails on a plain constant that one partition reads twice and another once.
            spec = dataclasses.replace(spec, kind=InputKind.BUFFER, persistent=False)
        target = f"{spec.target}{constant.suffix}"
        while target in taken:
            target += "_"
        taken.add(target)
        weight = stored[constant.source] if constant.source else None
        store_of(spec)[target] = like_source(constant, weight)
        argument = TensorArgument(constant.node.name)
        new_specs[constant.node] = dataclasses.replace(spec, arg=argument, target=target)
    for old in emitted.dropped:
        store_of(specs[old]).pop(str(specs[old].target), None)

    graph = emitted.graph
    place_in_modules(graph, program.graph, keeps_calls=bool(boundary.watched))
    returned = pytree.tree_leaves(graph.output_node().args[0], is_leaf=lambda leaf: leaf is None)
    output_specs = [_own(spec) for spec in program.graph_signature.output_specs]
    for spec, value in zip(output_specs, returned, strict=True):
        if isinstance(value, fx.Node):
            spec.arg.name = value.name
    signature = ExportGraphSignature(
        [new_specs[node] for node in graph.find_nodes(op="placeholder", sort=True)], output_specs
    )
    # The constructor would generate and compile Python for the graph. Saving, lowering and
    # `module()` never run that code, so it waits for the first call.
    result = copy.copy(program)
    result._graph_module = _LazyGraphModule(
        root_for(program.graph_module, emitted, part.assembled_bodies()), graph
    )
    result._graph_module.meta.update(program.graph_module.meta)
    result._graph_signature = signature
    result._state_dict, result._constants = state_dict, constants
    result._range_constraints = dict(program.range_constraints)
    result._module_call_graph = _module_calls(program, emitted)
    result._example_inputs = reordered_examples(program.example_inputs, input_orders)
    result._verifiers = list(program.verifiers)
    # Guards name the inputs' axes as they were.
    result._guards_code = [] if input_orders else copy.copy(program._guards_code)
    _common_getitem_elimination_pass(result.graph_module, signature, result.module_call_graph)
    _validate(result)
    return result


def _validate(program: ExportedProgram) -> None:
    """`program.validate()`, which asks the same of each node that has one op and kind of value."""
    module, graph = program.graph_module, program.graph
    unlike = {
        (node.op == "placeholder" or node.target, type(node.meta.get("val", node))): node
        for node in graph.nodes
    }
    sample = shell_of(module, {}, {})
    vars(sample)["_graph"] = SimpleNamespace(nodes=unlike.values(), lint=graph.lint)
    for kind in program.verifiers:
        checker = kind()
        checker.check_additional = lambda _: None
        checker._check_graph_module(sample)
        kind().check_additional(module)
    verifier._verify_exported_program_module_call_graph(program)
    verifier._verify_exported_program_signature(program)


def _own(spec: Any) -> Any:
    own = _shallow(spec)
    own.arg = _shallow(spec.arg)
    return own


def _shallow(record: Any) -> Any:
    """`copy.copy` for a dataclass, in a fifth of its time: there is one for each weight."""
    own = object.__new__(type(record))
    own.__dict__ = record.__dict__.copy()
    return own


def _drop_ties(emitted: Emitted, stored: dict[fx.Node, torch.Tensor]) -> None:
    """Export lists a tied weight under each of its names, and reads one. The others go with it."""
    gone = {fakes.storage_of(stored[old]) for old in emitted.dropped}
    for old, tensor in stored.items() if gone else ():
        if not old.users and fakes.storage_of(tensor) in gone:
            emitted.dropped.append(old)
            emitted.graph.erase_node(emitted.inputs.pop(old))


def _module_calls(program: ExportedProgram, emitted: Emitted) -> list[Any]:
    names = {old.name: new.name for old, new in emitted.watched.items()}
    entries = list(map(_shallow, program.module_call_graph))
    for entry in entries:
        if entry.signature:
            signature = entry.signature = copy.copy(entry.signature)
            signature.inputs, signature.outputs = copy.deepcopy(
                (signature.inputs, signature.outputs)
            )
            for argument in (*signature.inputs, *signature.outputs):
                argument.name = names.get(argument.name, argument.name)
    return entries


def reordered_examples(examples: Any, orders: Orders) -> Any:
    if examples is None or not orders:
        return examples
    leaves, structure = pytree.tree_flatten(examples)
    for position, order in orders.items():
        leaves[position] = leaves[position].permute(order).contiguous()
    return pytree.tree_unflatten(leaves, structure)
