"""What a back end declares about its own ops: axes, layouts and costs."""

import pytest
import torch
from rule_helpers import run, write

NHWC, NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
IMAGE = (2, 3, 4, 5)

_library = torch.library.Library("toy", "DEF")
for _schema, _kernel in {
    "scan(Tensor x, int dim) -> Tensor": lambda x, dim: x.cumsum(dim).contiguous(),
    "lookup(Tensor x, Tensor table) -> Tensor": lambda x, table: (x * table.sum()).contiguous(),
    "blur_nchw(Tensor x) -> Tensor": lambda x: x.cumsum(2).contiguous(),
    "blur_nhwc(Tensor x) -> Tensor": lambda x: x.cumsum(1).contiguous(),
}.items():
    _library.impl(_library.define(_schema), _kernel, "CompositeExplicitAutograd")
toy = torch.ops.toy

TWO_LAYOUTS = """include "layout"
rule blur_layouts:
    toy::blur_nchw(x) <=> permute(toy::blur_nhwc(permute(x, [0, 2, 3, 1])), [0, 3, 1, 2])
"""


@pytest.mark.parametrize("axis", [1, -3])
def test_one_line_lets_permutes_cross_an_op(tmp_path, axis):
    def function(x):
        return toy.scan(x.permute(NCHW), axis).permute(NHWC)

    assert run("layout", function, IMAGE).report.after.permutes == 2
    path = write(tmp_path, "op toy::scan(x: tensor, dim: axis)")
    assert run(["layout", path], function, IMAGE).graph == "scan(x, 3)"


def test_images_may_have_no_spatial_axis(tmp_path):
    path = write(tmp_path, "op toy::scan(x: images, dim: spatial)")
    assert run(["layout", path], lambda x: toy.scan(x.t(), 0).t()).report.after.permutes == 2


def test_a_fixed_operand_stays_as_it_is(tmp_path):
    path = write(tmp_path, "op toy::lookup(x: tensor, table: fixed)")
    graph = run([path, "layout"], lambda x, y: toy.lookup(x.t(), y).t(), (3, 3), (3, 3)).graph
    assert graph == "lookup(x, y)"


def test_a_description_holds_only_under_its_condition(tmp_path):
    rules = ["layout", write(tmp_path, "op toy::scan(x: tensor, dim: axis) if dim == 0")]
    assert run(rules, lambda x: toy.scan(x.t(), 0).t()).graph == "scan(x, 1)"
    assert run(rules, lambda x: toy.scan(x.t(), 1).t()).report.after.permutes == 2


def test_an_op_in_two_layouts_takes_the_one_at_hand(tmp_path):
    path = write(tmp_path, TWO_LAYOUTS)
    graph = run(path, lambda x: toy.blur_nchw(x.permute(NCHW)).relu().permute(NHWC), IMAGE).graph
    assert graph == "relu(blur_nhwc(x))"
    graph = run(path, lambda x: toy.blur_nhwc(x.permute(NHWC)).relu().permute(NCHW), IMAGE).graph
    assert graph == "relu(blur_nchw(x))"
    assert run(path, lambda x: toy.blur_nchw(x), IMAGE).graph == "blur_nchw(x)"


@pytest.mark.parametrize(
    "price", ["forbid toy::blur_nchw(_)", "cost toy::blur_nchw(x) = 100 * bytes(x)"]
)
def test_a_dear_op_is_worth_two_permutes_for_a_whole_chain(tmp_path, price):
    path = write(tmp_path, TWO_LAYOUTS + price)
    graph, report = run(path, lambda x: toy.blur_nchw(toy.blur_nchw(x).relu()), IMAGE)
    assert graph.count("blur_nhwc") == 2
    assert report.after.permutes == 2


@pytest.mark.parametrize("price", ["forbid {} if {}", "cost {} = 1e9 if {}"])
def test_a_forbidden_or_dear_permute_is_made_elsewhere(tmp_path, price):
    def function(x):
        return x.to(torch.float16).t().to(torch.float32).contiguous()

    narrow = "(_to_copy(x, dtype=torch.float16)"
    assert f"t{narrow}" in run("layout", function).graph
    path = write(tmp_path, price.format("permute(x, _)", "dtype(x) == 'float16'"))
    graph, report = run(["layout", path], function)
    assert f"t{narrow}" not in graph and f"permute{narrow}" not in graph
    assert report.after.permutes == 1


def test_a_forbidden_op_stays_if_nothing_can_replace_it(tmp_path):
    graph, report = run(["layout", write(tmp_path, "forbid sin(_)")], lambda x: x.sin().t().t())
    assert graph == "sin(x)"
    assert report.to_dict()["after"]["cost"] is None


def test_the_latest_cost_that_fits_counts(tmp_path):
    path = write(tmp_path, "cost sin(x) = 7  cost sin(x) = 9 if rank(x) == 1")
    assert run(path, lambda x: x.sin(), (2,)).report.after.cost == 9
    assert run(path, lambda x: x.sin(), (2, 2)).report.after.cost == 7
