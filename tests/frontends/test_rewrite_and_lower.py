"""`rewrite_and_lower` as a stand-in for `to_edge_transform_and_lower`. Ethos-U has its own file."""

import inspect

import pytest
import torch
from edge_cases import Model, nchw, nhwc
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from executorch.exir.pass_manager import ExportedProgramPassManager, PassManager
from executorch.runtime import Runtime
from torch.fx.passes.infra.pass_base import PassResult

from rewrite_engine import ModelError, OptionError
from rewrite_engine.frontends.executorch import rewrite_and_lower


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.randn(3))

    def forward(self, x):
        return nchw(nhwc(x) * self.scale)


class TakesNothing(Partitioner):
    def partition(self, exported_program):
        return PartitionResult(exported_program, {})


X = torch.randn(1, 3, 4, 5)


def exported(module=None):
    return torch.export.export(module or Scaled(), (X,))


def lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "rewrite_engine"]


def test_it_takes_the_arguments_of_the_function_that_it_replaces():
    undecorated = inspect.getclosurevars(to_edge_transform_and_lower).nonlocals["func"]
    theirs = inspect.signature(undecorated).parameters.values()
    ours = inspect.signature(rewrite_and_lower).parameters.values()
    assert [(p.name, p.default) for p in theirs] == [
        (p.name, p.default) for p in ours if p.kind is not p.KEYWORD_ONLY
    ]


def test_several_methods_and_several_partitioners_run_in_the_runtime(caplog):
    modules = {"a": Scaled(), "b": Scaled(), "c": Scaled()}
    for module in modules.values():
        module.scale = modules["a"].scale  # Methods share a weight by its name.
    dynamic = XnnpackPartitioner(config_precisions=ConfigPrecisionType.DYNAMIC_QUANT)
    lowered = rewrite_and_lower(
        {name: exported(module) for name, module in modules.items()},
        partitioner={"a": [dynamic, XnnpackPartitioner()], "b": [XnnpackPartitioner()]},
        constant_methods={"version": 7},
    )
    assert isinstance(lowered, EdgeProgramManager) and lines(caplog) == []
    reports = lowered.rewrite_reports
    assert [report.after.permutes for report in reports.values()] == [0, 0, 0]
    assert [report.target.after.partitions for report in reports.values()] == [1, 1, 0]
    assert reports["a"].target.name == reports["b"].target.name == "xnnpack"
    program = Runtime.get().load_program(lowered.to_executorch().buffer)
    for name, module in modules.items():
        torch.testing.assert_close(program.load_method(name).execute([X])[0], module(X))
    assert program.load_method("version").execute([]) == [7]


def test_an_unknown_partitioner_gets_the_safe_default_and_a_line(caplog):
    report = rewrite_and_lower(exported(), partitioner=[TakesNothing()]).rewrite_reports["forward"]
    assert lines(caplog) == ["no target is known for TakesNothing, so the safe default is used"]
    assert (report.target.before.ops_off_device, report.target.after.ops_off_device) == (3, 1)
    assert "1 x mul off the device: no partitioner took it" in str(report)


@pytest.mark.parametrize(
    "wrap", [list, lambda p: {"forward": p}, PassManager, ExportedProgramPassManager]
)
def test_the_callers_passes_run_first(wrap):
    seen = []

    def count(module):
        seen.append(str(module.graph).count("target=executorch.exir.dialects.edge._ops.aten.perm"))
        return PassResult(module, False)

    report = rewrite_and_lower(exported(), wrap([count])).rewrite_reports["forward"]
    assert seen == [2] and report.after.permutes == 0


def test_a_result_that_the_partitioner_takes_less_of_is_not_used(tmp_path):
    rules = tmp_path / "worse.rules"
    rules.write_text("replace r: sigmoid(x) => erf(x)")
    program = exported(torch.nn.Sigmoid())
    lowered = rewrite_and_lower(program, partitioner=[XnnpackPartitioner()], rules=[rules])
    report = lowered.rewrite_reports["forward"]
    assert report.target.after.ops_off_device == 0
    assert report.rules["r"].outcome == "matched, not chosen"


def test_a_result_that_the_back_end_fails_on_is_not_used(tmp_path, caplog):
    # XNNPACK's partitioner takes a pool of three axes, and its compiler does not.
    rules = tmp_path / "pool.rules"
    rules.write_text("replace r: erf(x) => avg_pool2d(x, [1, 1], [1, 1], [0, 0], False, False)")
    program = torch.export.export(Model(lambda _, x: x.erf()), (X[0],))
    lowered = rewrite_and_lower(program, partitioner=[XnnpackPartitioner()], rules=[rules])
    assert lowered.rewrite_reports["forward"].rules["r"].outcome == "matched, not chosen"
    assert "erf" in str(lowered.exported_program().graph)
    assert lines(caplog)[0].startswith("the rewrite is not used, since lowering it fails")


def test_freed_layouts_are_in_the_report():
    class Last(torch.nn.Module):
        def forward(self, x):
            return nhwc(x.relu())

    lowered = rewrite_and_lower(exported(Last()), free_outputs=[0])
    order = lowered.rewrite_reports["forward"].output_orders[0]
    assert order == (0, 3, 1, 2)
    assert torch.equal(lowered.exported_program().module()(X), Last()(X).permute(order))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"programs": Scaled()}, ModelError, "export it with"),
        ({"partitioner": TakesNothing()}, OptionError, r"write `\[TakesNothing"),
        ({"target": "npu"}, OptionError, "the targets are .*ethos-u85"),
        ({"free_inputs": [3]}, OptionError, "input"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(options, error, message):
    with pytest.raises(error, match=message):
        rewrite_and_lower(**{"programs": exported(), **options})
