"""The parts of the report, and the page and the notebook's fragment that hold them."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from importlib import resources

from rewrite_engine.language.rule import Rule
from rewrite_engine.limits import StopReason
from rewrite_engine.report.page.changes import Region, Rewrite, Side, grouped_regions, thinned
from rewrite_engine.report.page.drawing import draw
from rewrite_engine.report.page.markup import Markup, counted, joined, scaled, size, tag
from rewrite_engine.report.page.rule_text import quoted
from rewrite_engine.report.summary import (
    RemainingPermute,
    Report,
    RuleReport,
    certification,
    feeding,
    proof,
    reasons,
    remark,
    sides,
)

PAGE_KINDS = 24
FRAGMENT_KINDS = 2
FRAGMENT_ROWS = 8
DRAWN_NODES = 32
"""Changed nodes on each side of one picture."""
DRAWN_BOXES = 80
"""With their unchanged neighbours, of which one node can have thousands."""
_OPEN_NODES = 20
"""Pictures start open until they have shown so many, and the rest as one line each."""
_NAMED_OPS = 6

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>rewrite-engine report</title></head>
"""
_SOURCE = re.compile(r"(?:.*?[/\\])??([^/\\]*?:\d+): ?(.*)", re.DOTALL)


def report_page(report: Report, graphs: Sequence[Rewrite], rules: Sequence[Rule] = ()) -> str:
    groups = grouped_regions(graphs)
    content = tag(
        "main.rewrite-engine.whole-page",
        tag("h1", "rewrite-engine report"),
        _figures(report),
        _device(report),
        _search(report),
        tag("h2", "Rules that mattered"),
        _rules(report, limit=None),
        quoted([rule for rule in rules if report.rules[rule.name].kept]),
        _other_rules(report),
        tag("h2", "Permutes left"),
        _remaining(report, limit=None),
        tag("h2", "What changed"),
        _changes(groups, PAGE_KINDS),
    )
    return f"{_HEAD}{tag('body', _style(), content)}</html>\n"


def report_fragment(report: Report, graphs: Sequence[Rewrite]) -> str:
    groups = grouped_regions(graphs)
    sections = {
        "Rules that mattered": _rules(report, FRAGMENT_ROWS),
        "Permutes left": _remaining(report, FRAGMENT_ROWS),
        "What changed": _changes(groups, FRAGMENT_KINDS),
    }
    # The last two classes keep a notebook from reading `$` in a name as mathematics.
    return str(
        tag(
            "div.rewrite-engine.tex2jax_ignore.mathjax_ignore",
            _style(),
            _figures(report),
            _device(report),
            _search(report),
            *(tag("details", tag("summary", title), body) for title, body in sections.items()),
        )
    )


def _style() -> Markup:
    sheet = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    return tag("style", Markup(sheet))


def _figures(report: Report) -> Markup:
    before, after = report.before, report.after
    return tag(
        "div.figures",
        _figure("Permutes", before.permutes, after.permutes, "{:,}".format),
        _figure("Permuted bytes", before.permuted_bytes, after.permuted_bytes, size),
        _figure("Moved bytes", before.moved_bytes, after.moved_bytes, size),
        _figure("Nodes", before.nodes, after.nodes, "{:,}".format),
        _figure("Estimated cost", before.cost, after.cost, _cost),
    )


def _device(report: Report) -> Markup:
    parts = list(map(_note, [*feeding(report), *certification(report)]))
    if target := report.target:
        cards = [
            _figure(name.capitalize(), before, after, size if "memory" in name else _cost)
            for name, before, after in target.figures()
        ]
        heading = _note(f"On {target.name}, by {target.source}:")
        parts = [heading, tag("div.figures", *cards), *map(_note, target.reasons()), *parts]
    return tag("div", *parts)


def _cost(cost: float) -> str:
    return scaled(cost, ("", "k", "M", "G", "T")) if math.isfinite(cost) else "∞"


def _figure(title: str, before: float, after: float, show: Callable[[float], str]) -> Markup:
    change, bars = "", []
    if before == after:
        change = "same"
    elif before and math.isfinite(before + after):
        change = f"{after / before - 1:+.1%}".replace("-", "−").replace(".0%", "%")
    if math.isfinite(before + after):
        shares = [value / (max(before, after) or 1) for value in (before, after)]
        bars = [tag("i", style=f"width:{share:.1%}") for share in shares]
    trend = "lower" if after < before else "higher" if after > before else "level"
    return tag(
        f"div.card.{trend}",
        tag("div.caption", tag("span", title), tag("span.change", change)),
        tag("div.values", tag("span.quiet", f"{show(before)} → "), tag("b", show(after))),
        tag("div.bars", *bars),
        title=f"{before:,.0f} before, {after:,.0f} after",
    )


