"""Running a function on fake tensors to get its graph, with captured tensors as inputs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from rewrite_engine.errors import ModelError, RewriteError

from .arguments import Arguments
from .tensors import TensorSpec, TensorType, memory_order
from .trees import Immediate, Outline, leaves, outline_of, tensors_in

_DATA: Any = torch.Tensor.data


@dataclass(frozen=True)
class GraphInput:
    """What the graph assumes of one placeholder, and whether it writes to it."""

    path: str
    type: TensorType
    strides: tuple[int, ...]
    is_mutated: bool


@dataclass(frozen=True)
class Recording:
    graph_module: fx.GraphModule
    inputs: tuple[GraphInput, ...]
    captures: tuple[torch.Tensor, ...]
    result: Outline


def record(
    fn: Callable[..., Any], arguments: Arguments, examples: Sequence[torch.Tensor | TensorSpec]
) -> Recording:
    """Trace `fn` on fakes of `examples`, which are the tensors of `arguments`."""
    # Imported late: it loads sympy, which a program that never traces need not wait for.
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    try:
        # The graph must not depend on the mode of whoever happens to trace it.
        with torch.inference_mode(False), torch.enable_grad():
            return _record(fn, arguments, examples)
    except RewriteError:
        raise
    except (GuardOnDataDependentSymNode, DataDependentOutputException) as error:
        raise ModelError(
            "cannot trace the function: its Python code depends on a tensor's values; "
            "use torch.cond or torch.where to choose by value"
        ) from error
    except Exception as error:
        raise ModelError(f"cannot trace the function: {type(error).__name__}: {error}") from error


def _record(
    fn: Callable[..., Any], arguments: Arguments, examples: Sequence[torch.Tensor | TensorSpec]
) -> Recording:
    from torch._dynamo import config as dynamo_config
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    fake_mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    captures = _Captures(fake_mode)
    parameters: list[torch.Tensor] = []
    paths = arguments.tensor_paths()
    # A fresh fake for each position, so that a tensor given twice is two inputs.
    fakes = [_fake_like(*pair, fake_mode) for pair in zip(examples, paths, strict=True)]
    results: list[Outline] = []

    def flat_function(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        parameters.extend(tensors)
        captures.proxy_mode = get_proxy_mode()
        args, kwargs = arguments.build(iter(tensors))
        with captures:
            returned = fn(*args, **kwargs)
        outputs: list[torch.Tensor] = []
        results.append(outline_of(returned, outputs))
        _check_result(results[0], outputs)
        return tuple(map(captures.to_fake, outputs))

    # torch.cond compiles its branches, and would make symbols of numbers seen to change.
    with dynamo_config.patch(automatic_dynamic_shapes=False, specialize_float=True), fake_mode:
        module = make_fx(
            flat_function, tracing_mode="fake", pre_dispatch=True, _allow_fake_constant=True
        )(*fakes)

    captures.proxy_mode = None
    captured = _lift_captures(module, captures)
    fakes = [*parameters, *map(captures.to_fake, captured)]
    paths += (f"capture_{number}" for number in range(len(captured)))
    _name_placeholders(module, paths)
    module = _enclose_mode_switches(module)
    _fill_in_values(module, fake_mode)
    inputs = tuple(
        GraphInput(path, TensorType.of(fake), fake.stride(), fake._version > 0)
        for path, fake in zip(paths, fakes, strict=True)
    )
    return Recording(module, inputs, captured, results[0])


def _fake_like(tensor: torch.Tensor | TensorSpec, path: str, mode: FakeTensorMode) -> torch.Tensor:
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    if isinstance(tensor, torch.Tensor) and (
        tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized
    ):
        raise ModelError(f"{path} is sparse, nested or quantized; only dense tensors are traced")
    with torch._C.DisableTorchFunction(), disable_proxy_modes_tracing(), mode:
        return torch.empty_permuted(
            tensor.shape, memory_order(tensor), dtype=tensor.dtype, device=tensor.device
        )


class _Captures(TorchFunctionMode):
    """Swaps each real tensor for one fake, so that tracing neither reads nor changes its data."""

    def __init__(self, fake_mode: FakeTensorMode) -> None:
        super().__init__()
        self.proxy_mode: Any = None
        self._fake_mode = fake_mode
        # Keyed by id. Each table keeps the other's keys alive.
        self._fakes: dict[int, torch.Tensor] = {}
        self._reals: dict[int, torch.Tensor] = {}

    def to_fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            raise ModelError("cannot trace through vmap or another torch.func transform")
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._fakes:
            fake = _fake_like(tensor, "a captured tensor", self._fake_mode)
            self._fakes[id(tensor)], self._reals[id(fake)] = fake, tensor
            if self.proxy_mode is not None:
                self._record_as_attribute(tensor, fake)
        return self._fakes[id(tensor)]

    def _record_as_attribute(self, tensor: torch.Tensor, fake: torch.Tensor) -> None:
        """Tie the fake to a node; the tracer would take an unknown one for a constant."""
        from torch.fx.experimental.proxy_tensor import track_tensor_tree

        tracer = self.proxy_mode.tracer
        with torch._C.DisableTorchFunction():
            proxy = tracer.proxy(tracer.create_arg(tensor))
            track_tensor_tree(fake, proxy, constant=None, tracer=tracer)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Inside torch.cond, the compiler itself turns captured tensors into operands.
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        # The tracer cannot see `.data` being read or set.
        if func == _DATA.__get__:
            func = torch.Tensor.detach
        elif func == _DATA.__set__:
            raise ModelError("cannot trace an assignment to a tensor's .data; use copy_()")
        args, kwargs = pytree.tree_map_only(torch.Tensor, self.to_fake, (args, kwargs))
        result = func(*args, **kwargs)
        # `self.count += 1` stores what the op returns, and that must not be the fake.
        return self._reals.get(id(result), result)


def _check_result(result: Outline, outputs: Sequence[object]) -> None:
    if any(isinstance(output, TensorSpec) for output in outputs):
        raise ModelError("the function returns a TensorSpec, which only stands for an argument")
    for path, leaf in leaves(result, "result"):
        if not isinstance(leaf, Immediate):
            continue
        parts = leaf.value if isinstance(leaf.value, torch.Size) else [leaf.value]
        if any(isinstance(part, torch.SymInt | torch.SymFloat | torch.SymBool) for part in parts):
            raise ModelError(
                f"{path} is a number that depends on a tensor's values; return it as a tensor"
            )
        if any(isinstance(tensor, FakeTensor) for tensor in tensors_in(leaf.value)):
            raise ModelError(
                f"{path} is a {type(leaf.value).__name__} that holds tensors but is no pytree; "
                "return a tuple or dict, or register it, as torch.export.register_dataclass does"
            )


def _outside_tensors(module: fx.GraphModule) -> list[tuple[fx.Node, torch.Tensor]]:
    """The attributes that came from outside the function; `torch.tensor([1])` is its own."""
    return [
        (node, value)
        for node in module.graph.find_nodes(op="get_attr")
        if isinstance(value := getattr(module, str(node.target)), torch.Tensor)
        and {user.target for user in node.users} != {torch.ops.aten.lift_fresh_copy.default}
    ]


def _lift_captures(module: fx.GraphModule, captures: _Captures) -> tuple[torch.Tensor, ...]:
    """Turn the attributes for captured tensors into placeholders, in order of first use."""
    for part in module.modules():
        if part is not module and isinstance(part, fx.GraphModule) and _outside_tensors(part):
            raise ModelError(
                "a branch or loop body captures a tensor that torch did not pass to it; "
                "use torch.cond, or give the tensor as an operand"
            )
    graph = module.graph
    attributes = _outside_tensors(module)
    placeholders: dict[torch.Tensor, fx.Node] = {}  # Tensors hash by identity.
    for node, tensor in attributes:
        if isinstance(tensor, FakeTensor):
            raise ModelError(
                "the function uses a tensor that tracing cannot follow, "
                "such as one that it stored during an earlier trace"
            )
        if node.users:  # It has none if only its shape was read.
            if tensor not in placeholders:
                with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
                    placeholders[tensor] = graph.placeholder("capture")
                placeholders[tensor].meta["val"] = captures.to_fake(tensor)
            node.replace_all_uses_with(placeholders[tensor])
        graph.erase_node(node)
    for name in {str(node.target) for node, _ in attributes}:
        delattr(module, name)
    return tuple(placeholders)


def _name_placeholders(module: fx.GraphModule, paths: Sequence[str]) -> None:
    for node, path in zip(module.graph.find_nodes(op="placeholder"), paths, strict=True):
        # A path holds the user's dict keys, and the name ends up in generated Python.
        name = "_".join(re.findall("[A-Za-z0-9]+", path))
        node._rename(f"input_{name}" if name in ("", "self") else name)
        node.target = node.name


def _fill_in_values(module: fx.GraphModule, fake_mode: FakeTensorMode) -> None:
    for part in module.modules():
        if not isinstance(part, fx.GraphModule):
            continue
        for node in part.graph.nodes:
            if node.op == "output":
                node.meta["val"] = fx.map_arg(node.args[0], lambda source: source.meta["val"])
            elif node.op == "get_attr" and isinstance(
                constant := getattr(part, str(node.target)), torch.Tensor
            ):
                node.meta["val"] = fake_mode.from_tensor(constant)
            else:
                node.meta.setdefault("val", None)


def _enclose_mode_switches(module: fx.GraphModule) -> fx.GraphModule:
    """Make sub-graphs of `no_grad` and `autocast` blocks, as torch.export does.

    Left as they are recorded, their ends would be side effects that no data flow orders.
    """
    from torch._export.passes.replace_autocast_with_hop_pass import replace_autocast_with_hop_pass
    from torch._export.passes.replace_set_grad_with_hop_pass import replace_set_grad_with_hop_pass

    module.recompile()
    module, _ = replace_set_grad_with_hop_pass(module, None)
    module, _ = replace_autocast_with_hop_pass(module, None)
    return module
