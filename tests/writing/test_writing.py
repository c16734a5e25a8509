"""The formatter and the two highlighters."""

import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pygments.lexers import get_lexer_for_filename
from pygments.token import Error, Keyword, Name
from rule_helpers import traced, write
from typer.testing import CliRunner

from rewrite_engine import optimize
from rewrite_engine.cli.commands import app
from rewrite_engine.language import source
from rewrite_engine.language.source import Source
from rewrite_engine.writing.formatting import formatted

ROOT = Path(__file__).parents[2]
SHIPPED = sorted([*ROOT.glob("rules/**/*.rules"), *ROOT.glob("examples/**/*.rules")])
MESSY = """

#top  \r
version 1 include   "layout"


rule  a :neg ( neg?( x ) ) as y=>x if rank( x )>-1 and[ 1 ,2 ][ 0 : -1 ]#why
        # inside
  where[*s]=shape(x)
rule b:
 cat([*xs,
y # last
   ],dim = 0)=>add.Tensor(y,2*(3-1)**2)
op neg (self:tensor,*:fixed)->(tensor)
#end"""
TIDY = """#top
version 1
include "layout"

rule a: neg(neg?(x)) as y => x  if rank(x) > -1 and [1, 2][0:-1]  #why
    # inside
    where [*s] = shape(x)
rule b:
    cat([*xs,
        y  # last
    ], dim=0) => add.Tensor(y, 2 * (3 - 1) ** 2)
op neg(self: tensor, *: fixed) -> (tensor)
#end
"""


def test_formatting_keeps_comments_and_meaning_and_is_idempotent():
    messy, tidy = Source("", MESSY.encode("utf-8-sig")), Source("", TIDY.encode())
    assert formatted(messy) == formatted(tidy) == TIDY
    assert messy.parse() == tidy.parse()


def test_the_shipped_files_are_formatted():
    assert [path.name for path in SHIPPED if formatted(Source.read(path)) != path.read_text()] == []


def test_fmt_writes_no_file_unless_all_parse(tmp_path):
    messy, broken = write(tmp_path, MESSY), write(tmp_path, "rule r: =>", "broken.rules")

    def fmt(*words):
        return CliRunner().invoke(app, ["fmt", *map(str, words)])

    assert fmt("--check", messy).exit_code == 1
    assert "broken.rules:1:9: expected" in fmt(messy, broken).stderr
    assert "gone.rules" in fmt(messy, tmp_path / "gone.rules").stderr
    assert messy.read_bytes() == MESSY.encode()
    assert fmt(messy).exit_code == fmt("--check", messy).exit_code == 0
    assert messy.read_text() == TIDY


def _textmate(text):
    """The scope of each match, as an editor finds them: the leftmost, and of those the first."""
    grammar = json.loads((ROOT / "editors" / "textmate" / "rules.tmLanguage.json").read_text())
    patterns = grammar["patterns"]
    any_pattern = "|".join(f"(?P<p{i}>{pattern['match']})" for i, pattern in enumerate(patterns))
    for found in re.finditer(any_pattern, text):
        pattern = patterns[int(found.lastgroup[1:])]
        yield pattern.get("name") or pattern["captures"]["1"]["name"], found[0].split()[0]


def test_both_highlighters_know_each_keyword_of_the_parser():
    lexer = get_lexer_for_filename("x.rules")
    grammar = Path(source.__file__).with_name("grammar.lark").read_text()
    keywords = {*re.findall(r'"([a-z]+)"|: /([a-z]+)\(\?=', grammar)}
    keywords = {"".join(pair) for pair in keywords}
    text = "\n".join([path.read_text() for path in SHIPPED] + ["phase 1 pattern p(x) = x"])
    tokens = set(lexer.get_tokens(text))
    assert not [word for kind, word in tokens if kind is Error]
    assert keywords <= {word for kind, word in tokens if kind in Keyword}
    assert keywords <= {word for scope, word in _textmate(text) if scope.startswith(("key", "sto"))}
    assert {kind for kind, word in lexer.get_tokens("f(target, phase)") if "a" in word} == {Name}


def test_the_report_quotes_the_rules_that_it_kept(tmp_path):
    rules = write(tmp_path, "# <b>\nrule twice: neg(neg(x)) => x\nrule idle: abs(abs(x)) => abs(x)")
    result = optimize(traced(lambda x: x.neg().neg().sin(), torch.ones(2)), rules=rules)
    page = result.to_html()
    assert '# &lt;b&gt;</span>\n<span class="keyword">rule</span> twice' in page
    assert '<span class="call">abs' not in page
    rules.unlink()
    assert '<span class="call">neg</span>' in result.to_html()


@pytest.mark.parametrize(("variables", "has_colour"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_a_terminal_gets_rules_in_colour_and_no_other_escape(variables, has_colour):
    code = (
        "from rewrite_engine.cli.terminal import answering, show_rules\n"
        "with answering(): show_rules('rule r: # \\x1b[2J')"
    )
    ours, theirs = pty.openpty()
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | variables
    subprocess.run([sys.executable, "-c", code], stdout=theirs, env=environment, check=True)
    shown = os.read(ours, 1000).decode()
    os.close(ours), os.close(theirs)
    assert (
        ("\x1b[34mrule" in shown) == has_colour and "\\x1b[2J" in shown and "\x1b[2J" not in shown
    )
