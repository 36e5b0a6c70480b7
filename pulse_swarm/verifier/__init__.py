"""The outer step: screening and summing a round's contributions, and attesting the resulting version."""
