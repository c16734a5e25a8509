"""Rule files as text: formatting, highlighting, and quoting a rule."""
