"""Optimizing a `GraphModule`, whose weights are its attributes."""

import inspect
from typing import Any

import torch
from torch import fx
from torch.fx.graph import _PyTreeCodeGen
from torch.utils import _pytree as pytree

from rewrite_engine.errors import ModelError

from ..emit.modules import assemble, with_attributes
from ..lower.boundary import Boundary
from ..lower.propagate import needs_running, propagate
from ..ops.calls import Annotated, attribute, nodes_in
from .job import Inputs, Job, Outcome, chosen, shared_buffers
from .rewriting import rewrite


def optimize_graph_module(module: fx.GraphModule, job: Job) -> Outcome:
    with job.pipeline.phase("lower"):
        annotated = annotate_module(module, job.examples)
    free_inputs = chosen(annotated.placeholders, job.free_inputs, "input")
    free_outputs = chosen(nodes_in(annotated.nodes[-1].args), job.free_outputs, "output")
    boundary = Boundary(
        variables=shared_buffers(annotated, job),
        free_inputs=set(free_inputs.values()),
        free_outputs=set(free_outputs),
        folds_constants=job.fold_constants,
        exact_strides=job.exact_strides,
        hides_views=job.hides_views,
        is_guarded=job.is_guarded,
    )
    rewritten = rewrite(annotated, boundary, job.pipeline)
    emitted = rewritten.emitted
    effects = rewritten.lowered.effects
    foreign = {node for node, seen in annotated.observed.items() if seen.is_foreign}
    changing = [
        tensor
        for node, tensor in annotated.stored.items()
        if node in effects.overwritten
        or not (isinstance(tensor, torch.nn.Parameter) or foreign.isdisjoint(node.users))
    ]
    for node in module.graph.find_nodes(op="call_module", sort=False) if annotated.observed else ():
        changing += attribute(module, node.target).buffers()
    with job.pipeline.phase("emit"):
        result = assemble(module, emitted, rewritten.bodies, changing)
    input_orders = {
        position: emitted.input_orders.get(node, tuple(range(annotated.values[node].dim())))
        for position, node in free_inputs.items()
    }
    return Outcome(result, rewritten, input_orders, emitted.output_orders)


def annotate_module(module: fx.GraphModule, examples: Inputs | None) -> Annotated:
    nodes = list(module.graph.nodes)
    if not nodes or nodes[-1].op != "output":
        raise ModelError("the graph does not end in an output node")
    if examples is None and not needs_running(module):
        annotated = Annotated(module, {node: node.meta.get("val") for node in nodes})
    else:
        flat = None if examples is None else flat_inputs(module, examples)
        annotated = propagate(module, flat)
    return with_attributes(annotated)


def flat_inputs(module: fx.GraphModule, examples: Inputs) -> list[Any]:
    """One value for each placeholder, checked against what the graph knows of it."""
    placeholders = module.graph.find_nodes(op="placeholder")
    try:
        bound = inspect.signature(module.forward).bind(*examples.args, **examples.kwargs)
        bound.apply_defaults()
        values = list(bound.arguments.values())
        if isinstance(codegen := module.graph._codegen, _PyTreeCodeGen):
            values = _flatten(values, codegen.pytree_info.in_spec)
    except (TypeError, ValueError, RuntimeError, KeyError, IndexError) as error:
        raise ModelError(f"the example inputs do not fit the model's signature: {error}") from None
    check_inputs(placeholders, values)
    return values


def _flatten(values: list[Any], spec: pytree.TreeSpec) -> list[Any]:
    children = spec.children()
    if spec.type is tuple and [child.type for child in children] == [tuple, dict]:
        count = children[0].num_children
        keywords = dict(zip(children[1].context, values[count:], strict=True))
        return list(spec.flatten_up_to((tuple(values[:count]), keywords)))
    return list(spec.flatten_up_to((spec.type or tuple)(values)))


def check_inputs(placeholders: list[fx.Node], values: list[Any]) -> None:
    if len(values) != len(placeholders):
        raise ModelError(
            f"the model takes {len(placeholders)} inputs, but has {len(values)} examples"
        )
    for node, value in zip(placeholders, values, strict=True):
        known = node.meta.get("val")
        if isinstance(known, torch.Tensor) and not (
            isinstance(value, torch.Tensor)
            and (value.dtype, value.dim()) == (known.dtype, known.dim())
            and all(a == b for a, b in zip(known.shape, value.shape, strict=True) if type(a) is int)
        ):
            found = _described(value) if isinstance(value, torch.Tensor) else repr(value)
            raise ModelError(
                f"input `{node.name}` is {_described(known)}, but its example is {found}"
            )


def _described(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
