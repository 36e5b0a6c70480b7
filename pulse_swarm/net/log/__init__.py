"""Voting on the log, and spreading it."""
