"""Tasks made of an organiser's data. `init` reads any source once, into the task file that volunteers get."""
