"""Where the engine runs inside Arm's pass manager: after its last pass, on each partition."""

import contextlib
import copy
import logging
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from executorch.backends.arm._passes import (
    EnsureUniqueOutputNodesPass,
    NormalizeDelegateIOLayoutPass,
    arm_pass_manager,
)
from executorch.backends.arm.tosa.backend import TOSABackend
from executorch.exir.backend.partitioner import DelegationSpec
from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassResult

from rewrite_engine.errors import OptionError, RuleError, first_line
from rewrite_engine.frontend import Orders
from rewrite_engine.pipeline import Pipeline
from rewrite_engine.report.device import DeviceFigures
from rewrite_engine.report.summary import Report

from . import edges, ethos

_OWNER = "rewrite_engine_seam"
"""The key in a node's metadata. Arm's passes are not told which partitioner they work for."""
_REGISTRY = threading.Lock()
_log = logging.getLogger("rewrite_engine")


class _Pass(threading.local):
    """Arm's registry is global, so other threads' pass managers may run this too."""

    def __init__(self, function: Callable[[ExportedProgram], bool]) -> None:
        self.function, self.__name__ = function, "RewriteEngine"
        self.exported_program: ExportedProgram | None = None
        """Set by the manager, except for the body of a branch or a loop."""

    def __call__(self, module: fx.GraphModule) -> PassResult:
        program = self.exported_program
        if program is None or not self.function(program):
            return PassResult(module, False)
        return PassResult(program.graph_module, True)


class ArmSeam:
    """Rewrites the partitions that its `partitioner` makes, for as long as it is `installed`."""

    def __init__(self, partitioner: Any, new_pipeline: Callable[[], Pipeline]) -> None:
        self.new_pipeline = new_pipeline
        self.reports: list[Report] = []
        self.stock = DeviceFigures()
        """What a survey found of all the partitions, before their edges were freed."""
        self.reasons: dict[str, str] = {}
        """Why the partitioner refused a node, by its name."""
        self.partitioner = copy.copy(partitioner)
        self.partitioner._tag_module = self._tag_module
        self._tag_stock = partitioner._tag_module
        self._name = uuid.uuid4().hex
        self._current = threading.local()

    def _tag_module(self, module: fx.GraphModule, program: Any, reporter: Any) -> set[str]:
        tags: set[str] = self._tag_stock(module, program, reporter)
        self.reasons |= {node.name: why for node, why in reporter._rejected_nodes.items()}
        for node in module.graph.nodes:
            if node.meta.get("delegation_tag") in tags:
                node.meta[_OWNER] = self._name
        return tags

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        first, last = _Pass(self._begin), _Pass(self._finish)
        registry = arm_pass_manager._registered_pass_insertions
        with _REGISTRY:
            arm_pass_manager.register_pass_insertions_before(NormalizeDelegateIOLayoutPass, [first])
            arm_pass_manager.register_pass_insertions_after(EnsureUniqueOutputNodesPass, [last])
        try:
            yield
        finally:
            # Arm can only clear all, and the caller may have passes of their own there.
            with _REGISTRY:
                for kind, entry in list(registry.items()):
                    if first in entry.before_passes or last in entry.after_passes:
                        entry.before_passes = [p for p in entry.before_passes if p is not first]
                        entry.after_passes = [p for p in entry.after_passes if p is not last]
                        if not entry.before_passes and not entry.after_passes:
                            del registry[kind]

    def _begin(self, program: ExportedProgram) -> bool:
        """Later passes rename the outputs, and need not keep any node's metadata."""
        calls = [node for node in program.graph.nodes if node.op == "call_function"]
        is_own = self._name in [node.meta.pop(_OWNER) for node in calls if self._owns(node)]
        has_bodies = any(isinstance(m, fx.GraphModule) for m in program.graph_module.children())
        self._current.is_wanted = is_own and not has_bodies
        self._current.outputs = [node.name for node in program.graph.output_node().args[0]]
        return False

    def _owns(self, node: fx.Node) -> bool:
        return bool(node.meta.get(_OWNER) == self._name)

    def _finish(self, program: ExportedProgram) -> bool:
        if not getattr(self._current, "is_wanted", False):
            return False
        try:
            return self._handle(program)
        except (OptionError, RuleError):
            raise
        except Exception as error:
            # What stock ExecuTorch can lower must not fail for being offered to the engine.
            _log.warning("a partition is left as Arm's passes made it: %s", first_line(error))
            return False

    def _handle(self, program: ExportedProgram) -> bool:
        stock = [self.stock, *[report.target.before for report in self.reports if report.target]]
        arena = max(figures.peak_memory for figures in stock)
        result, report = ethos.rewrite_partition(program, self.new_pipeline, arena)
        self.reports.append(report)
        if result is program:
            return False
        # The manager copies the graph and the signature back, and shares the weights' tables.
        program._graph_module, program._graph_signature = (
            result.graph_module,
            result.graph_signature,
        )
        program.state_dict.update(result.state_dict)
        program.constants.update(result.constants)
        return True


class ArmSurvey(ArmSeam):
    """Changes nothing, but finds the orders that the partitions would like at the model's edges."""

    def __init__(
        self,
        partitioner: Any,
        new_pipeline: Callable[[], Pipeline],
        free_inputs: Sequence[int],
        free_outputs: Sequence[int],
    ) -> None:
        super().__init__(partitioner, new_pipeline)
        self.input_orders: Orders = {}
        self.output_orders: Orders = {}
        self._freed = free_inputs, free_outputs
        # The back end need not go on to Vela.
        spec = TOSABackend.filter_tosa_compile_specs(partitioner.compile_spec)
        spec.dump_intermediate_artifacts_to(None)
        self.partitioner.delegation_spec = DelegationSpec(TOSABackend.__name__, spec._to_list())

    def _tag_module(self, module: fx.GraphModule, program: Any, reporter: Any) -> set[str]:
        self._inputs, self._outputs = edges.quantized_edges(program, *self._freed)
        return super()._tag_module(module, program, reporter)

    def _handle(self, program: ExportedProgram) -> bool:
        pipeline = self.new_pipeline()
        self.stock += ethos.on_device(ethos.compiled(program, pipeline))
        inputs = _positions(program.graph_signature.user_inputs, self._inputs)
        outputs = _positions(self._current.outputs, self._outputs)
        if inputs or outputs:
            before, after = ethos.best_orders(program, pipeline, list(inputs), list(outputs))
            self.input_orders |= {inputs[place]: order for place, order in before.items()}
            self.output_orders |= {outputs[place]: order for place, order in after.items()}
        return False


def _positions(names: Sequence[Any], edges: dict[int, fx.Node]) -> dict[int, int]:
    """From a partition's inputs or outputs to the model's."""
    return {names.index(node.name): i for i, node in edges.items() if node.name in names}
