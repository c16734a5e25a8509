"""Finding the frontend for a model. Each is imported only then, and its library with it."""

import importlib

from rewrite_engine.frontend import Frontend

_BY_LIBRARY = {"torch": "pytorch.models.frontend:TorchFrontend"}


def frontend_for(model: object = None) -> type[Frontend]:
    """By the library that defines the model's class or a base. PyTorch's answers for the rest."""
    libraries = [kind.__module__.partition(".")[0] for kind in type(model).__mro__]
    library = next(filter(_BY_LIBRARY.__contains__, libraries), "torch")
    module, name = _BY_LIBRARY[library].split(":")
    frontend: type[Frontend] = getattr(
        importlib.import_module(f"rewrite_engine.frontends.{module}"), name
    )
    return frontend
