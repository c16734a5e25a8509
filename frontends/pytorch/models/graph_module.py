"""A `GraphModule`, whose weights are its attributes."""

import dataclasses

import torch
from torch import fx

from rewrite_engine.errors import ModelError
from rewrite_engine.frontend import Options, Outcome

from ..emit.modules import assemble, with_attributes
from ..lower.boundary import Boundary
from ..lower.propagate import needs_running, propagate
from ..ops.calls import Annotated, attribute, nodes_in
from .inputs import Inputs, chosen, flat_inputs
from .part import FxPart


class ModuleModel:
    def __init__(
        self, module: fx.GraphModule, examples: Inputs | None, options: Options, boundary: Boundary
    ) -> None:
        annotated = annotate_module(module, examples)
        self.free_inputs = chosen(annotated.placeholders, options.free_inputs, "input")
        free_outputs = chosen(nodes_in(annotated.nodes[-1].args), options.free_outputs, "output")
        boundary = dataclasses.replace(
            boundary,
            variables=boundary.shared_buffers(annotated),
            free_inputs=set(self.free_inputs.values()),
            free_outputs=set(free_outputs),
        )
        self.part = FxPart(annotated, boundary)

    def assemble(self) -> Outcome:
        part = self.part
        annotated, module = part.annotated, part.annotated.module
        effects = part.lowered.effects
        changing = [
            tensor
            for node, tensor in annotated.stored.items()
            if node in effects.overwritten
            or (node in effects.handed_out and not isinstance(tensor, torch.nn.Parameter))
        ]
        for node in module.graph.find_nodes(op="call_module", sort=False):
            changing += attribute(module, node.target).buffers() if annotated.observed else ()
        result = assemble(module, part.emitted, part.assembled_bodies(), changing)
        return Outcome(result, part.input_orders(self.free_inputs), part.emitted.output_orders)


def annotate_module(module: fx.GraphModule, examples: Inputs | None) -> Annotated:
    annotated = Annotated.as_recorded(module)
    if not annotated.nodes or annotated.nodes[-1].op != "output":
        raise ModelError("the graph does not end in an output node")
    if examples is not None or needs_running(annotated):
        flat = None if examples is None else flat_inputs(module, examples)
        annotated = propagate(module, flat)
    return with_attributes(annotated)
