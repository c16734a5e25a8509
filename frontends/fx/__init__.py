"""From FX graphs to terms, and back."""
