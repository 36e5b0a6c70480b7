"""Rewards that run on the organiser's peer, which other peers call over the swarm."""
