"""Going through all that a piece of Python may do, by running it again with other choices."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any, TypeVar

T = TypeVar("T")


# These pass through rules' functions and the engine, which both catch `Exception`.
class Impossible(BaseException):
    """The choices so far describe no instance."""


class Unprovable(BaseException):
    """The rule does something that the prover cannot follow. The argument says what."""


class TooEarly(BaseException):
    """Here an answer is wanted that takes no choice, or no look at what is not yet made."""


class Path:
    """One run. It repeats the choices of its trail, and then takes first or random options."""

    def __init__(self, trail: list[tuple[Any, int]], random: Random | None = None) -> None:
        self._trail = trail
        self._place = 0
        self._random = random
        self._may_choose = True
        self.hides_flags = False
        """While this is set, a `Flag` that is still open reads as false, and stays open."""

    def choose(self, count: int) -> int:
        if count < 2:
            if not count:
                raise Impossible
            return 0
        if not self._may_choose:
            raise TooEarly
        if self._place == len(self._trail):
            self._trail.append((self._random.randrange(count) if self._random else 0, count))
        choice: int = self._next(count)
        return choice

    @contextlib.contextmanager
    def without_choices(self) -> Iterator[None]:
        before, self._may_choose = self._may_choose, False
        try:
            yield
        finally:
            self._may_choose = before

    @contextlib.contextmanager
    def hiding_flags(self) -> Iterator[None]:
        before, self.hides_flags = self.hides_flags, True
        try:
            yield
        finally:
            self.hides_flags = before

    def pick(self, options: Sequence[T]) -> T:
        return options[self.choose(len(options))]

    def recall(self, question: Callable[..., T], *args: Any) -> T:
        """The answer of a question that makes no choice. Paths that begin alike ask it once."""
        if self._place == len(self._trail):
            self._trail.append((question(*args), 0))
        answer: T = self._next(0)
        return answer

    def _next(self, count: int) -> Any:
        value, earlier_count = self._trail[self._place]
        if count != earlier_count:
            raise Unprovable("a function of it does not do the same each time")
        self._place += 1
        return value


def all_paths() -> Iterator[Path]:
    """Each is to be run to its end before the next is asked for."""
    trail: list[tuple[Any, int]] = []
    while True:
        yield Path(trail)
        while trail and (not trail[-1][1] or trail[-1][0] + 1 == trail[-1][1]):
            trail.pop()
        if not trail:
            return
        trail[-1] = trail[-1][0] + 1, trail[-1][1]
