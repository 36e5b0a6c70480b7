"""What a model may call during an episode."""
