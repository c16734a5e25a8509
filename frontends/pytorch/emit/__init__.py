"""From the engine's graph to a new FX graph."""
