"""Rewards: the built-in checks, custom functions from installed packages, and their weighted sum."""
