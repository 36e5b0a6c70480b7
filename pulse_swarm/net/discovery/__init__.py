"""Finding the run's peers, and staying connected to the right ones."""
