"""What a run trains on: prompts, data and rewards."""
