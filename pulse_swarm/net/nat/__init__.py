"""Direct links between peers behind NAT: a bootstrap sees each one's UDP address, and both dial at once."""
