"""`evaluate`: what a model makes of a task, on this machine alone."""
