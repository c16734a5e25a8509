"""The HTML report: its regions and layout, then the page as Chromium shows it."""

import html
import itertools
import json
import math
import os
import random
import re
import shutil
import subprocess

import pytest
import torch

from benchmarks.models import load
from rewrite_engine import optimize
from rewrite_engine.ir.terms import DType, Graph, Node, Op, Type
from rewrite_engine.limits import StopReason
from rewrite_engine.report.page import report_fragment, report_page, sections
from rewrite_engine.report.page.changes import grouped_regions, regions
from rewrite_engine.report.page.layout import lay_out
from rewrite_engine.report.summary import Census, RemainingPermute, Report, RuleReport

TYPE = Type((2, 3), DType("float32", 4))
HOSTILE = (
    "\"'></title></style></svg></code><script>top.ran=1</script>"
    '<img src=x onerror="top.ran=1">&amp;<!--'
)


def graph(*nodes, outputs=None):
    """Each node is (op, inputs), or in a result (op, inputs, origin) and then its rules."""
    built = [
        Node(Op(name, {}), tuple(inputs), TYPE, rest[0] if rest else index, tuple(rest[1:]))
        for index, (name, inputs, *rest) in enumerate(nodes)
    ]
    return Graph(built, outputs or (len(built) - 1,))


def rewrite(before, after):
    return before, after, [f"n{index}" for index in range(len(before.nodes))]


def sandwiches(ops, separator="conv"):
    """Each op loses the two permutes around it. Without a separator all are one region."""
    before, after = [("input", [])], [("input", [], 0)]
    for op in ops:
        for name in ["permute", op, "permute", *[separator] * bool(separator)]:
            if name != "permute":
                after.append((name, [len(after) - 1], len(before), *["sink"] * (name == op)))
            before.append((name, [len(before) - 1]))
    return rewrite(graph(*before), graph(*after))


def picture(side):
    boxes = side.boxes(len(side.changed))
    return [(box.node.op.name if box.node else box.name, *box.inputs) for box in boxes]


def test_a_region_is_drawn_between_its_unchanged_neighbours():
    [region] = regions(*sandwiches(["relu"]))
    before = [("input",), ("permute", 0), ("relu", 1), ("permute", 2), ("conv", 3)]
    assert picture(region.before) == before
    assert picture(region.after) == [("input",), ("relu", 0), ("conv", 1)]
    assert (region.saved_bytes, region.rules) == (48, ["sink"])


def test_a_removal_shows_what_the_output_now_is():
    before = graph(("input", []), ("input", []), ("permute", [0]), ("permute", [2]))
    [region] = regions(*rewrite(before, graph(("input", [], 0))))
    assert region.before.changed == [2, 3]
    assert picture(region.after) == [("input",), ("output 0", 0)]


def test_a_reader_that_only_moves_to_another_node_is_a_change():
    before = graph(("input", []), ("clone", [0]), ("relu", [1]), outputs=(1, 2))
    after = graph(("input", [], 0), ("clone", [0], 1), ("relu", [0], 2), outputs=(1, 2))
    [region] = regions(*rewrite(before, after))
    assert picture(region.before) == [("clone",), ("relu", 0)]
    assert picture(region.after) == [("input",), ("relu", 0)]
    assert "rewired" in report_page(Report(), [rewrite(before, after)])


def test_like_regions_are_grouped_across_graphs():
    groups = grouped_regions([sandwiches(["tanh", "relu", "relu"]), sandwiches(["tanh", "relu"])])
    found = [(picture(group[0].after)[:2], len(group)) for group in groups]
    assert found == [([("conv",), ("relu", 0)], 3), ([("input",), ("tanh", 0)], 2)]


def test_what_is_not_drawn_is_said():
    many = report_page(Report(), [sandwiches([f"op{i}" for i in range(sections.PAGE_KINDS + 5)])])
    assert many.count("<svg") == 2 * sections.PAGE_KINDS
    assert "leaves out 5 regions" in many

    deep = report_page(Report(), [sandwiches(["relu"] * 3000, separator=None)])
    assert "the first 32 of 9,000 changed nodes" in deep
    assert "the first 11 of 3,000 changed nodes" in deep
    assert len(deep) < 30_000

    before = graph(("input", []), ("clone", [0]), *[("relu", [1])] * 1000)
    after = graph(("input", [], 0), *[("relu", [0], 2 + i) for i in range(1000)])
    wide = report_page(Report(), [rewrite(before, after)])
    assert wide.count("<rect") == 2 * sections.DRAWN_BOXES
    assert "without 922 unchanged neighbours" in wide


