"""From an FX graph to the engine's."""
