"""The checker of results. It knows no IR, and shares no code with the stages that it checks."""
