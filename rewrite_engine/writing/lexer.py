"""Rule files for Pygments, which knows them as `rules` once this package is installed."""

from typing import Any, ClassVar

from pygments.lexer import RegexLexer, bygroups, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

_NAME = r"[^\W\d]\w*(?:::[^\W\d]\w*)?"
_STATEMENTS = "version include conversion commutative fixed family op cost forbid"
_CLAUSES = "if else where given as for in not and or is"


class RulesLexer(RegexLexer):  # type: ignore[misc]
    name = "rewrite-engine rules"
    aliases: ClassVar[list[str]] = ["rules"]
    filenames: ClassVar[list[str]] = ["*.rules"]

    tokens: ClassVar[dict[str, list[Any]]] = {
        "root": [
            (r"\s+", Whitespace),
            (r"#.*", Comment.Single),
            (r""""[^"\n]*"|'[^'\n]*'""", String),
            (
                rf"(rule|replace|pattern)(\s+)({_NAME})(?=\s*[:(])",
                bygroups(Keyword.Declaration, Whitespace, Name.Class),
            ),
            # A variable may have one of these names.
            (r"""(target|refuse|needs)(?=\s*["'])|phase(?=\s+-?\s*\d)""", Keyword.Declaration),
            (words(_STATEMENTS.split(), suffix=r"\b(?=\s+[\w\"'(])"), Keyword.Declaration),
            (words(_CLAUSES.split(), suffix=r"\b"), Keyword),
            (words(["None", "True", "False", "inf"], suffix=r"\b"), Keyword.Constant),
            (rf"{_NAME}(?:\.\w+)?(?=[?*]?\()", Name.Function),
            (_NAME, Name),
            (r"\d+(?:\.\d*)?(?:[eE][-+]?\d+)?", Number),
            (r"<=>|=>|->", Keyword),
            (r"\.\.\.|[-+*/%<>=!|?]", Operator),
            (r"[()\[\],:]", Punctuation),
        ]
    }
