"""A rule written as two traced functions."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.errors import RuleError
from rewrite_engine.ir.terms import OPAQUE, Value
from rewrite_engine.language.patterns import Call, Let, OpPattern, Var, names
from rewrite_engine.language.rule import Rule

from .lower.boundary import Boundary
from .lower.lowering import Lowered, lower
from .models.graph_module import annotate_module
from .trace import TracedFunction


def rule_from_example(
    name: str, before: TracedFunction, after: TracedFunction, *, replace: bool = False
) -> Rule:
    """The rule that what `before` computes equals what `after` does.

    It applies to tensors of the examples' dtypes and shapes. If both functions are pointwise over
    tensors of one shape, no shape can matter, and it applies to any.
    """
    _check_signatures(name, before, after)
    left, right = _Side(name, before, "before"), _Side(name, after, "after")
    types = [left.graph.nodes[index].type for index in left.inputs]
    is_general = left.is_pointwise and right.is_pointwise
    variables = [
        Var(left.lowered.sources[index].name, dtype=t.dtype, shape=None if is_general else t.shape)  # type: ignore[arg-type]
        for index, t in zip(left.inputs, types, strict=True)
    ]
    roots = left.patterns(variables)
    if any(index in left.inputs for index in left.graph.outputs):
        raise RuleError(f"rule {name}: `before` returns an argument as it is, which matches no op")
    outputs, bindings = right.outputs([Var(variable.name) for variable in variables])
    matched = [Var(variable.name) for variable in variables if variable.name in names(roots)]
    for variable in variables:
        if variable not in matched and variable.name in names((outputs, *bindings)):
            raise RuleError(f"rule {name}: `after` reads `{variable.name}`, and `before` does not")
    conditions = [Call(have_one_shape, *matched)] if is_general and len(matched) > 1 else []
    if right.devices:
        conditions += [Call(is_on, variable, right.devices) for variable in matched]
    return Rule(name, roots, outputs, when=[*conditions, *bindings], replace=replace)


def have_one_shape(*tensors: Value) -> bool:
    return len({tensor.shape for tensor in tensors}) == 1


def is_on(tensor: Value, devices: Sequence[str]) -> bool:
    return tensor.type.device in devices


def _check_signatures(name: str, before: object, after: object) -> None:
    if not isinstance(before, TracedFunction) or not isinstance(after, TracedFunction):
        found = type(after if isinstance(before, TracedFunction) else before).__name__
        raise RuleError(f"rule {name}: both sides must come from `trace`, and one is a {found}")
    for agree, what in ((before.inputs_match, "arguments"), (before.outputs_match, "results")):
        if not agree(after):
            both = "\n".join(side.format(types=True) for side in (before, after))
            raise RuleError(f"rule {name}: `before` and `after` differ in their {what}:\n{both}")


class _Side:
    """One function, as the engine's terms."""

    def __init__(self, rule: str, function: TracedFunction, side: str) -> None:
        def refusal(reason: str) -> RuleError:
            return RuleError(f"rule {rule}: `{side}` {reason}")

        annotated = annotate_module(function.graph_module, None)
        boundary = Boundary(exact_strides=True, is_guarded=True)
        self.lowered: Lowered = lower(annotated, boundary, rule_set([]), {})
        self.graph = self.lowered.graph
        kinds = [source.op for source in self.lowered.sources]
        self.inputs = [index for index, kind in enumerate(kinds) if kind == "placeholder"]
        if function.captures:
            raise refusal("uses a tensor that is not among its arguments; pass it as one")
        for node, kind in zip(self.graph.nodes, kinds, strict=True):
            if kind != "placeholder" and (node.op.variant == OPAQUE or "." in node.op.name):
                raise refusal(
                    f"holds `{node.op.name}`, which no rule can: "
                    "it writes, is random, is control flow or a stored tensor, or depends on memory"
                )
        if not self.graph.outputs:
            raise refusal("returns no tensor")
        self._uses = Counter(
            [*self.graph.outputs, *(i for n in self.graph.nodes for i in n.inputs)]
        )

    @property
    def is_pointwise(self) -> bool:
        """Whether every element is computed alike, from the same place in each argument."""
        nodes, dialect = self.graph.nodes, self.lowered.dialect
        shapes = {node.type.shape for node in nodes}
        return (
            len(shapes) == 1
            and 0 not in shapes.pop()
            and all(
                index in self.inputs
                or node.op.name == "_to_copy"
                or dialect.has_tag(node.op, "pointwise")
                for index, node in enumerate(nodes)
            )
        )

    @property
    def devices(self) -> tuple[str, ...]:
        """Those of the arguments, if some op names a device and so ties the function to them."""
        nodes = self.graph.nodes
        if all(node.op.params.get("device") is None for node in nodes):
            return ()
        return tuple(dict.fromkeys(nodes[index].type.device for index in self.inputs))

    def patterns(self, variables: Sequence[Var]) -> tuple[Any, ...]:
        """A value with several uses is spelled out at the first, and named for the others."""
        known: dict[int, Any] = dict(zip(self.inputs, variables, strict=True))

        def pattern(index: int) -> Any:
            if index in known:
                return known[index]
            call = self._call(index, list(map(pattern, self.graph.nodes[index].inputs)))
            known[index] = Var(self.lowered.sources[index].name)
            return call.named(known[index]) if self._uses[index] > 1 else call

        return tuple(map(pattern, self.graph.outputs))

    def outputs(self, variables: Sequence[Var]) -> tuple[tuple[Any, ...], list[Let]]:
        """The results, and a binding for each value with several uses."""
        known: dict[int, Any] = dict(zip(self.inputs, variables, strict=True))
        bindings = []
        for index, node in enumerate(self.graph.nodes):
            if index not in known:
                known[index] = self._call(index, [known[operand] for operand in node.inputs])
                if self._uses[index] > 1:
                    bindings.append(Let(Var(f"new.{index}"), known[index]))
                    known[index] = bindings[-1].pattern
        return tuple([known[index] for index in self.graph.outputs]), bindings

    def _call(self, index: int, operands: Sequence[Any]) -> OpPattern:
        op = self.graph.nodes[index].op
        return OpPattern(op.name, *op.arguments(operands).values())
