"""The calls of both graphs. One that is an earlier call in another layout gets its results."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from rewrite_engine.checker.forms import Form
from rewrite_engine.checker.layouts import Made, renamed, reshuffled
from rewrite_engine.checker.pieces import element, same
from rewrite_engine.checker.symmetries import mirrored, spread
from rewrite_engine.checker.tensors import Source, Tensor


class Ledger:
    def __init__(self) -> None:
        self._calls: dict[Hashable, list[Made]] = {}
        self._makers: dict[Source, Made] = {}
        self.squares: set[Source] = set()
        """Products of a tensor with itself. One may be its own transpose, which no map shows."""
        self._mirrored: set[Source] = set()
        self._maps: dict[Hashable, list[Any]] = {}
        """How the results follow, for each two calls' maps. A network repeats its blocks."""

    def results(
        self, form: Form, operands: Sequence[Tensor], fresh: Callable[[], Sequence[Any]]
    ) -> Sequence[Any]:
        """`fresh` gives them for a call that is like none before it."""
        # No layout moves the first element.
        firsts = [element(x) if x[0].joint else x[:2] for x in operands]
        if form.commutes:
            firsts[:2] = sorted(firsts[:2], key=lambda place: (place[0].serial, place[1]))
        calls = self._calls.setdefault((form.key, *firsts), [])
        for call in calls:
            if call.form is form and call.operands == operands:
                return call.results
        for call in calls:
            if (found := self._remembered(call, form, operands)) is not None:
                return found
        results = fresh()
        if any(not stride for x in operands for _, stride in x.digits or [(0, all(x.shape))]):
            results = [spread(y, form.result(i), form, operands) for i, y in enumerate(results)]
        may_mirror = len(form.ordered) > 1 and operands[0].shape.count(1) > 1
        if may_mirror or (self._mirrored and any(x.source in self._mirrored for x in operands)):
            plain = results
            results = [mirrored(y, form.result(i), form, operands) for i, y in enumerate(plain)]
            self._mirrored |= {y.source for y, x in zip(results, plain, strict=True) if y is not x}
        calls.append(call := Made(form, operands, results))
        if results and type(results[0]) is Tensor:
            self._makers[results[0].source] = call
            if form.commutes and form.mixed and firsts[0] == firsts[1]:
                self.squares.add(results[0].source)
        return results

    def maker(self, source: Source, key: str) -> Sequence[Tensor] | None:
        """The operands of the call that made a source, if its form has this key."""
        call = self._makers.get(source)
        return call.operands if call and call.form.key == key else None

    def _remembered(
        self, old: Made, form: Form, operands: Sequence[Tensor]
    ) -> Sequence[Any] | None:
        if not all(type(y) is Tensor for y in old.results):
            return old.results if _is_repeated(old, form, operands) else None
        places = [x[:2] for x in (*old.operands, *operands)]
        maps = [x[2:] for x in (*old.operands, *operands, *old.results)]
        key = old.form, form, *map(places.index, places), *maps
        if (known := self._maps.get(key)) is not None:
            return [Tensor(*y[:2], *own) for y, own in zip(old.results, known, strict=True)]
        if _is_repeated(old, form, operands):
            return old.results
        try:
            found, is_affine = renamed(old, form, operands), True
            if found is None:
                found, is_affine = reshuffled(old, form, operands)
        except ValueError:  # The operands' sizes do not fit the form.
            return None
        if is_affine and [y[:2] for y in found or ()] == [y[:2] for y in old.results]:
            self._maps[key] = [y[2:] for y in found or ()]
        return found


def _is_repeated(old: Made, form: Form, operands: Sequence[Tensor]) -> bool:
    a, b = ([f.operands, f.results, f.mixed, f.ordered] for f in (old.form, form))
    return a == b and all(map(same, old.operands, operands))
