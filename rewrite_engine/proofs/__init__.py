"""Running a rule on unknown integers, along every branch, and comparing what its sides read."""