def _search(report: Report) -> Markup:
    rounds = counted(report.iterations, "iteration")
    if report.stop_reason is StopReason.SATURATED:
        ending = f"Saturated after {rounds}"
    else:
        ending = tag("b", f"Reached the {report.stop_reason.replace('_', ' ')} ({rounds})")
    stopped = f" Stopped for matching too often: {', '.join(report.stopped_rules)}."
    forbidden = f"Forbidden, but left for want of another form: {', '.join(report.forbidden)}. "
    phases = ", ".join(f"{name} {seconds:.3f} s" for name, seconds in report.seconds.items())
    return tag(
        "p.quiet",
        ending,
        f", with {counted(report.enodes, 'e-node')}",
        f" in {counted(report.eclasses, 'e-class', 'e-classes')}.",
        stopped if report.stopped_rules else "",
        f" The result is {proof(report)}. ",
        tag("b", forbidden) if report.forbidden else "",
        tag("span", f"It took {sum(report.seconds.values()):.2f} s.", title=phases),
    )


def _table(headings: Sequence[str], rows: Iterable[Markup], numbers: Sequence[str]) -> Markup:
    cells = [tag("th.number" if heading in numbers else "th", heading) for heading in headings]
    return tag("div.scroll", tag("table", tag("thead", tag("tr", *cells)), tag("tbody", *rows)))


def _note(text: str) -> Markup:
    return tag("p.quiet", text)


def _left_out(total: int, limit: int | None, noun: str) -> str:
    if limit is None or total <= limit:
        return ""
    return _note(f"And {counted(total - limit, f'more {noun}')}: to_html() lists all.")


def _rule_table(rules: list[tuple[str, RuleReport]]) -> Markup:
    rows = [
        tag(
            "tr",
            tag("td", tag("code", name)),
            *(tag("td.number", f"{n:,}") for n in (rule.kept, rule.matches, rule.python_calls)),
        )
        for name, rule in rules
    ]
    numbers = ("Nodes built or removed", "Matches", "Python calls")
    return tag("div.rules", _table(("Rule", *numbers), rows, numbers))


def _rules(report: Report, limit: int | None) -> Markup:
    kept = [(name, rule) for name, rule in report.rules.items() if rule.kept]
    if not kept:
        return _note("No rule left a mark on the result.")
    kept.sort(key=lambda item: -item[1].kept)
    return joined(_rule_table(kept[:limit]), _left_out(len(kept), limit, "rule"))


def _other_rules(report: Report) -> Markup:
    others = [(name, rule) for name, rule in report.rules.items() if not rule.kept]
    unchosen = [(name, rule) for name, rule in others if rule.matches]
    unmatched = [name for name, rule in others if not rule.matches]
    parts = [
        (len(unchosen), "matched, not chosen", _rule_table(unchosen)),
        (len(unmatched), "never matched", tag("p.quiet", tag("code", ", ".join(unmatched)))),
    ]
    return joined(
        *(
            tag("details", tag("summary.quiet", f"{counted(count, 'rule')} {outcome}"), body)
            for count, outcome, body in parts
            if count
        )
    )


def _remaining(report: Report, limit: int | None) -> Markup:
    if not (permutes := report.remaining):
        return _note("None.")
    groups = defaultdict(list)
    for permute in permutes:
        groups[permute.producer, permute.consumers, permute.source, permute.obstacle].append(
            permute
        )
    ranked = sorted(groups.values(), key=lambda group: -sum(p.bytes for p in group))
    headings = ("Permutes", "Bytes", "Producer", "Consumers", "Source")
    note = "Each lies between an op that makes one layout and ops that need another"
    uncaused = sum(not permute.has_cause for permute in permutes)
    return joined(
        _note(f"{note}, but for {uncaused:,} with no cause found." if uncaused else f"{note}."),
        _table(headings, map(_remaining_row, ranked[:limit]), numbers=["Bytes"]),
        _left_out(len(ranked), limit, "place"),
        *map(_note, reasons(report)),
    )


