"""Ops, types and graphs, and what the engine asks of an IR."""
