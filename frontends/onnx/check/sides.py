"""One side of a rule's instance: as text, and as a model that ONNX Runtime can run."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from rewrite_engine.ir.terms import Term, Value
from rewrite_engine.language.unify import same

from ..building import Builder, Names
from ..ops import schemas, spelling
from ..ops.reshapes import Reshape
from ..shapes.symbols import Symbols
from .arguments import Leaf

Resolve = Callable[[Any], Any]
"""From a value as a rule sees it to the one that was generated."""

_SETTLED = 21
"""The first opset to try. ONNX Runtime's kernels lag behind the newest."""


def parts(values: Sequence[Value], resolve: Resolve) -> Iterator[Value]:
    for value in map(resolve, values):
        yield from parts(value.operands, resolve) if isinstance(value, Term) else ()
        yield value


def model_of(values: Sequence[Value], inputs: Mapping[Leaf, str], resolve: Resolve) -> ir.Model:
    """A leaf that is not among the `inputs` is a number."""
    for opset in range(_SETTLED, schemas.NEWEST):
        with contextlib.suppress(spelling.Unspelled):
            return _model_in(opset, values, inputs, resolve)
    return _model_in(schemas.NEWEST, values, inputs, resolve)


def _model_in(
    opset: int, values: Sequence[Value], inputs: Mapping[Leaf, str], resolve: Resolve
) -> ir.Model:
    known: dict[Value, Any] = {
        leaf: ir.val(name, schemas.DATA_TYPES[leaf.dtype], ir.Shape(leaf.shape))  # type: ignore[arg-type]
        for leaf, name in inputs.items()
    }
    graph = ir.Graph(list(known.values()), [], nodes=[], opset_imports={"": opset}, name="side")
    version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model = ir.Model(graph, ir_version=version)
    builder = Builder(opset, Symbols(), Names(model), has_initializers=False)
    for value in parts(values, resolve):
        if value not in known:
            operands = [known[resolve(x)] for x in getattr(value, "operands", ())]
            known[value] = _written(value, operands, builder)
    results = [known[resolve(value)] for value in values]
    tensors = [x for result in results for x in (result if isinstance(result, list) else [result])]
    outputs = [builder.op("Identity", tensor) for tensor in tensors]
    graph.extend(builder.nodes)
    graph.outputs.extend(outputs)
    return model


def _written(value: Value, operands: list[Any], builder: Builder) -> Any:
    if not isinstance(value, Term) or value.name == "Constant":
        return builder.array(np.array(value.type.number, schemas.DATA_TYPES[value.dtype].numpy()))
    if value.name == "getitem":
        return operands[0][value["index"]]
    if value.name == "permute":
        return builder.op("Transpose", *operands, perm=value["dims"]) if value.rank else operands[0]
    if value.name == "view":
        return builder.reshaped(operands[0], Reshape("Reshape", value.shape)).outputs[0]
    rank = value.operands[0].rank if operands else 0
    written = spelling.written(value.name, value.op.arguments(operands), builder.opset, rank)
    outputs = builder.node(value.name, *written, len(value.type.items) or 1).outputs
    return list(outputs) if value.type.items else outputs[0]


def shown(value: Any, names: Mapping[Leaf, str], resolve: Resolve) -> str:
    """As a rule would spell it."""
    value = resolve(value)
    if isinstance(value, tuple):
        return f"[{', '.join(shown(item, names, resolve) for item in value)}]"
    if isinstance(value, Leaf) or getattr(value, "name", "") == "Constant":
        return names.get(value) or repr(value.type.number)
    if not isinstance(value, Term):
        return f'"{value}"' if isinstance(value, str) else repr(value)
    spelled: list[str] = []
    for position, (name, default, _, is_tensor, *_) in enumerate(schemas.parameters(value.name)):
        if not same(value[name], default):
            is_positional = len(spelled) == position and (is_tensor or value.name.islower())
            spelled.append(f"{name}=" * (not is_positional) + shown(value[name], names, resolve))
    return f"{value.name}({', '.join(spelled)})"
