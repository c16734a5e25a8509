"""Building HTML so that text stays text: only what `tag` made is taken for markup."""

import html
import re

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
"""Controls, marks that reorder the text around them, and what UTF-8 cannot encode."""


class Markup(str):
    """Needs no escaping."""


def escaped(text: str) -> Markup:
    if isinstance(text, Markup):
        return text
    return Markup(html.escape(_UNPRINTABLE.sub("\ufffd", text)))


def joined(*parts: str) -> Markup:
    return Markup("".join(map(escaped, parts)))


def tag(element: str, *children: str, **attributes: object) -> Markup:
    """`element` is a name, then any classes, as in "td.number"."""
    name, *classes = element.split(".")
    if classes:
        attributes = {"class": " ".join(classes), **attributes}
    pairs = [f' {key}="{escaped(str(value))}"' for key, value in attributes.items()]
    return Markup(f"<{name}{''.join(pairs)}>{joined(*children)}</{name}>")


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def scaled(number: float, units: tuple[str, ...]) -> str:
    """Three digits, in the unit that suits. Each unit is a thousand of the one before."""
    for unit in units:
        if abs(number) < 999.5:
            return f"{number:.3g} {unit}".strip()
        number /= 1000
    return f"{number * 1000 ** len(units):.3g} {units[0]}".strip()


def size(nbytes: float) -> str:
    return scaled(nbytes, ("B", "kB", "MB", "GB", "TB"))
