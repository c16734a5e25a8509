"""Rearrangements as index maps: how they compose, and how ops spell them."""
