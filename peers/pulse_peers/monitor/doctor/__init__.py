"""`doctor`: whether this machine can take part in a run, and what to do if not."""
