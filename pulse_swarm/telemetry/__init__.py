"""Trainers' and attesters' reports: carried to the hubs, kept there, and given to whoever watches the run."""
