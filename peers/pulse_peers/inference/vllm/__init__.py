"""vLLM as a peer's engine: run in a process of its own, behind our API, and patched in place."""