def _remaining_row(group: list[RemainingPermute]) -> Markup:
    first, total = group[0], sum(permute.bytes for permute in group)
    nodes = tag("code", first.node)
    producer, consumers = sides(first)
    note = tag("div.quiet", remark(first)) if remark(first) else ""
    if len(group) > 1:
        each = [tag("li", tag("code", p.node), tag("span.quiet", size(p.bytes))) for p in group]
        nodes = tag("details", tag("summary", counted(len(group), "permute")), tag("ul", *each))
    return tag(
        "tr",
        tag("td.nodes", nodes),
        tag("td.number", size(total), title=counted(total, "byte")),
        tag("td", tag("code" if first.producer else "i", producer)),
        tag("td", tag("code" if first.consumers else "i", consumers), note),
        _source(first.source),
    )


def _source(source: str) -> Markup:
    match = _SOURCE.fullmatch(source)
    place, code = match.groups() if match else (source or "not recorded", "")
    return tag("td.source", tag("code", code), tag("div.quiet", place), title=source)


def _changes(groups: list[list[Region]], limit: int) -> Markup:
    if not groups:
        return _note("No rule changed the graph.")
    total = sum(map(len, groups))
    summary = f"{counted(total, 'region')} changed."
    if total > len(groups):
        kinds = counted(len(groups), "kind")
        summary += f" By their ops and wiring they are of {kinds}; a picture shows the first."
    if len(groups) > limit:
        rest = counted(sum(map(len, groups[limit:])), "region")
        summary += f" Only the {limit} kinds that save the most are drawn, which leaves out {rest}."
    keys = {
        "permute": "permute",
        "changed": "other changed op",
        "constant": "changed op on constants",
        "same": "unchanged",
    }
    drawn = groups[:limit]
    shown = itertools.accumulate((len(group[0].before.changed) for group in drawn), initial=0)
    return joined(
        _note(summary),
        tag("p.legend", *(tag("span", tag(f"i.{key}"), text) for key, text in keys.items())),
        *(_group(group, nodes < _OPEN_NODES) for group, nodes in zip(drawn, shown, strict=False)),
    )


def _group(group: list[Region], is_open: bool) -> Markup:
    region, saved = group[0], sum(region.saved_bytes for region in group)
    effect = f"{size(abs(saved))} {'less' if saved > 0 else 'more'} permuted" if saved else ""
    rules = ", ".join(dict.fromkeys(rule for region in group for rule in region.rules))
    before, after = region.beginning(DRAWN_NODES)
    return tag(
        "details.region",
        tag(
            "summary",
            tag("b", f"{len(group):,}×"),
            tag("code", _net_change(region)),
            tag("span.quiet", effect),
        ),
        tag(
            "div.sides", _side("Before", region.before, before), _side("After", region.after, after)
        ),
        tag("p.quiet", "Built by ", tag("code", rules)) if rules else "",
        **({"open": ""} if is_open else {}),
    )


def _ops(side: Side) -> Counter[str]:
    return Counter(side.graph.nodes[index].op.name for index in side.changed)


def _net_change(region: Region) -> str:
    """Such as "−2 permute, +1 view, rewrote relu"."""
    before, after = _ops(region.before), _ops(region.after)
    parts = [f"−{count} {name}" for name, count in (before - after).most_common()]
    parts += [f"+{count} {name}" for name, count in (after - before).most_common()]
    if level := [name for name in before if before[name] == after[name]]:
        parts += [f"rewrote {level[0]}", *level[1:]]
    return ", ".join(parts if len(parts) <= _NAMED_OPS else [*parts[:_NAMED_OPS], "…"]) or "rewired"


def _side(title: str, side: Side, count: int) -> Markup:
    boxes = side.boxes(count)
    notes = []
    if count < len(side.changed):
        notes.append(f"the first {count:,} of {len(side.changed):,} changed nodes")
    if len(boxes) > DRAWN_BOXES:
        boxes, hidden = thinned(boxes, DRAWN_BOXES), len(boxes) - DRAWN_BOXES
        notes.append(f"without {counted(hidden, 'unchanged neighbour')}")
    return tag(
        "figure",
        tag("figcaption", tag("b", title), tag("span.quiet", ", ".join(notes))),
        tag(
            "div.scroll",
            draw(boxes, f"{title}: {', '.join(_ops(side)) or 'no changed node'}") if boxes else "",
        ),
    )
