"""The e-graph and its saturation. No other stage knows egglog."""
