"""`train`: a trainer whose steps are GRPO's."""
