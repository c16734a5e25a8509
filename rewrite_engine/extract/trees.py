"""The cheapest tree of each e-class. A term that occurs twice in it is paid for twice."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable

from rewrite_engine.ir.terms import Signature
from rewrite_engine.search.saturated import ENode, Saturated


def cheapest_trees(saturated: Saturated, cost: Callable[[Signature], float]) -> dict[int, ENode]:
    """By e-class, each after its operands'. What is forbidden or replaced is a last resort."""
    nodes, readers = saturated.nodes, defaultdict(list)
    waiting = [len(set(node.children)) for node in nodes]
    for index, node in enumerate(nodes):
        for child in set(node.children):
            readers[child].append(index)
    best: dict[int, tuple[int, float]] = {}

    def priced(index: int) -> tuple[int, float, int]:
        node = nodes[index]
        own = cost(saturated.signatures[node.signature])
        is_barred = own == math.inf or node in saturated.replaced
        parts = [(1, 0.0) if is_barred else (0, own), *map(best.__getitem__, node.children)]
        return sum([part[0] for part in parts]), sum([part[1] for part in parts]), index

    chosen, ready = {}, sorted([priced(i) for i, count in enumerate(waiting) if not count])
    while ready:
        barred, total, index = heapq.heappop(ready)
        if (eclass := nodes[index].eclass) not in best:
            best[eclass], chosen[eclass] = (barred, total), nodes[index]
            for reader in readers[eclass]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready, priced(reader))
    return chosen
