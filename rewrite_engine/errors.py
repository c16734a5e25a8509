"""Every error that the package raises on purpose."""

from dataclasses import dataclass


class RewriteError(Exception):
    """The base of this package's errors."""


class ModelError(RewriteError):
    """The model, or the inputs given with it, cannot be used."""


class OptionError(RewriteError):
    """An option is out of range, names nothing known, or gave an unusable answer."""


class VerificationError(RewriteError):
    """The optimized model does not compute what the original does."""


@dataclass(frozen=True)
class Location:
    """A place in a rule file. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class RuleError(RewriteError):
    """A rule is malformed, or misbehaved while it ran."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message, location)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        if self.location is None:
            return self.message
        text = self.location.text
        indent = "".join(c if c == "\t" else " " for c in text[: self.location.column - 1])
        return f"{self.location}: {self.message}\n    {text}\n    {indent}^"


def first_line(error: Exception) -> str:
    """Of another library's error, for quoting in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
