"""The public functions, where the engine, the built-in rules and a frontend meet."""
