"""The rule language: patterns, rules, and the files that spell them."""
