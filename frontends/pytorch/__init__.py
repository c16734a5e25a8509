"""Everything that knows torch."""
