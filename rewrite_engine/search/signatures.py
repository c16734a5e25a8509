"""The numbers by which the e-graph knows signatures, and shapes and parameters."""

import itertools
from collections import defaultdict
from collections.abc import Hashable

from rewrite_engine.ir.terms import Signature, Type
from rewrite_engine.layouts.index_maps import IndexMap
from rewrite_engine.layouts.spelling import permute_signature


def edge_signature(type: Type, m: IndexMap) -> Signature:
    """The one that stands for this map on every such value, sealed or not."""
    return permute_signature(Type(m.atoms, type.dtype, type.device, type.constant), m.order)


class Signatures(list[Signature]):
    def __init__(self) -> None:
        self._numbers: dict[Signature, int] = {}
        self.derived: set[int] = set()
        """Those of which rules may make e-nodes."""
        self.tags: dict[Hashable, int] = defaultdict(itertools.count().__next__)
        """A number for each shape or parameter that two ops of a pattern must agree on."""

    def derive(self, signature: Signature) -> int:
        self.derived.add(number := self.number(signature))
        return number

    def number(self, signature: Signature) -> int:
        number = self._numbers.setdefault(signature, len(self))
        if number == len(self):
            self.append(signature)
        return number