@pytest.mark.parametrize("seed", range(20))
def test_edges_run_down_and_nothing_overlaps(seed):
    rng = random.Random(seed)
    inputs = [rng.sample(range(i), min(i, rng.randrange(4))) for i in range(25)]
    widths = [rng.randrange(40, 180) for _ in inputs]
    layout = lay_out(inputs, widths)
    ends = [
        (layout.centres[i], layout.centres[box]) for box, read in enumerate(inputs) for i in read
    ]
    assert [(edge[0], edge[-1]) for edge in layout.edges] == ends
    assert all(b.row == a.row + 1 for edge in layout.edges for a, b in itertools.pairwise(edge))
    crossings = {(point, 0) for edge in layout.edges for point in edge[1:-1]}
    places = [*zip(layout.centres, widths, strict=True), *crossings]
    for (a, a_width), (b, b_width) in itertools.combinations(places, 2):
        assert a.row != b.row or abs(a.x - b.x) > (a_width + b_width) / 2


def test_a_search_that_was_cut_short_says_so():
    report = Report(
        before=Census(cost=math.inf),
        after=Census(permutes=1, cost=2500.0),
        stop_reason=StopReason.MATCH_LIMIT,
        stopped_rules=["commute"],
        optimal=False,
        gap=1.0,
        extraction_gap=0.125,
    )
    text = re.sub("<style>.*</style>|<[^>]*>", "", report_page(report, []), flags=re.DOTALL)
    for expected in ("∞ → 2.5 k", "0 → 1", "match limit", "commute", "12.50% of the best found"):
        assert expected in text
    assert "No rule changed the graph" in text and "optimal" not in text


def test_any_name_can_be_written_as_utf8():
    page = report_page(Report(rules={"a\ud800\x00\u202eb": RuleReport(kept=1)}), [])
    assert "a\ufffd\ufffd\ufffdb".encode() in page.encode()


def test_the_notebook_gets_the_largest_rows_only():
    left = [RemainingPermute(f"p{i}_", i, f"op{i}", ("mm",), "") for i in range(1, 12)]
    fragment = report_fragment(Report(remaining=left), [])
    assert [i for i in range(1, 12) if f"p{i}_" in fragment] == list(range(4, 12))
    assert "3 more places" in fragment


_MEASURE = """
onload = () => {
  const results = [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, view = frame.contentWindow;
    const all = selector => [...page.querySelectorAll(selector)];
    const height = page.documentElement.scrollHeight, shown = page.body.innerText;
    all("details").forEach(details => details.open = true);
    const spills = text => text.getBBox().width > text.parentNode.children[1].getBBox().width;
    const styles = element => {
      const style = view.getComputedStyle(element);
      return [...style].map(name => style.getPropertyValue(name)).join();
    };
    const outside = all("#host, #host *").map(styles).join();
    const result = {
      height, shown, text: page.body.innerText, ran: Boolean(window.ran),
      tags: [...new Set(all("*").map(element => element.localName))],
      attributes: [...new Set(all("*").flatMap(element => element.getAttributeNames()))],
      requests: view.performance.getEntriesByType("resource").length,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      spilled: all(".region text").filter(spills).length,
      pictures: all(".region").map(region => [...region.querySelectorAll("svg")].map(
        svg => [...svg.querySelectorAll("text:not(.shape)")].map(text => text.textContent))),
      tooltips: all("svg title").map(title => title.textContent),
      ink: all(".region text").slice(0, 1).map(text => view.getComputedStyle(text).fill),
    };
    all("style").forEach(style => style.remove());
    return {...result, leaks: outside !== all("#host, #host *").map(styles).join()};
  });
  document.body.textContent = JSON.stringify(results);
};
"""


