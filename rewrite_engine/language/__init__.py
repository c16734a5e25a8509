"""The rule language: patterns, rules, and the files that spell them."""

# Importing it makes patterns and terms known to `unification`.
from rewrite_engine.language import logic  # noqa: F401
