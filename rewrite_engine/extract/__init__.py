"""Choosing the cheapest graph that an e-graph holds."""
