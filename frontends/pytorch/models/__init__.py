"""The kinds of model, and the way in and out for each."""
