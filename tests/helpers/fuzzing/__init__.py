"""Differential testing: random programs, each way into the optimizer, and what must hold after."""
