"""What every peer runs on: its config, the base model, following versions, and reporting."""
