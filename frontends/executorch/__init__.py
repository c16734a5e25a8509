"""The engine in ExecuTorch: as a pass, and as the whole of lowering."""

from .rewrite_pass import RewritePass

__all__ = ["RewritePass"]
