"""Graphs that run only where their symbolic sizes solve some equations."""

import itertools
import math

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from optimizing import nodes_of
from torch.fx.experimental.proxy_tensor import make_fx

from rewrite_engine import VerificationError, certify, optimize
from rewrite_engine.checker.cases import in_each_case
from rewrite_engine.checker.certificate import Certificate
from rewrite_engine.checker.symbols import primes


def holds(left, right):
    quotient, rest = divmod(math.prod(left), math.prod(right))
    return not rest and (quotient == 1 or -1 in right)


def solutions(equation):
    """The sizes of each case in which the equation holds."""
    found = []

    def check(symbols, conditions):
        sizes = [*map(symbols.named, "abc")]
        conditions.equations.append(equation(*sizes))
        if not holds(*conditions.equations[0]):
            raise VerificationError("unsolved")
        found.append(sizes)
        return Certificate()

    in_each_case(check)
    return found


def instances(sizes, values):
    free = [prime for prime in primes() if math.prod(sizes) % prime == 0]
    powers = [[sum(size % p**k == 0 for k in (1, 2, 3)) for p in free] for size in sizes]
    for chosen in itertools.product(values, repeat=len(free)):
        yield tuple(
            size // math.prod(map(pow, free, own)) * math.prod(map(pow, chosen, own))
            for size, own in zip(sizes, powers, strict=True)
        )


@pytest.mark.parametrize(
    "equation",
    [
        lambda a, b, c: ([a, b, c], [12]),
        lambda a, b, c: ([a, b, b], [4, a]),
        lambda a, b, c: ([a, b], [4, -1]),
        lambda a, b, c: ([a, b], [c, -1]),
        lambda a, b, c: ([2, a], [3, b]),
        lambda a, b, c: ([a, a], [b, c]),
        lambda a, b, c: ([a, b], [2, c]),
    ],
)
def test_the_cases_cover_every_solution(equation):
    values = range(1, 7)
    covered = {each for sizes in solutions(equation) for each in instances(sizes, values)}
    assert covered >= {s for s in itertools.product(values, repeat=3) if holds(*equation(*s))}


def test_an_equation_with_no_solution_proves_nothing():
    with pytest.raises(VerificationError):
        solutions(lambda a, b, c: ([4, a, b], [6]))


def symbolic(function, *shape):
    return make_fx(function, tracing_mode="symbolic")(torch.randn(shape))


def tied(x):
    return x.clone(memory_format=torch.contiguous_format).view(-1).neg().view(x.size(0) * 4)


def shuffled(x):
    y = x.t().view(x.size(1), -1, 2).transpose(1, 2)
    return y.reshape(x.size(1), 4).t()


def quantized(x):
    lists = torch.ones(2), torch.zeros(2, dtype=torch.long), 1, -128, 127, torch.int8
    return torch.ops.quantized_decomposed.quantize_per_channel(x.permute(2, 1, 0), *lists).mT


def numbered(x):
    y = x.transpose(0, 2).contiguous().view(6, x.shape[1], 2, 2).transpose(2, 3)
    y = y.reshape(6, x.shape[1], 4).relu().permute(1, 2, 0).contiguous()
    return y.view(x.shape[1], 4, 2, 3).transpose(2, 3).reshape(x.shape[1], 4, 6)


def written(x):
    copy = torch.ops.aten.view.default(x.clone(), [-1, size := x.size(1)])
    return x.add_(1).clone().view(-1, size).sin().t().contiguous().t(), copy


def joined(x):
    y = torch.cat([x, x.t()[:, :1].expand(-1, x.size(1))])
    return (y.t() - torch.ones(5)).t()


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (tied, (7, 2, 2)),
        (lambda x: x.mT.reshape(6, x.numel() // 6).t(), (2, 7, 3)),
        (lambda x: x.permute(1, 2, 0).reshape(8, -1).sin().t(), (7, 2, 4)),
        (shuffled, (4, 7)),
        (quantized, (7, 2, 3)),
        (numbered, (4, 5, 6)),
        (joined, (2, 3)),
        (written, (2, 3)),
        (lambda x: (torch.cat([x.flatten(0, 1), x[0]]).t() - torch.ones(9)).t(), (2, 3, 4)),
    ],
)
def test_a_result_is_certified_wherever_its_input_runs(function, shape):
    report = optimize(symbolic(function, *shape), certify=True).report
    assert report.certified and not report.caveats


def test_a_result_that_is_right_in_the_examples_case_only_is_refused():
    model = symbolic(lambda x: x.view(6).sin().view(x.shape), 2, 3)
    result = optimize(model, certify=True)
    view = nodes_of(result.model, "view")[-1]
    view.args = view.args[0], [2, 3]
    with pytest.raises(VerificationError):
        certify(model, result)


def test_a_split_that_never_ends_is_given_up():
    def function(x):
        rows = torch.pixel_unshuffle(x, 2).swapaxes(1, -1).narrow(-2, 0, 1)
        return rows.clone(memory_format=torch.contiguous_format).view(-1).neg().permute(0)

    result = optimize(torch.fx.symbolic_trace(function), torch.randn(5, 2, 2), certify=True)
    assert result.report.certified and "example" in result.report.caveats[0]
