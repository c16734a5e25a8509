import logging

import pytest
import torch

from rewrite_engine.language.registry import USERS

torch.set_num_threads(1)
# Otherwise pytest gives this logger a handler, and torch then writes a trace of every export.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def own_registry():
    before = dict(USERS)
    yield
    USERS.clear()
    USERS.update(before)
