"""The engine in ExecuTorch: as a pass, and as the whole of lowering."""

from .lowering import rewrite_and_lower
from .rewrite_pass import RewritePass

__all__ = ["RewritePass", "rewrite_and_lower"]
