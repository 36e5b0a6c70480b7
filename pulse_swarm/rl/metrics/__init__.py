"""What shows whether a model is learning. Nothing here needs torch or a swarm."""
