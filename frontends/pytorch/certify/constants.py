"""The contents of weights, and of the nodes that read nothing else."""

import operator
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from ..ops import natures
from ..ops.calls import Annotated, map_arg

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_STRIP = 128


class Constants:
    def __init__(self, graph: Annotated) -> None:
        self.graph = graph
        self.stored: dict[fx.Node, Any] = {}
        self.unknown: set[fx.Node] = set()
        """Nodes that depend on an input, or on memory that has been written."""
        self._indices: dict[fx.Node, Any] = {}

    def indices(self, node: fx.Node) -> Any:
        """`None` unless it is a constant. It is on the meta device if a weight behind it is."""
        try:
            return self.contents(node, self._indices, torch.device("cpu"))
        except (RuntimeError, IndexError):
            has_data = all(map(has_contents, filter(torch.is_tensor, self._indices.values())))
            return None if has_data else torch.empty(0, device="meta")

    def contents(
        self, last: fx.Node, known: dict[fx.Node, Any], instead_of_meta: Any = None
    ) -> Any:
        pending = [last]
        while pending:
            node = pending[-1]
            if node in self.stored:
                known[node] = self.stored[node]
            elif node in self.unknown or (function := self._function(node)) is None:
                self.unknown.update(pending[:1])
                return None
            elif missing := [source for source in node._input_nodes if source not in known]:
                pending += missing
                continue
            elif node not in known:
                call = self.graph.calls.get(node, node)
                args, kwargs = map_arg((call.args, dict(call.kwargs)), known.__getitem__)
                if instead_of_meta and str(kwargs.get("device")) == "meta":
                    kwargs = {**kwargs, "device": instead_of_meta}
                known[node] = function(*args, **kwargs)
            pending.pop()
        return known[last]

    def _function(self, node: fx.Node) -> Any:
        if (call := self.graph.calls.get(node)) is None:
            return operator.getitem if node.target is operator.getitem else None
        op = natures.functional_form(call.op) or call.op
        return op if op.namespace == "aten" and natures.is_pure(op, call.arguments) else None


def has_contents(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and not isinstance(tensor, FakeTensor)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Of two tensors of one type."""
    if a.layout != torch.strided or a.is_quantized or type(a.data) is not torch.Tensor:
        a, b = (t.dequantize() if t.is_quantized else t.to_dense() for t in (a, b))
        return bool(((a == b) | ((a != a) & (b != b))).all())
    if a.is_complex():
        a, b = (torch.view_as_real(t.resolve_conj()) for t in (a, b))
    a, b = (t.detach().resolve_neg().view(_INTEGERS[t.element_size()]) for t in (a, b))
    if a.dim() != 2 or not a.is_cpu or b.is_contiguous():
        return torch.equal(a, b)
    # A transposed matrix is read twice as fast in strips that fit the cache.
    strips = zip(a.split(_STRIP, 1), b.split(_STRIP, 1), strict=True)
    return all(np.array_equal(x.numpy(), y.contiguous().numpy()) for x, y in strips)
