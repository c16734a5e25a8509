"""Whether the two sides of an instance differ by more than rounding, in values or in gradients."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from random import Random
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from rewrite_engine.ir.dialect import IllTyped
from rewrite_engine.ir.terms import Term, Value

from ..comparing import TOLERANCES, differs, first_of, is_inexact, largest, wide
from . import extremes, running
from .extremes import Trial
from .running import Computed, Inputs, Leaf, Resolve

Tensors = Sequence[torch.Tensor]

# Rules spell their constants, such as 1/√2, no more exactly than float32 does.
_LEAST_TOLERANCE = 1e-5
_SHAKEN_RUNS = 6


class Problem(NamedTuple):
    text: str
    gradient_of: Leaf | None = None


class Sides:
    """A pattern's roots and one answer of the rule. Each test returns what is wrong."""

    def __init__(
        self, roots: Sequence[Computed], answer: Sequence[Value], resolve: Resolve, random: Random
    ) -> None:
        self._left, self._right = roots, answer
        self._run = functools.partial(running.run, resolve)
        self._exact = functools.partial(running.run, resolve, is_wide=True)
        self._random = random
        self._parts = [
            part for value in (*roots, *answer) for part in running.parts(value, resolve)
        ]
        self._tolerance = max(_LEAST_TOLERANCE, *[TOLERANCES.get(v.dtype, 0) for v in self._parts])
        leaves = [part for part in self._parts if isinstance(part, Leaf) and not part.is_known]
        self.leaves = list(dict.fromkeys(leaves))

    def as_generated(self) -> Problem | None:
        left = tree_leaves([root.data for root in self._left])
        return self._values(Trial(extremes.ORDINARY, {}), left)

    def on(self, trial: Trial) -> Problem | None:
        if trial.kind is not extremes.ORDINARY:
            try:
                left = self._run(self._left, trial.inputs)
            except IllTyped:
                return None  # The pattern has no value here, as in an integer division by zero.
            if problem := self._values(trial, left):
                return problem
        return self._gradients(trial.inputs) if trial.kind.has_gradients else None

    def _values(self, trial: Trial, left: Tensors) -> Problem | None:
        try:
            right = self._run(self._right, trial.inputs)
        except IllTyped as error:
            return Problem(f"on the right, {error}")
        # An infinite input, such as a mask, has a meaning that NaN would lose. At a pole or with
        # an infinite weight, any reordering turns the one into the other.
        has_weights = any(leaf.constant for leaf in trial.inputs)
        is_strict = trial.kind is extremes.INFINITIES and not has_weights
        faults = _apart(left, right, self._tolerance, is_strict)
        if not _any(faults):
            return None
        if trial.inputs:
            # Some kernels treat extremes in one way in their vector loop, in another in its tail.
            with contextlib.suppress(IllTyped):
                scalar = [self._run(s, trial.inputs, _spread) for s in (self._left, self._right)]
                faults = _both(faults, _apart(scalar[0], scalar[1], self._tolerance, is_strict))
        if trial.kind.tests_range:
            faults = _both(faults, self._beyond_rounding(trial.inputs, left, right))
        else:
            # An ill-conditioned instance magnifies rounding past any tolerance.
            with contextlib.suppress(IllTyped):
                exact = [self._exact(side, trial.inputs) for side in (self._left, self._right)]
                faults = _both(faults, _apart(exact[0], exact[1], _LEAST_TOLERANCE, is_strict))
        return next(map(Problem, filter(None, map(_described, left, right, faults))), None)

    def _beyond_rounding(self, inputs: Inputs, left: Tensors, right: Tensors) -> Tensors:
        """Where the right is wrong in any precision, or loses a result that the left has."""
        try:
            exact = exact_right = self._exact(self._left, inputs)
            shaken = [self._exact(self._left, inputs, self._shake) for _ in range(_SHAKEN_RUNS)]
            may_overflow = self._overflows_in_some_order(inputs) or self._overflows_inside(inputs)
        except IllTyped:
            # With no float64 kernel to ask, only a lost number or another integer is telling.
            pairs = zip(left, right, strict=True)
            return [a.isfinite() & ~b.isfinite() if is_inexact(a) else a != b for a, b in pairs]
        with contextlib.suppress(IllTyped):
            exact_right = self._exact(self._right, inputs)
        faults = []
        for index, truth in enumerate(exact):
            noise = max(largest(wide(run[index]) - wide(truth)) for run in shaken)
            is_stable = torch.stack([run[index].isfinite() == truth.isfinite() for run in shaken])
            wrong = _differs(truth, exact_right[index], _LEAST_TOLERANCE, noise=noise)
            was_right = ~_differs(truth, left[index], self._tolerance)
            is_lost = _differs(truth, right[index], self._tolerance, noise=noise)
            if right[index].is_floating_point():
                # Within rounding of the type's limit, a result may round to infinity.
                most = torch.finfo(right[index].dtype).max * (1 - self._tolerance)
                is_lost &= (truth.abs() < most) | (right[index] != truth * torch.inf)
            faults.append(is_stable.all(0) & (wrong | (was_right & is_lost & (not may_overflow))))
        return faults

    def _shake(self, tensor: torch.Tensor) -> torch.Tensor:
        """Stands in for rounding: how far it moves a result shows how much has cancelled."""
        error = torch.randn(tensor.shape, generator=extremes.generator(self._random))
        return tensor * (1 + self._tolerance * error.double())

    def _overflows_in_some_order(self, inputs: Inputs) -> bool:
        """Kernels add in float32 and in any order, so near its limit the left is right by luck."""
        if max(map(largest, inputs.values())) <= extremes.HALF.max:
            return False
        sizes = []

        def without_signs(tensor: torch.Tensor) -> torch.Tensor:
            sizes.append(largest(tensor))
            return tensor.abs()

        self._exact(self._left, inputs, without_signs)
        return max(sizes) > extremes.SINGLE.max

    def _overflows_inside(self, inputs: Inputs) -> bool:
        """A norm squares out of sight, and is then right only where a huge bias drowns the rest."""
        for leaf, data in inputs.items():
            alone = {leaf: data}
            if largest(data) ** 2 > extremes.SINGLE.max and not self._overflows_in_some_order(
                alone
            ):
                exact, found = self._exact(self._left, alone), self._run(self._left, alone)
                if _any(_apart(exact, found, self._tolerance, is_strict=False)):
                    return True
        return False

    def _gradients(self, inputs: Inputs) -> Problem | None:
        leaves = [
            leaf
            for leaf in self.leaves
            if leaf.data.is_floating_point() and leaf.type.number is None
        ]
        try:
            return self._gradients_of(leaves, inputs) if leaves else None
        except IllTyped:
            pass
        # Torch refuses the derivative by some operand, such as a running mean; others may have one.
        for leaf in leaves if len(leaves) > 1 else ():
            with contextlib.suppress(IllTyped):
                if problem := self._gradients_of([leaf], inputs):
                    return problem
        return None

    def _gradients_of(self, leaves: Sequence[Leaf], inputs: Inputs) -> Problem | None:
        seed = self._random.getrandbits(32)
        sides = self._left, self._right
        left, right = (self._backward(side, leaves, inputs, seed, is_wide=False) for side in sides)
        faults = _apart(left, right, self._tolerance, is_strict=False)
        if not _any(faults):
            return None
        # Where the pattern has no gradient, the output is free to have one.
        faults = _both(faults, [gradient.isfinite() for gradient in left])
        with contextlib.suppress(IllTyped):
            exact = [self._backward(side, leaves, inputs, seed, is_wide=True) for side in sides]
            faults = _both(faults, _apart(exact[0], exact[1], _LEAST_TOLERANCE, is_strict=False))
        for leaf, *found in zip(leaves, left, right, faults, strict=True):
            if text := _described(*found):
                return Problem(text, gradient_of=leaf)
        return None

    def _backward(
        self,
        side: Sequence[Value],
        leaves: Sequence[Leaf],
        inputs: Inputs,
        seed: int,
        is_wide: bool,
    ) -> Tensors:
        """The gradients of a random weighted sum of the results. `IllTyped` if torch has none."""
        tracked = {leaf: inputs.get(leaf, leaf.data).detach() for leaf in leaves}
        sources = [tensor.requires_grad_() for tensor in tracked.values()]
        generator = torch.Generator().manual_seed(seed)
        with torch.enable_grad():
            results = self._run(side, {**inputs, **tracked}, is_wide=is_wide)
        # Eighths are exact in every type, and so the same in the float64 run.
        weights = [torch.randint(4, 16, r.shape, generator=generator) / 8 for r in results]
        pairs = [
            (r, w.to(r.dtype)) for r, w in zip(results, weights, strict=True) if r.requires_grad
        ]
        found: Sequence[torch.Tensor | None] = [None] * len(sources)
        if pairs:
            outputs, seeds = zip(*pairs, strict=True)
            try:
                found = torch.autograd.grad(outputs, sources, seeds, allow_unused=True)
            except Exception as error:
                raise IllTyped(str(error)) from None
        if any(gradient is None for gradient in found) and self._has_custom_op():
            raise IllTyped("a custom op may have no derivative")
        return [
            torch.zeros_like(s) if g is None else g.to_dense()
            for g, s in zip(found, sources, strict=True)
        ]

    def _has_custom_op(self) -> bool:
        return any(isinstance(part, Term) and "::" in part.name for part in self._parts)


