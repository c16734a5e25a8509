"""Each kind of model that can be optimized, and the way in for it."""

import dataclasses
import os
from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from rewrite_engine.errors import ModelError, OptionError

from ..trace import TracedFunction
from .exporting import export
from .graph_module import check_inputs, optimize_graph_module
from .job import Inputs, Job, Outcome
from .program import optimize_program


def optimize_model(model: Any, job: Job) -> Outcome:
    if isinstance(model, ExportedProgram):
        if job.examples is not None:
            _check_examples(model, job.examples)
        return optimize_program(model, job)
    if isinstance(model, fx.GraphModule):
        return optimize_graph_module(model, job)
    if isinstance(model, TracedFunction):
        if job.free_inputs or job.free_outputs:
            raise OptionError(
                "a traced function keeps its signature, so its layouts cannot be freed"
            )
        # A call lays its arguments out as they were traced.
        as_traced = dataclasses.replace(job, examples=None, is_guarded=True)
        outcome = optimize_graph_module(model.graph_module, as_traced)
        return outcome._replace(model=model.with_graph(outcome.model))
    if isinstance(model, nn.Module):
        with job.pipeline.phase("export"):
            program = export(model, job.examples)
        outcome = optimize_program(program, job)
        with job.pipeline.phase("emit"):
            return outcome._replace(model=outcome.model.module())
    advice = ""
    if hasattr(model, "exported_program"):
        advice = "; pass its `exported_program()`"
    elif isinstance(model, dict):
        advice = "; a state_dict holds weights but no graph"
    elif isinstance(model, str | os.PathLike):
        advice = "; read a `.pt2` file with `torch.export.load`"
    elif callable(model):
        advice = "; give a plain function to `trace` first"
    raise ModelError(
        "a model is an ExportedProgram, a GraphModule, an nn.Module or a traced function, "
        f"not {type(model).__name__}{advice}"
    )


def _check_examples(program: ExportedProgram, examples: Inputs) -> None:
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    keywords = program.call_spec.in_spec.child(1).context if program.call_spec.in_spec else []
    if set(keywords) != set(examples.kwargs):
        given = sorted(examples.kwargs)
        raise ModelError(
            f"the model takes the keyword inputs {keywords}, but the examples have {given}"
        )
    values = pytree.tree_leaves((examples.args, [examples.kwargs[key] for key in keywords]))
    check_inputs([node for node, spec in specs if spec.kind == InputKind.USER_INPUT], values)
