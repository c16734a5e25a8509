"""One layout for rule files. The author's line breaks stay, and so does every comment."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rewrite_engine.language.source import Source

WIDTH = 100
_INDENT = "    "
_OPENING, _CLOSING = ("(", "[", "?(", "*("), (")", "]")
_VALUES = ("NAME", "NUMBER", "STRING", "RPAR", "RSQB")
_ARROWS = ("TO", "BOTH_WAYS")
_GAP = re.compile(r"\n|#[^\n]*")


class _Word(NamedTuple):
    text: str
    space: str
    """Before it, unless it begins a line."""
    may_break: bool = False
    """Whether a line that is too long is broken before it."""
    starts_statement: bool = False


def formatted(source: Source) -> str:
    """Raises `RuleError` for a file that does not parse. Ops and names are not looked up."""
    texts: list[str] = []
    opened: list[str] = []
    """For each open bracket, the indentation of its line."""
    comments: list[str] = []
    for line in _lines(source):
        if not line or line[0].text.startswith("#"):
            comments.append(line[0].text if line else "")
            continue
        is_long = len(_indentation(line, opened) + _text(line[: _code_length(line)])) > WIDTH
        for part in _broken(line) if is_long else [line]:
            indent = _indentation(part, opened)
            above = indent + _INDENT * (part[0].text in _CLOSING)
            texts += [comment and above + comment for comment in comments]
            texts.append(indent + _text(part))
            comments.clear()
            for word in part:
                if word.text in _OPENING:
                    opened.append(indent)
                elif word.text in _CLOSING:
                    opened.pop()
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(texts + comments)).strip("\n")
    return text and text + "\n"


def _indentation(line: list[_Word], opened: list[str]) -> str:
    if opened:
        return opened[-1] + _INDENT * (line[0].text not in _CLOSING)
    return _INDENT * (not line[0].starts_statement)


def _text(line: list[_Word]) -> str:
    return line[0].text + "".join([word.space + word.text for word in line[1:]])


def _code_length(line: list[_Word]) -> int:
    return len(line) - line[-1].text.startswith("#")


def _broken(line: list[_Word]) -> list[list[_Word]]:
    starts = [0, *[i for i, word in enumerate(line) if i and word.may_break]]
    return [line[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


def _lines(source: Source) -> Iterator[list[_Word]]:
    line: list[_Word] = []
    end = 0
    token: Any
    for token, word in [*_words(source), (None, None)]:
        for gap in _GAP.findall(source.text, end, token.start_pos if word else len(source.text)):
            if gap == "\n":
                yield line
                line = []
            else:
                line.append(_Word(gap.rstrip(), "  "))
        if line and (word is None or word.starts_statement):
            yield line
            line = []
        if word:
            line.append(word)
            end = token.end_pos


def _words(source: Source) -> Iterator[tuple[Any, _Word]]:
    statements: list[Any] = source.parse().children
    starts = {statement.meta.start_pos for statement in statements}
    ends = [statement.children[-1] for statement in statements]
    clauses = [c for end in ends if getattr(end, "data", "") == "clauses" for c in end.children]
    clause_starts = {clause.meta.start_pos for clause in clauses}
    brackets: list[str] = []
    before: Any = None
    is_prefix = False
    for token in source.tokens():
        is_clause, follows_value = (
            token.start_pos in clause_starts,
            before and before.type in _VALUES,
        )
        if before is None or is_prefix:
            space = ""
        else:
            space = "  " if is_clause else " " * _are_apart(before, token, brackets)
        may_break = not brackets and (is_clause or token.type in _ARROWS or before == ":")
        yield token, _Word(str(token), space, may_break, token.start_pos in starts)
        is_prefix = token in ("-", "*") and not follows_value
        if token in _OPENING:
            brackets.append(token)
        elif token in _CLOSING:
            brackets.pop()
        before = token


def _are_apart(before: Any, token: Any, brackets: list[str]) -> bool:
    if before == token == ":":
        return bool(before.end_pos < token.start_pos)  # `a::b` would be one name.
    if before in _OPENING or token in (*_CLOSING, ",", ":") or token.type == "OVERLOAD":
        return False
    if before == ":":
        return brackets[-1:] != ["["]
    if "=" in (before, token):
        return not brackets
    if token in _OPENING:
        is_called = before.type in ("NAME", "OVERLOAD", "RPAR")
        return not (is_called or (token == "[" and before.type in _VALUES))
    return True
