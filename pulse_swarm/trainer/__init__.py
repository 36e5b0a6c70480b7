"""A trainer's round, and the state that it keeps."""
