"""Questions about several sizes at once. A proof takes each as one, and not size by size."""

from collections.abc import Sequence

from rewrite_engine.ir.sizes import Dim, Shape


def same_sizes(first: Shape, second: Shape) -> bool:
    return first == second


def broadcasts_to(size: Dim, whole: Dim) -> bool:
    return size in (whole, 1)


def first_long(sizes: Sequence[Dim]) -> Dim:
    return next((size for size in sizes if size != 1), 1)
