"""`observe`: follows a run over py-libp2p. It imports neither torch nor Hivemind, whose protobufs clash with it."""
