"""The libp2p daemon, and requests over its streams."""