@pytest.fixture
def browse(tmp_path):
    """Shows each document in a frame with the given style, and returns what `_MEASURE` found."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")

    def run(*frames):
        tags = [
            f'<iframe width=1100 height=300 style="{style}" srcdoc="{html.escape(page)}"></iframe>'
            for page, style in frames
        ]
        file = tmp_path / "frames.html"
        head = f"<!doctype html><meta charset=utf-8><script>{_MEASURE}</script>"
        file.write_text(head + "".join(tags), encoding="utf-8")
        command = [
            chromium,
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            f"--user-data-dir={tmp_path / 'profile'}",
            *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
            "--dump-dom",
            file.as_uri(),
        ]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120)
        body = re.search(r"<body>(\[.*\])</body>", done.stdout, re.DOTALL)
        assert body, done.stderr[-2000:]
        return json.loads(html.unescape(body[1]))

    return run


class Mixer(torch.nn.Module):
    def forward(self, x):
        x = x.permute(1, 2, 0).relu().permute(2, 0, 1)
        x = torch.bmm(x, x).permute(1, 2, 0)
        return torch.bmm(x, x)


def test_a_result_in_the_browser(browse):
    result = optimize(Mixer(), (torch.randn(4, 4, 4),))
    page = result.to_html()
    host = (
        '<div id=host class="card quiet"><h2>a</h2><p><code>b</code></p><table><tr><td>c</table>'
        "<details><summary>d</summary></details><figure><svg><rect/><text>e</text></svg></figure>"
        "</div>"
    )
    notebook = f'<!doctype html><body style="color:rgb(1,2,3)">{host}{result._repr_html_()}'
    light, dark, phone, cell = browse(
        (page, "color-scheme:light"),
        (page, "color-scheme:dark"),
        (page, "width:360px"),
        (notebook, ""),
    )
    [left] = result.report.remaining
    kept = [name for name, rule in result.report.rules.items() if rule.kept]
    assert kept and "3 → 1" in light["shown"] and "768 B → 256 B" in light["shown"]
    assert all(name in light["shown"] for name in kept)
    row = rf"{left.node}\s+256 B\s+bmm\s+bmm\s+x = torch.bmm\(x, x\).*\s+test_page.py:\d+"
    assert re.search(row, light["shown"])
    before = ["x", "permute 1,2,0", "relu", "permute 2,0,1", "bmm"]
    assert light["pictures"] == cell["pictures"] == [[before, ["x", "relu", "bmm"]]]
    assert light["ink"] == ["rgb(0, 0, 0)"] and dark["ink"] == ["rgb(255, 255, 255)"]
    assert cell["ink"] == ["rgb(1, 2, 3)"] and not cell["leaks"]
    assert "3 → 1" in cell["shown"] and left.node not in cell["shown"]
    for view in (light, dark, phone, cell):
        assert (view["requests"], view["overflow"], view["spilled"]) == (0, 0, 0)
        assert "script" not in view["tags"]


def test_names_stay_text(browse):
    def documents(name):
        op, type = Op(name, {name: name}), Type((2,), DType(name, 4))
        first = Node(Op(name, {}), (), type, 0)
        before = Graph([first, Node(op, (0,), type, 1)], (1,))
        after = Graph([first, Node(op, (0,), type, 1, (name,))], (1,))
        report = Report(
            rules={
                f"{name}1": RuleReport(1, 1, 1),
                f"{name}2": RuleReport(1, 1),
                f"{name}3": RuleReport(),
            },
            remaining=[
                RemainingPermute(name, 8, name, (name,), source)
                for source in (name, name, f"{name}.py:3: {name}")
            ],
            stopped_rules=[name],
            seconds={name: 1.0},
        )
        graphs = [(before, after, [name, name])]
        return [(render(report, graphs), "") for render in (report_page, report_fragment)]

    views = browse(*documents("plain"), *documents(HOSTILE))
    for plain, hostile in zip(views[:2], views[2:], strict=True):
        assert not hostile["ran"] and not hostile["requests"] and not hostile["overflow"]
        assert (hostile["tags"], hostile["attributes"]) == (plain["tags"], plain["attributes"])
        assert f"{HOSTILE}1" in hostile["text"]
        assert all(HOSTILE in tooltip for tooltip in hostile["tooltips"] if tooltip != "output 0")


@pytest.mark.long
def test_swin_stays_small_and_lists_every_permute(browse):
    result = optimize(load("swin_t", "nhwc")[0])
    page = result.to_html()
    assert len(page.encode()) < 250_000 and len(result._repr_html_().encode()) < 80_000
    [view] = browse((page, ""))
    assert view["height"] < 5000 and not view["overflow"] and not view["spilled"]
    assert len(view["pictures"]) > 5
    assert {permute.node for permute in result.report.remaining} <= set(view["text"].split())


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        def branch(x):
            return x.permute(1, 2, 0).sin().permute(2, 0, 1).contiguous()

        self.count.add_(1)
        y = x.permute(0, 2, 1).relu()
        return torch.cond(y.sum() > 0, branch, lambda x: x.cos(), (x,)), y.permute(0, 2, 1)


def test_bodies_effects_and_symbolic_sizes_are_drawn():
    batch = {0: torch.export.Dim("batch", min=2)}
    program = torch.export.export(Stateful(), (torch.randn(5, 3, 4),), dynamic_shapes=(batch,))
    page = optimize(program).to_html()
    assert "rewrote sin" in page and "rewrote relu" in page
    assert re.search(r">[a-z]\w*×3×4<", page)


def test_a_freed_boundary_is_drawn():
    result = optimize(Mixer(), (torch.randn(4, 4, 4),), free_inputs=[0], free_outputs=[0])
    assert "<svg" in result.to_html()