def _any(masks: Iterable[torch.Tensor]) -> bool:
    return any(mask.any() for mask in masks)


def _both(first: Tensors, second: Tensors) -> Tensors:
    return [a & b for a, b in zip(first, second, strict=True)]


def _spread(tensor: torch.Tensor) -> torch.Tensor:
    """With a gap after each element, which keeps a kernel out of its vector loop."""
    return torch.stack([tensor, tensor], -1)[..., 0]


def _apart(left: Tensors, right: Tensors, tolerance: float, is_strict: bool) -> Tensors:
    return [_differs(a, b, tolerance, is_strict) for a, b in zip(left, right, strict=True)]


def _differs(
    left: torch.Tensor,
    right: torch.Tensor,
    tolerance: float,
    is_strict: bool = False,
    noise: float = 0,
) -> torch.Tensor:
    """Which elements. NaN passes for an infinity on the left unless `is_strict`."""
    if left.dtype == right.dtype and torch.equal(left, right):
        return torch.zeros_like(left, dtype=torch.bool)
    if not is_inexact(left):
        return differs(left, right, noise)
    a, b = wide(left), wide(right)
    counts = a.isfinite() | b.isfinite() | (a == -b) | (a.isinf() & is_strict)
    # Ordinary inputs are of order 1, so a result that has cancelled still has their rounding.
    return differs(a, b, tolerance * max(largest(a), 1.0) + noise) & counts


def _described(left: torch.Tensor, right: torch.Tensor, faults: torch.Tensor) -> str | None:
    if not faults.any():
        return None
    index, a, b = first_of(faults, left, right)
    sides = f"the left is {running.shown(a)} and the right {running.shown(b)}"
    count = f"{int(faults.sum())} of {left.numel()} elements differ"
    return f"{f'at {index} ' if index else ''}{sides} ({count})"
