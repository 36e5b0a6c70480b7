"""Moving payloads between peers, and deciding which to keep."""
