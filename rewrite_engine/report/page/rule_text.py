"""The text of the rules that mattered, in colour."""

from collections.abc import Sequence

from pygments.token import Comment, Keyword, Name, Number, String

from rewrite_engine.language.rule import Rule
from rewrite_engine.report.page.markup import Markup, joined, tag
from rewrite_engine.writing.lexer import RulesLexer
from rewrite_engine.writing.quoting import as_written

_CLASSES = {
    Comment: "quiet",
    Keyword: "keyword",
    Name.Function: "call",
    Number: "literal",
    String: "literal",
}


def quoted(rules: Sequence[Rule]) -> Markup:
    # A two-way rule is there twice.
    texts = dict.fromkeys(map(as_written, rules))
    if not texts:
        return joined()
    parts = []
    for token, text in RulesLexer().get_tokens("\n\n".join(texts)):
        kind = next((name for own, name in _CLASSES.items() if token in own), None)
        parts.append(tag(f"span.{kind}", text) if kind else text)
    return tag("details", tag("summary.quiet", "Their text"), tag("pre.scroll", *parts))
