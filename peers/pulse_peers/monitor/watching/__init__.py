"""Looking at a run: one account of it, shown by `status` and by the dashboard."""
