"""Commands that look at a run or a machine, and change nothing."""
