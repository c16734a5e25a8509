"""What the rule checkers of all frontends share."""
