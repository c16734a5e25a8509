"""The built-in rule files, and the functions that they call."""
