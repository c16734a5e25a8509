"""The e-graph export, read as another tool would read it."""

import json
import math

import torch
from egglog import bindings

from rewrite_engine import optimize
from rewrite_engine.report.egraph_json import FORBIDDEN_COST

X = torch.randn(2, 3, 4)


class Sandwich(torch.nn.Module):
    def forward(self, x):
        return x.permute(1, 2, 0).relu().permute(2, 0, 1)


class Branches(torch.nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))


def exported(result):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(result.egraph_json(), parse_constant=refuse)


def cheapest_trees(egraph):
    """The cost of each e-class, found with nothing but the file."""
    nodes = egraph["nodes"]
    best = dict.fromkeys(egraph["class_data"], math.inf)
    for _ in best:
        for node in nodes.values():
            cost = node["cost"] + sum(best[nodes[child]["eclass"]] for child in node["children"])
            best[node["eclass"]] = min(best[node["eclass"]], cost)
    return best


def test_the_fields_are_those_that_egglog_writes():
    reference = bindings.EGraph()
    reference.run_program(*reference.parse_program("(datatype Term (Leaf)) (Leaf)"))
    theirs = json.loads(reference.serialize([]).to_json())
    ours = exported(optimize(Sandwich(), (X,)))
    assert ours.keys() == theirs.keys()
    for part in ("nodes", "class_data"):
        [expected] = theirs[part].values()
        for entry in ours[part].values():
            assert {k: type(v) for k, v in entry.items()} == {
                k: type(v) for k, v in expected.items()
            }


def test_another_extractor_finds_our_cost_despite_cycles():
    result = optimize(Sandwich(), (X,))
    egraph, report = exported(result), result.report
    nodes = egraph["nodes"]
    assert (len(nodes), len(egraph["class_data"])) == (report.enodes, report.eclasses)
    edges = {(n["eclass"], nodes[c]["eclass"]) for n in nodes.values() for c in n["children"]}
    assert any((child, parent) in edges for parent, child in edges)
    [root] = egraph["root_eclasses"]
    assert egraph["class_data"][root] == {"type": "float32[2, 3, 4]"}
    assert cheapest_trees(egraph)[root] == report.after.cost < report.before.cost
    assert "permute(self=_, dims=(1, 2, 0))" in {node["op"] for node in nodes.values()}


def test_a_forbidden_node_has_a_finite_cost():
    result = optimize(Sandwich(), (X,), cost=lambda t: math.inf if t.name == "permute" else None)
    nodes = exported(result)["nodes"].values()
    assert {node["cost"] for node in nodes if node["op"].startswith("permute")} == {FORBIDDEN_COST}


def test_the_graphs_of_one_model_stay_apart():
    result = optimize(torch.export.export(Branches(), (X,)))
    egraph = exported(result)
    assert len(egraph["nodes"]) == result.report.enodes
    assert {root.partition("-")[0] for root in egraph["root_eclasses"]} == {"g0", "g1", "g2"}
    assert all(map(math.isfinite, cheapest_trees(egraph).values()))


def test_a_replaced_node_is_subsumed(tmp_path):
    rules = tmp_path / "lowering.rules"
    rules.write_text("replace relu_as_clamp:\n    relu(x) => clamp_min(x, 0)\n")
    nodes = exported(optimize(Sandwich(), (X,), rules=rules))["nodes"].values()
    assert [node["op"] for node in nodes if node["subsumed"]] == ["relu(self=_)"]
