"""Term rewriting for PyTorch graphs, built on unification and e-graphs."""
