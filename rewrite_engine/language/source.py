"""From the bytes of a rule file to a syntax tree, or to an error that says where."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lark

from rewrite_engine.errors import Location, RuleError
from rewrite_engine.language.rule import did_you_mean

MAX_BYTES = 1 << 20
MAX_NESTING = 64

Tree = lark.Tree[lark.Token]

_LINE_END = re.compile(r"\r\n?|\n")
_ENCODING = "the file has another encoding; save it as UTF-8"
_ADVICE = {
    "\0": _ENCODING,
    ".": 'write an op as `add` or `my_backend::op`, a dtype as `"float32"`, a number as `0.5`',
    "&": "write `and`",
    "!": "write `not`",
    **dict.fromkeys("\"'", "a string must end on its line"),
    **dict.fromkeys("“”‘’", "use straight quotes"),
}
_SLIPS = {
    ("-", ">"): "a rule's arrow is `=>` or `<=>`",
    ("", "="): "compare with `==`; a rule's arrow is `=>`",
    ("", "//"): "a comment starts with `#`",
}
"""By the text before an unexpected token, and the token."""
_TOKEN_WORDS = {
    "NAME": "a name",
    "NUMBER": "a number",
    "STRING": "a string",
    "COMPARE": "a comparison",
    "_EQUALS": "`=`",
    "_TARGET": "`target`",
    "_REFUSE": "`refuse`",
    "_NEEDS": "`needs`",
    "_PHASE": "`phase`",
    "_PATTERN": "`pattern`",
    "REPEAT_OPEN": "`?(`",
    "DIVIDE": "`/`",
    "$END": "the end of the file",
}
_OPERATORS = {"COMPARE", "PLUS", "MINUS", "STAR", "DIVIDE", "REPEAT_OPEN", "AND", "OR", "IN"}
_OPERATORS |= {"POWER", "IS", "NOT", "OVERLOAD", "ELSE", "FOR"}


@functools.cache
def _parser() -> lark.Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    return lark.Lark(grammar, parser="lalr", propagate_positions=True)


class Source:
    """The text of one rule file."""

    def __init__(self, name: str, data: bytes) -> None:
        self.name = name
        self.lines = [""]
        if len(data) > MAX_BYTES:
            raise self.error(f"a rule file may hold {MAX_BYTES:,} bytes at most", 1, 1)
        try:
            self.text = _LINE_END.sub("\n", data.decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            self.lines = _LINE_END.split(str(error.object[: error.start], "utf-8"))
            message = f"byte {error.object[error.start]:#x} cannot be read: {_ENCODING}"
            raise self.error(message, len(self.lines), len(self.lines[-1]) + 1) from None
        self.lines = self.text.split("\n")

    @classmethod
    def read(cls, path: Path) -> "Source":
        with path.open("rb") as stream:
            return cls(str(path), stream.read(MAX_BYTES + 1))

    def at(self, line: int, column: int) -> Location:
        text = self.lines[min(line, len(self.lines)) - 1]
        return Location(self.name, line, column, text)

    def locate(self, part: Tree | lark.Token) -> Location:
        place = part if isinstance(part, lark.Token) else part.meta
        return self.at(getattr(place, "line", None) or 1, getattr(place, "column", None) or 1)

    def error(self, message: str, line: int, column: int) -> RuleError:
        return RuleError(message, self.at(line, column))

    def parse(self) -> Tree:
        try:
            tree = _parser().parse(self.text)
        except lark.UnexpectedCharacters as error:
            message = f"unexpected character {error.char!r}"
            message += f"; {_ADVICE[error.char]}" if error.char in _ADVICE else ""
            raise self.error(message, error.line, error.column) from None
        except lark.UnexpectedToken as error:
            raise self._unexpected(error) from None
        for statement in tree.children:
            self._attach_elses(statement)
        pending = [(tree, 0)]
        while pending:
            part, depth = pending.pop()
            # A call is two levels of the tree: itself and its arguments.
            if depth > 2 * MAX_NESTING:
                message = f"expressions may nest {MAX_NESTING} deep at most"
                raise RuleError(message, self.locate(part))
            pending += [(c, depth + 1) for c in part.children if isinstance(c, lark.Tree)]
        return tree

    def tokens(self) -> Iterator[lark.Token]:
        """Of a text that parses. What a word is depends on where it stands."""
        return iter(_parser().parse_interactive(self.text).exhaust_lexer())

    def _attach_elses(self, statement: Any) -> None:
        """Makes each clause `if c else b` a part of the expression that it follows."""
        if getattr(clauses := statement.children[-1], "data", None) != "clauses":
            return
        before = statement.children[-2]
        home = before if getattr(before, "data", None) == "tests" else statement
        place, kept = (-1 if home is before else -2), []
        for clause in clauses.children:
            if clause.data != "condition" or clause.children[1] is None:
                kept.append(home := clause)
                place = 1 if clause.data == "binding" and clause.children[1] else 0
            elif home is statement and statement.data not in ("cost", "definition"):
                raise RuleError("`else` follows a value and its `if`", self.locate(clause))
            else:
                choice = lark.Tree("choice", [home.children[place], *clause.children], clause.meta)
                home.children[place], home, place = choice, choice, 2
        clauses.children = kept

    def _unexpected(self, error: lark.UnexpectedToken) -> RuleError:
        token = error.token
        accepted = set(error.accepts or error.expected)
        wanted = (
            accepted - _OPERATORS | accepted & {"NOT"}
            if "NAME" in accepted
            else accepted - _OPERATORS
        )
        expected = sorted(map(_spelled, wanted or accepted))
        found = _TOKEN_WORDS["$END"] if token.type == "$END" else f"`{token}`"
        keywords = [word.strip("`") for word in expected if word.strip("`").isalpha()]
        if token in ("target", "refuse", "needs") and token in keywords:
            return RuleError(f"`{token}` takes a text in quotes first", self.locate(token))
        if "RULE" in accepted:
            expected = ["a clause (`if`, `where` or `given`)"] * ("WHERE" in accepted)
            expected += ["a new statement, such as `rule`"]
        message = f"expected {' or '.join(expected)}, found {found}"
        message += self._slip(token, accepted) or did_you_mean(str(token), keywords)
        if token.type == "$END":
            return self.error(message, token.end_line or 1, token.end_column or 1)
        return RuleError(message, self.locate(token))

    def _slip(self, token: lark.Token, accepted: set[str]) -> str:
        """Advice for a habit from another language."""
        if token == "," and "RPAR" in accepted:
            return "; a list is written `[a, b]`"
        if token == "|" and "OR" in accepted:
            return "; between whole patterns, write `or`"
        if token in ("phase", "pattern") and "RULE" in accepted:
            return "; write `phase 1`" if token == "phase" else "; write `pattern name(x) = ...`"
        for (before, text), advice in _SLIPS.items():
            if token == text and self.text.endswith(before, 0, token.start_pos):
                return f"; {advice}"
        return ""


def _spelled(terminal: str) -> str:
    return _TOKEN_WORDS.get(terminal) or f"`{_parser().get_terminal(terminal).pattern.value}`"
