"""From the bytes of a file that a person saved to its text."""

import json

_MARKED = ("utf-8-sig", "utf-16", "utf-32")


def decode_text(data: bytes, encoding: str = "utf-8", errors: str = "strict") -> str:
    """Any form of Unicode. Another `encoding` holds for a file with no byte order mark."""
    found = json.detect_encoding(data)
    return data.decode(found if found in _MARKED or encoding == "utf-8" else encoding, errors)
