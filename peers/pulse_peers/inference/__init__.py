"""Serving a run's newest weights: an engine, its OpenAI-compatible API, and folders for other servers."""
