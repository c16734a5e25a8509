"""Keeping the calling thread's modes out of the work, and other threads out of torch's tracing."""

import contextlib
import os
from collections.abc import Iterator

import torch
from torch._dynamo.convert_frame import compile_lock

# The thread that holds the lock does not exist in a forked child.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=compile_lock._at_fork_reinit)  # type: ignore[attr-defined]


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Fake modes and export keep state that threads share, so they take turns, as compiles do."""
    has_gradients = torch.is_grad_enabled()
    with (
        compile_lock,
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        # Some models can be exported only without gradients.
        torch.set_grad_enabled(has_gradients),
    ):
        yield
