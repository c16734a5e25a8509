import pytest
import torch

from rewrite_engine.language.registry import USERS

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def own_registry():
    before = dict(USERS)
    yield
    USERS.clear()
    USERS.update(before)
