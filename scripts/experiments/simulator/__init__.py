"""A seeded simulator that drives the real Voter and Chain. docs/design/protocol.md says what it models."""
