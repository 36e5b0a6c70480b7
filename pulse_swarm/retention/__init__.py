"""Which payloads and old versions a peer keeps, and pruning the rest."""
