"""The outer step, which turns a round's contributions into the next version of the weights.

`verifier` has the round, `outer_state` the state that it moves, and `recovery` what happens when a peer is
behind or its result is not the sealed one. Under the gated exchanges every trainer runs a verifier too.
"""
