"""Taking part in a run from a training loop that someone else wrote."""
