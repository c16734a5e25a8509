"""The `torch.compile` back end that the entry point `rewrite_engine` names."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.registry import lookup_backend
from torch._functorch._aot_autograd.utils import make_boxed_func

from rewrite_engine.api.optimizing import new_pipeline, run
from rewrite_engine.errors import OptionError
from rewrite_engine.frontend import Options
from rewrite_engine.language.rule import did_you_mean

from .pytorch.lower.boundary import Boundary
from .pytorch.models.frontend import TorchFrontend
from .pytorch.ops import fakes
from .pytorch.ops.calls import tensors_in

__all__ = ["backend"]

Compiler = Callable[[fx.GraphModule, Any], Callable[..., Any]]

_OPTIONS = ("rules", "cost", "limits", "then")
_log = logging.getLogger(__name__)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Rewrites the forward and backward graphs that AOTAutograd makes of `module`.

    The options are `rules`, `cost` and `limits`, as for `optimize`, and `then`: the back end,
    by name or as a function, that gets each rewritten graph. Without it they run eagerly.
    """
    options = _checked(options or {}, mode)
    search = options.get("rules"), options.get("cost"), options.get("limits")
    # A backward graph is compiled long after this call, so bad options are refused here.
    new_pipeline(*search)
    then = _next_compiler(options.get("then"))
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(example_inputs))

    def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        # AOTAutograd has recorded each output's strides, and replays views by them.
        boundary = Boundary(exact_strides=True, hides_views=trains, is_guarded=True)
        frontend = TorchFrontend(graph, Options(fold_constants=False), boundary)
        with fakes.for_real():
            result = run(frontend, new_pipeline(*search))
        _log.info("%s", result.report)
        rewritten = result.model if frontend.is_changed else graph
        compiled = rewritten if then is None else then(rewritten, inputs)
        if not callable(compiled):
            raise OptionError(f"`then` must return the compiled function, not {compiled!r}")
        return compiled if _is_boxed(compiled) else make_boxed_func(compiled)

    return aot_autograd(fw_compiler=compile_graph)(module, example_inputs)


def _is_boxed(function: Callable[..., Any]) -> bool:
    """Whether it takes one list. Dynamo's back ends inherit the mark, and yet take `*args`."""
    if not getattr(function, "_boxed_call", False):
        return False

    def flags(wrapper: Any) -> int:
        code = getattr(wrapper, "__code__", None)
        return code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) if code else 0

    outermost = inspect.unwrap(function, stop=lambda f: not flags(f) & inspect.CO_VARKEYWORDS)
    return flags(outermost) != inspect.CO_VARARGS


def _checked(options: Mapping[str, Any], mode: str | None) -> Mapping[str, Any]:
    if mode is not None:
        raise OptionError(f"this back end has no modes, so mode={mode!r} would do nothing")
    for name in options:
        if name not in _OPTIONS:
            advice = did_you_mean(str(name), _OPTIONS) or f"; the options are {', '.join(_OPTIONS)}"
            raise OptionError(f"unknown option `{name}`{advice}")
    if isinstance(options.get("rules"), Iterator):
        raise OptionError("rules are read again for each graph: give a list, not an iterator")
    return options


def _next_compiler(then: Any) -> Compiler | None:
    if then is None or callable(then):
        return then  # type: ignore[no-any-return]
    if not isinstance(then, str):
        raise OptionError(f"`then` is a back end's name or a function, not {then!r}")
    names = torch.compiler.list_backends(exclude_tags=())
    if then not in names:
        advice = did_you_mean(then, names) or "; see `torch.compiler.list_backends()`"
        raise OptionError(f"`then` names the unknown back end `{then}`{advice}")
    return lookup_backend(then)
